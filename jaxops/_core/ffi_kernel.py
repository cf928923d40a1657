"""Offers a function that calls native handlers as the "ffi" implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import ffi_library
from jaxops._core.chip import target_chip
from jaxops._core.choice import Kernel, Objection, dtype_refusal, no_objection
from jaxops._core.dtypes import FP8S, KERNEL_FLOATS

AMPERE = (8, 0)


def handler_scale(scale: jax.Array | None) -> jax.Array | None:
    """Handlers take scales as float32, or as the bytes of e8m0."""
    return scale if scale is None or scale.dtype == jnp.uint8 else scale.astype(jnp.float32)


def ffi_kernel(
    run: Callable[[Any, Any, str], Sequence[jax.Array]],
    refusal: Objection = no_objection,
    drawback: Objection = no_objection,
    *,
    on_cuda: Callable[[Any, Any], bool] = lambda operands, options: False,
) -> Kernel:
    """`on_cuda` says whether a call is one of the fp8 paths, which alone have CUDA kernels."""

    def any_refusal(operands: Any, options: Any, platform: str) -> str | None:
        if platform not in ("cuda", "cpu"):
            return "it needs a CPU or an NVIDIA GPU"
        if platform == "cuda":
            if not on_cuda(operands, options):
                return "its CUDA kernels serve only fp8 gemv and quantisation"
            if not ffi_library.has_cuda():
                return "jaxops was built without nvcc, so it has no CUDA kernels"
            if target_chip().compute_capability < AMPERE:
                return "it needs compute capability 8.0"
        allowed = KERNEL_FLOATS + FP8S
        return dtype_refusal(operands, options, allowed) or refusal(operands, options, platform)

    return Kernel(run, any_refusal, drawback)
