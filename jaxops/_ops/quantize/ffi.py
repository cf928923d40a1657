"""Quantisation through the CPU and CUDA handlers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.blocks import within_a_row
from jaxops._core.ffi_kernel import ffi_kernel, handler_scale
from jaxops._core.ffi_library import call_handler
from jaxops._core.recipes import Fp8
from jaxops._core.shapes import is_static
from jaxops._ops.quantize.routes import quantize_by
from jaxops._ops.quantize.signature import Operands, Options
from jaxops._ops.rms_norm import ffi as norm
from jaxops._ops.rms_norm import signature as norm_signature


def _encode(x: jax.Array, scale: jax.Array, block: tuple[int, int], dtype: Any) -> jax.Array:
    shape = (*jnp.broadcast_shapes(x.shape[:-2], scale.shape[:-2]), *x.shape[-2:])
    return call_handler(
        "encode",
        [x, handler_scale(scale)],
        [(shape, jnp.uint8)],
        code_type=dtype.name,
        block_rows=np.int64(block[0]),
        block_columns=np.int64(block[1]),
    )[0]


def _run(operands: Operands, options: Options, platform: str) -> list[jax.Array]:
    def by_rows(x: jax.Array, recipe: Fp8) -> Sequence[jax.Array]:
        """The norm's handler also quantises rows without normalising them."""
        only_quantise = norm_signature.Options((-1,), None, 0.0, jnp.dtype(jnp.float32), recipe)
        rows = norm_signature.Operands(x, None, None, None)
        return norm.run_forward(rows, only_quantise, platform=platform)

    return quantize_by(operands, options, by_rows=by_rows, longest_row=math.inf, encode=_encode)


def _refusal(operands: Operands, options: Options, platform: str) -> str | None:
    block = options.recipe.block
    spanned = operands.x.shape[-1 if block == within_a_row(block) else -2 :]
    return None if is_static(spanned) else "a block lies along an axis of symbolic size"


kernel = ffi_kernel(_run, _refusal, on_cuda=lambda operands, options: True)
