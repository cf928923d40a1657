"""Prints results as a table, and saves them as JSON or CSV."""

import collections
import csv
import dataclasses
import json
import pathlib
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import jax
import tabulate


@dataclasses.dataclass(frozen=True)
class Result:
    label: dict[str, Any]
    implementation: str
    bytes_moved: int
    limit_seconds: float
    seconds: dict[str, float]

    def as_row(self) -> dict[str, Any]:
        ours = self.seconds["jaxops"]
        row = self.label | {
            "implementation": self.implementation,
            "jaxops us": round(ours * 1e6, 2),
            "GB/s": round(self.bytes_moved / ours / 1e9, 1),
            "% of limit": round(100 * self.limit_seconds / ours),
        }
        for peer, seconds in self.seconds.items():
            if peer != "jaxops":
                row |= {
                    f"{peer} us": round(seconds * 1e6, 2),
                    f"x {peer}": round(seconds / ours, 2),
                }
        return row


def _means(results: Sequence[Result]) -> list[dict[str, Any]]:
    """The speed-up over each peer, for each dtype and pass."""
    speedups = collections.defaultdict(list)
    for result in results:
        kind = " ".join(result.label[key] for key in ("pass", "dtype") if key in result.label)
        for peer, seconds in result.seconds.items():
            speedups[kind, peer].append(seconds / result.seconds["jaxops"])
    return [
        {
            "cases": f"{len(ratios)} {kind}",
            "over": peer,
            "mean": statistics.mean(ratios),
            "geometric mean": statistics.geometric_mean(ratios),
            "worst": min(ratios),
        }
        for (kind, peer), ratios in speedups.items()
        if peer != "jaxops"
    ]


def write(results: Sequence[Result], json_path: str | None, csv_path: str | None) -> None:
    rows = [result.as_row() for result in results]
    device = jax.local_devices()[0].device_kind
    print_table(rows, device)
    print("\n" + tabulate.tabulate(_means(results), "keys", "github", floatfmt=".2f"))
    save(rows, device, json_path, csv_path)


def print_table(rows: Sequence[dict[str, Any]], device: str) -> None:
    print(f"{device}, JAX {jax.__version__}; 'x peer' is the peer's time over ours\n")
    print(tabulate.tabulate(rows, headers="keys", tablefmt="github"))


def save(
    rows: Sequence[dict[str, Any]], device: str, json_path: str | None, csv_path: str | None = None
) -> None:
    if json_path:
        script = pathlib.Path(sys.argv[0]).stem
        document = {"script": script, "device": device, "jax": jax.__version__, "results": rows}
        pathlib.Path(json_path).write_text(json.dumps(document, indent=1) + "\n")
    if csv_path:
        with open(csv_path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)
