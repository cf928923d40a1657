"""Times allclose on arrays that are equal, or that differ.

python -m benchmarks.allclose --shapes=100x100,300000000 --mismatch=none,everywhere
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import jaxops
from benchmarks import runner, shapes
from benchmarks.cases import Case, Contender, with_jax, with_numpy, with_torch
from jaxops import _peers

_settings = runner.define_shapes(
    "100x100", shapes.ALLCLOSE_TABLES, "miopen", shapes.random_allclose_shape
)
_PLACES = {"start": 0.0, "middle": 0.5, "end": 1.0}
_CHOICES = ["none", *_PLACES, "everywhere"]
_MISMATCH = flags.DEFINE_list("mismatch", ["none"], f"Where the arrays differ: any of {_CHOICES}.")
flags.register_validator(_MISMATCH, lambda given: set(given) <= set(_CHOICES), f"use {_CHOICES}")


def _arguments(
    shape: tuple[int, ...], dtype: str, mismatch: str, key: jax.Array
) -> list[jax.Array]:
    a = jax.random.normal(key, shape, dtype)
    if mismatch in _PLACES:
        return [a, a.ravel().at[round(_PLACES[mismatch] * (a.size - 1))].add(1).reshape(shape)]
    # The barrier gives the equal array a buffer of its own.
    return [a, a + 1 if mismatch == "everywhere" else -jax.lax.optimization_barrier(-a)]


def _contenders(dtype: str) -> Iterator[Contender]:
    yield with_jax("jaxops", jaxops.allclose, implementation=runner.IMPLEMENTATION.value)
    yield from (with_jax("xla", spelling) for spelling in _peers.ALLCLOSE_SPELLINGS)
    if runner.wants_peer("numpy") and not runner.on_gpu() and dtype != "bfloat16":
        yield with_numpy(np.allclose)
    if runner.wants_peer("torch"):
        import torch

        yield with_torch("torch", torch.allclose)


def cases() -> Iterator[Case]:
    for mismatch, dtype, text in _settings(_MISMATCH.value, runner.DTYPES.value):
        shape = shapes.parse_shape(text)
        yield Case(
            {"shape": text, "mismatch": mismatch, "dtype": dtype},
            functools.partial(_arguments, shape, dtype, mismatch),
            2 * math.prod(shape) * jnp.dtype(dtype).itemsize,
            0,
            list(_contenders(dtype)),
        )


if __name__ == "__main__":
    runner.main(cases)
