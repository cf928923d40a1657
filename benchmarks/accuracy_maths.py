"""Sweeps the elementwise maths of `jax.numpy`, and prints its error against NumPy float64.

python -m benchmarks.accuracy_maths --dtypes=float16,bfloat16 --functions=exp,hypot
"""

import itertools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tabulate
from absl import app, flags, logging

import jaxops

_UNARY = (
    "sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh"
)
_BINARY = "add subtract multiply divide power hypot arctan2 logaddexp fmod"
_ARITIES = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(_BINARY.split(), 2)
_ARITIES |= {"clip": 3, "multiply_add": 3}

_DTYPES = flags.DEFINE_list("dtypes", ["float16", "bfloat16"], "The dtypes to sweep.")
_FUNCTIONS = flags.DEFINE_list("functions", list(_ARITIES), "The functions to sweep.")
_SAMPLES = flags.DEFINE_integer("samples", 2**18, "Random inputs, where there are too many to try.")
flags.register_validator(
    _FUNCTIONS, lambda names: set(names) <= set(_ARITIES), f"use {list(_ARITIES)}"
)


def _function(numpy: types.ModuleType, name: str) -> Callable[..., Any]:
    return (lambda a, b, c: a * b + c) if name == "multiply_add" else getattr(numpy, name)


def _row(name: str, dtype: str) -> dict[str, Any]:
    functions = _function(jnp, name), _function(np, name)
    report = jaxops.testing.sweep(*functions, dtype, arity=_ARITIES[name], samples=_SAMPLES.value)
    rounded = sum(count for bound, count in report.histogram.items() if bound <= 0.5)
    return {
        "function": name,
        "dtype": dtype,
        "inputs": "all" if report.exhaustive else report.count,
        "% correctly rounded": round(100 * rounded / report.count, 3),
        "max ULP": f"{report.max:.4g}",
        "worst input": ", ".join(f"{value:.6g}" for value in report.worst_input),
    }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    rows = list(itertools.starmap(_row, itertools.product(_FUNCTIONS.value, _DTYPES.value)))
    print(f"{jax.local_devices()[0].device_kind}, JAX {jax.__version__}\n")
    print(tabulate.tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    app.run(main)
