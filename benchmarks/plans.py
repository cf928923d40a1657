"""Runs another benchmark under other plans: those of another chip, or with fields changed.

python -m benchmarks.plans --target=sm_80 rms_norm --shapes=8192x8192
python -m benchmarks.plans --show --set=BackwardPlan.workers=264 rms_norm --shapes=2048x4096
python -m benchmarks.plans --set=GemvPlan.split_k.cluster_size=2 gemv --shapes=63x131071
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import os
import runpy
import sys
from typing import Any

import jaxops
from jaxops._core.chip import target_chip
from jaxops._core.mosaic.plans import override_plans

# A field's new value, or the changes to the fields within it.
type Changes = dict[str, Any]


def parse_changes(settings: list[str]) -> Changes:
    """Turns texts like `Plan.tile.height=2` into nested dictionaries."""
    changes: Changes = {}
    for setting in settings:
        path, _, value = setting.partition("=")
        *parents, field = path.split(".")
        if not parents or not value:
            raise ValueError(f"--set={setting} is no change; write it as Plan.field=value.")
        inner = functools.reduce(lambda outer, name: outer.setdefault(name, {}), parents, changes)
        inner[field] = ast.literal_eval(value)
    return changes


def changed(value: Any, changes: Changes) -> Any:
    """Changes all fields at once, since a plan checks itself each time that it is made."""
    fields = {
        name: changed(getattr(value, name), change) if isinstance(change, dict) else change
        for name, change in changes.items()
    }
    if isinstance(value, tuple):
        return value._replace(**fields)  # type: ignore[attr-defined]
    return dataclasses.replace(value, **fields)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--target", help="Plan for this architecture, with the local GPU's size.")
    parser.add_argument("--set", action="append", default=[], metavar="PLAN.FIELD=VALUE")
    parser.add_argument("--show", action="store_true", help="Print each plan.")
    parser.add_argument("script", help="A benchmark, such as rms_norm.")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="Its flags.")
    arguments = parser.parse_args()
    changes, seen = parse_changes(arguments.set), set[Any]()

    def edit(plan: Any) -> Any:
        plan = changed(plan, changes.get(type(plan).__name__, {}))
        if arguments.show and plan not in seen:
            print(plan, file=sys.stderr)
        seen.add(plan)
        return plan

    # JAX starts here, before the script can leave PyTorch its share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with contextlib.ExitStack() as stack:
        if arguments.target:
            size = target_chip().multiprocessors
            stack.enter_context(jaxops.target(arguments.target, multiprocessors=size))
        stack.enter_context(override_plans(edit))
        sys.argv = [arguments.script, *arguments.flags]
        try:
            runpy.run_module(f"benchmarks.{arguments.script}", run_name="__main__")
        finally:
            for name in changes.keys() - {type(plan).__name__ for plan in seen}:
                print(f"No kernel had a {name}, so its changes did nothing.", file=sys.stderr)


if __name__ == "__main__":
    main()
