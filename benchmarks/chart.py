"""Draws each case's share of the memory limit, from the JSON files of the other scripts.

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
_USUAL = {"dtype": "bfloat16", "weights": "plain", "trans": "N", "vectors": 1, "mismatch": "none"}
_SERIES = {"jaxops": "#1b6ca8", "plain JAX": "#f0a04b", "best other peer": "#9aa0a6"}


def _label(script: str, row: dict[str, Any]) -> str:
    unusual = [
        f"{row[key]} vectors" if key == "vectors" else row[key]
        for key, usual in _USUAL.items()
        if row.get(key, usual) != usual
    ]
    return " ".join([script, *filter(None, [row.get("pass"), row.get("shape")]), *unusual])


def _shares(row: dict[str, Any]) -> list[float]:
    times = {key.removesuffix(" us"): time for key, time in row.items() if key.endswith(" us")}
    ordered = [times.pop("jaxops"), times.pop("xla"), min(times.values(), default=np.nan)]
    return [row["% of limit"] * ordered[0] / time for time in ordered]


def main(arguments: list[str]) -> None:
    documents = [json.loads(pathlib.Path(path).read_text()) for path in arguments[1:]]
    if len(devices := {document["device"] for document in documents}) != 1:
        raise app.UsageError("Name one or more JSON files, all from one kind of device.")
    rows = [(document["script"], row) for document in documents for row in document["results"]]
    figure = Figure(figsize=(8, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"% of the memory limit on {devices.pop()}")
    places, shares = np.arange(len(rows)), np.array([_shares(row) for _, row in rows])
    for number, (name, colour) in enumerate(_SERIES.items()):
        axes.barh(places + (number - 1) * 0.27, shares[:, number], 0.27, color=colour, label=name)
    axes.set_yticks(places, [_label(*each) for each in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    # Text stays text, which keeps an SVG small.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(_IMAGE.value)


if __name__ == "__main__":
    app.run(main)
