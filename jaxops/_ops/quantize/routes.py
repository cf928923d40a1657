"""The two ways in which kernels quantise."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.shapes import merge_axes
from jaxops._ops.quantize import reference
from jaxops._ops.quantize.signature import Operands, Options
from jaxops._ops.rms_norm import signature as norm


def quantize_with(
    operands: Operands,
    options: Options,
    *,
    by_rows: Callable[[norm.Operands, norm.Options], Sequence[jax.Array]],
    longest_row: float,
    encode: Callable[[jax.Array, jax.Array, tuple[int, int], Any], jax.Array],
) -> list[jax.Array]:
    """Blocks within a row take one pass through the norm's kernel, without the norm.

    For other blocks XLA finds the scales, and `encode(x, scale, block sizes, dtype)` divides.
    """
    (x, given), recipe = operands, options.recipe
    group = fp8.row_group(recipe.block, x.shape)
    if given is None and group and group <= longest_row:
        rows = norm.Operands(x.reshape(-1, group), None, None, None)
        by_row = fp8.Fp8(recipe.dtype, "row", recipe.scale_dtype)
        codes, scale = by_rows(rows, norm.Options((-1,), None, 0.0, jnp.dtype(jnp.float32), by_row))
        return [codes.reshape(x.shape), scale.reshape(*x.shape[:-1], -1)]

    scale = reference.find_scale(x, options) if given is None else given
    batch = jnp.broadcast_shapes(x.shape[:-2], scale.shape[:-2])
    x_batch, scale_batch = merge_axes([x.shape[:-2], scale.shape[:-2]])
    codes = encode(
        x.reshape(*x_batch, *x.shape[-2:]),
        scale.reshape(*scale_batch, *scale.shape[-2:]),
        fp8.block_sizes(recipe.block, x.shape),
        recipe.dtype,
    ).reshape(*batch, *x.shape[-2:])
    return [codes, scale] if given is None else [codes]
