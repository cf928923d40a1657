"""Prints results as a table, and saves them as JSON or CSV."""

import csv
import dataclasses
import json
import pathlib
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


def write(results: Sequence[Result], json_path: str | None, csv_path: str | None) -> None:
    rows = [result.as_row() for result in results]
    device = jax.local_devices()[0].device_kind
    print(f"{device}, JAX {jax.__version__}; 'x peer' is the peer's time over ours\n")
    print(tabulate.tabulate(rows, headers="keys", tablefmt="github"))
    if json_path:
        document = {"device": device, "jax": jax.__version__, "results": rows}
        pathlib.Path(json_path).write_text(json.dumps(document, indent=1) + "\n")
    if csv_path:
        with open(csv_path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)
