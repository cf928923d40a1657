"""Times rms_norm and add_rms_norm, forward and backward.

python -m benchmarks.rms_norm --shapes=16384x4096 --passes=forward,backward
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

import jaxops
from benchmarks import runner
from benchmarks.cases import (
    SHAPES,
    Case,
    Contender,
    parse_shape,
    random_arrays,
    with_jax,
    with_torch,
)

_SHAPES = flags.DEFINE_list(
    "shapes",
    ["x".join(map(str, entry["shape"])) for entry in SHAPES["rms_norm"]["models"]],
    "Shapes, such as 8x4096. The last axis is normalised.",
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


def textbook(x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse_rms = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + EPS)
    return (wide * inverse_rms * weight.astype(jnp.float32)).astype(x.dtype)


def _textbook_add(
    x: jax.Array, residual: jax.Array, weight: jax.Array, out_dtype: Any = None
) -> Any:
    total = x + residual
    if out_dtype is None:
        return textbook(total, weight), total
    y = textbook(total.astype(jnp.float32), weight)
    scale = jnp.max(jnp.abs(y), -1, keepdims=True) / 448
    return jaxops.Quantized((y / scale).astype(out_dtype.dtype), scale, "row"), total


def _in_jax(
    name: str, norm: Callable[..., Any], add_norm: Callable[..., Any], which: str
) -> Contender:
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


def _contenders(which: str, length: int) -> Iterator[Contender]:
    ours = (
        functools.partial(op, implementation=runner.IMPLEMENTATION.value)
        for op in (jaxops.rms_norm, jaxops.add_rms_norm)
    )
    yield _in_jax("jaxops", next(ours), next(ours), which)
    yield _in_jax("xla", textbook, _textbook_add, which)
    if runner.wants_peer("torch"):
        import torch

        yield from _in_torch("torch", lambda x, w: torch.rms_norm(x, (length,), w, EPS), which)
    # Liger refuses longer rows.
    if runner.wants_peer("liger") and runner.on_gpu() and length <= 65536:
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        def liger(x: Any, weight: Any) -> Any:
            return LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "gemma", False)

        yield from _in_torch("liger", liger, which)


def cases() -> Iterator[Case]:
    for which, dtype, text in itertools.product(_PASSES.value, runner.DTYPES.value, _SHAPES.value):
        shape = parse_shape(text)
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        reads, writes = _TRAFFIC[which]
        # Forward and backward together, the sum is written and then read again.
        extra_read = size if which == "add_backward" else 0
        yield Case(
            {"pass": which, "shape": text, "dtype": dtype},
            random_arrays(dtype, shape[-1:], *[shape] * reads),
            reads * size + extra_read,
            writes * size + (math.prod(shape) if which == "add_fp8" else 0),
            list(_contenders(which, shape[-1])),
        )


if __name__ == "__main__":
    runner.main(cases)
