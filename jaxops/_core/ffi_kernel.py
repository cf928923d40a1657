"""Offers a function that calls native handlers as the "ffi" implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import ffi_library
from jaxops._core.chip import target_chip
from jaxops._core.choice import Kernel, Objection, dtype_refusal, no_objection
from jaxops._core.dtypes import FP8S, KERNEL_FLOATS, DType
from jaxops._core.shapes import Shape, is_static, merge_axes

AMPERE = (8, 0)
# Handlers take ten axes, and gemv's matrix needs four of them for itself.
_MOST_BATCH_AXES = 6


def handler_scale(scale: jax.Array | None) -> jax.Array | None:
    """Except for gemv on the CPU, handlers take scales as float32, or as the bytes of e8m0."""
    return scale if scale is None or scale.dtype == jnp.uint8 else scale.astype(jnp.float32)


def too_many_axes(shapes: Sequence[Shape]) -> str | None:
    """Counts the leading axes that are left once those that broadcast alike are joined."""
    rank = max(0, min(map(len, shapes)) - 1)
    if len(merge_axes([shape[:rank] for shape in shapes])[0]) > _MOST_BATCH_AXES:
        return f"the operands broadcast in turns along more than {_MOST_BATCH_AXES} axes"
    return None


def ffi_kernel(
    run: Callable[[Any, Any, str], Sequence[jax.Array]],
    refusal: Objection = no_objection,
    drawback: Objection = no_objection,
    *,
    on_cuda: Callable[[Any, Any], bool] = lambda operands, options: False,
    dtypes: tuple[DType, ...] = KERNEL_FLOATS + FP8S,
) -> Kernel:
    """`on_cuda` says whether a call is one of the fp8 paths, which alone have CUDA kernels."""

    def any_refusal(operands: Any, options: Any, platform: str) -> str | None:
        if platform not in ("cuda", "cpu"):
            return "it needs a CPU or an NVIDIA GPU"
        shapes = [operand.shape for operand in jax.tree.leaves(operands)]
        if platform == "cuda":
            if not on_cuda(operands, options):
                return "its CUDA kernels serve only fp8 gemv and quantisation"
            if not ffi_library.has_cuda():
                return ffi_library.why_no_cuda()
            if target_chip().compute_capability < AMPERE:
                return "it needs compute capability 8.0"
            if not all(map(is_static, shapes)):
                return "a size is symbolic"
        return (
            dtype_refusal(operands, options, dtypes)
            or too_many_axes(shapes)
            or refusal(operands, options, platform)
        )

    return Kernel(run, any_refusal, drawback)
