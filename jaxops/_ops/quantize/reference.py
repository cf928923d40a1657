"""Quantisation in `jax.numpy`."""

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.dtypes import arithmetic_dtype, widen
from jaxops._ops.quantize.signature import Operands, Options


def quantize(operands: Operands, options: Options) -> list[jax.Array]:
    x, given = operands
    scale = find_scale(x, options) if given is None else given
    wide = widen(x, arithmetic_dtype(x.dtype))
    divisor = fp8.unpack_scale(scale).astype(wide.dtype)
    quotient = wide / fp8.spread_scale(divisor, options.recipe.block, x.shape)
    codes = fp8.encode(quotient.astype(jnp.float32), options.recipe.dtype)
    return [codes, scale] if given is None else [codes]


def find_scale(x: jax.Array, options: Options) -> jax.Array:
    """The packed scales."""
    recipe = options.recipe
    largest_float32 = float(jnp.finfo(jnp.float32).max)
    sizes = fp8.finite_size(widen(x, arithmetic_dtype(x.dtype)))
    sizes = jnp.minimum(sizes, largest_float32).astype(jnp.float32)
    if recipe.block == "tensor":
        largest = jnp.max(sizes, tuple(range(-options.core_rank, 0)), keepdims=True, initial=0)
    else:
        *batch, rows, columns = fp8.scale_shape(recipe.block, x.shape)
        height, width = fp8.block_sizes(recipe.block, x.shape)
        ragged = [(0, rows * height - x.shape[-2]), (0, columns * width - x.shape[-1])]
        blocks = jnp.pad(sizes, [(0, 0)] * len(batch) + ragged)
        largest = blocks.reshape(*batch, rows, height, columns, width).max((-3, -1))
    return fp8.pack_scale(fp8.scale_for(largest, recipe), recipe)
