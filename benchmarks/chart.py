"""Draws the JSON files of the other scripts: tokens a second, or the share of the memory limit.

python -m benchmarks.chart --image=speed.svg norm.json gemv.json
"""

import json
import pathlib
from typing import Any

import matplotlib
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

_IMAGE = flags.DEFINE_string("image", None, "The file to write: SVG, PNG or PDF.", required=True)
_TITLE = flags.DEFINE_string("title", None, "Such as the model and the hardware.")
_USUAL = {"dtype": "bfloat16", "weights": "plain", "trans": "N", "vectors": 1, "mismatch": "none"}
_COLOURS = ["#1b6ca8", "#f0a04b", "#9aa0a6"]

# A group's label, and the length of each of its bars.
type Group = tuple[str, dict[str, float]]


def _shares(script: str, row: dict[str, Any]) -> Group:
    unusual = [
        f"{row[key]} vectors" if key == "vectors" else row[key]
        for key, usual in _USUAL.items()
        if row.get(key, usual) != usual
    ]
    label = " ".join([script, *filter(None, [row.get("pass"), row.get("shape")]), *unusual])
    times = {key.removesuffix(" us"): time for key, time in row.items() if key.endswith(" us")}
    named = {"jaxops": times.pop("jaxops"), "plain JAX": times.pop("xla", np.nan)}
    named["best other peer"] = min(times.values(), default=np.nan)
    return label, {name: row["% of limit"] * named["jaxops"] / time for name, time in named.items()}


def _rates(row: dict[str, Any], rows: list[dict[str, Any]]) -> Group:
    settings = {"pass": "{}", "batch": "batch {}", "mode": "{}"}
    varied = [f.format(row[k]) for k, f in settings.items() if len({r[k] for r in rows}) > 1]
    names = {"jaxops": "jaxops", "plain JAX": "xla", "llama.cpp": "llama.cpp"}
    rates = {name: row.get(f"{key} tokens/s", np.nan) for name, key in names.items()}
    return "\n".join([row["weights"], *varied]), rates


def _draw(groups: list[Group], unit: str, is_upright: bool) -> Figure:
    """Short labels fit under upright bars, and long ones beside flat bars."""
    size = (max(8, len(groups)), 3.2) if is_upright else (8, 1.2 + 0.42 * len(groups))
    figure = Figure(figsize=size, layout="constrained")
    axes, places = figure.add_subplot(title=_TITLE.value), np.arange(len(groups))
    draw_bars: Any = axes.bar if is_upright else axes.barh
    for number, (name, colour) in enumerate(zip(groups[0][1], _COLOURS, strict=True)):
        lengths = [bars[name] for _, bars in groups]
        drawn = draw_bars(places + (number - 1) * 0.27, lengths, 0.27, color=colour, label=name)
        axes.bar_label(drawn, fmt="%.0f", fontsize=8, padding=1)
    across, along = (axes.xaxis, axes.yaxis) if is_upright else (axes.yaxis, axes.xaxis)
    across.set_ticks(places, [label for label, _ in groups])
    across.set_inverted(not is_upright)
    along.set_label_text(unit)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main(arguments: list[str]) -> None:
    documents = [json.loads(pathlib.Path(path).read_text()) for path in arguments[1:]]
    kinds = {(document["device"], document["script"] == "decode") for document in documents}
    if len(kinds) != 1:
        raise app.UsageError("Name JSON files from one device, all or none of benchmarks.decode.")
    device, is_decode = kinds.pop()
    if is_decode:
        rows = [row for document in documents for row in document["results"]]
        figure = _draw([_rates(row, rows) for row in rows], "tokens a second", is_upright=True)
    else:
        groups = [_shares(each["script"], row) for each in documents for row in each["results"]]
        figure = _draw(groups, f"% of the memory limit on {device}", is_upright=False)
    # Text stays text, which keeps an SVG small.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(_IMAGE.value)


if __name__ == "__main__":
    app.run(main)
