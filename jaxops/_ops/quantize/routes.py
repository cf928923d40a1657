"""The two ways in which kernels quantise."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.blocks import block_sizes
from jaxops._core.dtypes import DType
from jaxops._core.recipes import Fp8
from jaxops._core.shapes import merge_axes
from jaxops._ops.quantize import reference
from jaxops._ops.quantize.signature import Operands, Options

# (x, packed scales, the rows and columns of a block, the fp8 dtype) -> bytes
type Encode = Callable[[jax.Array, jax.Array, tuple[int, int], DType], jax.Array]


def quantize_by(
    operands: Operands,
    options: Options,
    *,
    by_rows: Callable[[jax.Array, Fp8], Sequence[jax.Array]],
    longest_row: float,
    encode: Encode,
) -> list[jax.Array]:
    """Blocks within a row become the rows of a matrix, which `by_rows` quantises in one pass.

    For other blocks XLA finds the scales, and `encode` divides by them.
    """
    (x, given), recipe = operands, options.recipe
    group = fp8.row_group(recipe.block, x.shape)
    if given is None and group and group <= longest_row:
        codes, scale = by_rows(x.reshape(-1, group), Fp8(recipe.dtype, "row", recipe.scale_dtype))
        return [codes.reshape(x.shape), scale.reshape(*x.shape[:-1], -1)]

    scale = reference.find_scale(x, options) if given is None else given
    batch = jnp.broadcast_shapes(x.shape[:-2], scale.shape[:-2])
    x_batch, scale_batch = merge_axes([x.shape[:-2], scale.shape[:-2]])
    codes = encode(
        x.reshape(*x_batch, *x.shape[-2:]),
        scale.reshape(*scale_batch, *scale.shape[-2:]),
        block_sizes(recipe.block, x.shape),
        jnp.dtype(recipe.dtype),
    ).reshape(*batch, *x.shape[-2:])
    return [codes, scale] if given is None else [codes]
