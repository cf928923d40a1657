"""Times rms_norm and add_rms_norm, forward and backward.

python -m benchmarks.rms_norm --shapes=16384x4096 --passes=forward,backward
python -m benchmarks.rms_norm --tables=medium,large
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

import jaxops
from benchmarks import runner, shapes
from benchmarks.cases import Case, Contender, random_arrays, with_jax, with_torch
from jaxops import _peers

_settings = runner.define_shapes(
    "8x4096, or 16x56x56x128:1x2 to normalise axes 1 and 2",
    shapes.NORM_TABLES,
    "models",
    shapes.random_norm_shape,
)
_PASSES = flags.DEFINE_list(
    "passes", ["forward", "backward"], "Any of forward, backward, add, add_backward and add_fp8."
)
# The arrays of x's size that each pass reads and writes.
_TRAFFIC = {
    "forward": (1, 1),
    "backward": (2, 1),
    "add": (2, 2),
    "add_backward": (4, 3),
    "add_fp8": (2, 1),
}
flags.register_validator(
    _PASSES, lambda passes: set(passes) <= set(_TRAFFIC), f"use {list(_TRAFFIC)}"
)
EPS = 1e-6


def _in_jax(name: str, library: Any, which: str, **options: Any) -> Contender:
    norm = functools.partial(library.rms_norm, **options)
    add_norm = functools.partial(library.add_rms_norm, **options)

    def add_backward(weight: Any, x: Any, residual: Any, dy: Any, dsum: Any) -> Any:
        results, pull_back = jax.vjp(add_norm, x, residual, weight)
        return results, pull_back((dy, dsum))[::2]

    passes: dict[str, Callable[..., Any]] = {
        "forward": lambda weight, x: norm(x, weight),
        "backward": lambda weight, x, dy: jax.vjp(norm, x, weight)[1](dy),
        "add": lambda weight, x, residual: add_norm(x, residual, weight),
        "add_backward": add_backward,
        "add_fp8": lambda weight, x, residual: add_norm(
            x, residual, weight, out_dtype=jaxops.Fp8()
        ),
    }
    return with_jax(name, passes[which])


def _in_torch(name: str, norm: Callable[..., Any], which: str) -> Iterator[Contender]:
    import torch

    def record_forward(weight: Any, x: Any, dy: Any) -> Any:
        inputs = (x.requires_grad_(), weight.requires_grad_())
        return norm(*inputs), inputs, dy

    if which == "forward":
        yield with_torch(name, lambda weight, x: norm(x, weight))
    elif which == "backward":
        yield with_torch(
            name, functools.partial(torch.autograd.grad, retain_graph=True), record_forward
        )


def _contenders(which: str, shape: tuple[int, ...], axis: tuple[int, ...]) -> Iterator[Contender]:
    yield _in_jax("jaxops", jaxops, which, axis=axis, implementation=runner.IMPLEMENTATION.value)
    yield _in_jax("xla", _peers, which, axis=axis)
    # The others normalise only the last axes.
    if axis != tuple(range(axis[0], len(shape))):
        return
    if runner.wants_peer("torch"):
        import torch

        yield from _in_torch("torch", lambda x, w: torch.rms_norm(x, w.shape, w, EPS), which)
    # Liger refuses longer rows.
    if runner.wants_peer("liger") and runner.on_gpu() and len(axis) == 1 and shape[-1] <= 65536:
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        def liger(x: Any, weight: Any) -> Any:
            return LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "gemma", False)

        yield from _in_torch("liger", liger, which)


def cases() -> Iterator[Case]:
    for which, dtype, text in _settings(_PASSES.value, runner.DTYPES.value):
        shape, axis = shapes.parse_norm_shape(text)
        weight_shape = [shape[at] if at in axis else 1 for at in range(axis[0], len(shape))]
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        reads, writes = _TRAFFIC[which]
        weight_size = math.prod(weight_shape) * jnp.dtype(dtype).itemsize
        extra_written = math.prod(shape) * (which == "add_fp8") + weight_size * (
            "backward" in which
        )
        # Forward and backward together, the sum is written and then read again.
        extra_read = size if which == "add_backward" else 0
        yield Case(
            {"pass": which, "shape": text, "dtype": dtype},
            random_arrays(dtype, weight_shape, *[shape] * reads),
            reads * size + extra_read + weight_size,
            writes * size + extra_written,
            list(_contenders(which, shape, axis)),
        )


if __name__ == "__main__":
    runner.main(cases)
