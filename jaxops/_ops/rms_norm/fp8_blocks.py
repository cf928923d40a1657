"""A norm to fp8 whose scale blocks span rows. It reads its input twice, and stores nothing wide.

The first pass finds the scales. The second is a plain norm, whose weight and bias divide by them.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, fp8
from jaxops._core.choice import Implementation
from jaxops._core.dtypes import arithmetic_dtype, widen
from jaxops._core.quantized import assemble
from jaxops._core.recipes import Fp8
from jaxops._core.shapes import is_static
from jaxops._core.sharding import explicit
from jaxops._core.storage import Leaves
from jaxops._ops.quantize import reference as quantize_reference
from jaxops._ops.quantize import signature as quantize_signature
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.primitive import maxima_p, rms_norm_p
from jaxops._ops.rms_norm.signature import MaximaOptions, Operands, Options

# A smaller result stays in a GPU's L2 cache, where `quantize` reads it with fewer launches.
_LEAST_ELEMENTS = 2**22
# Each row of blocks has its own float32 maxima and weight.
_LEAST_BLOCK_ROWS = 32
# With a block's maximum at least this share of its weights, their quotients stay finite.
_LEAST_SHARE_OF_WEIGHT = 2.0**-110


def applies(operands: Operands, options: Options, recipe: Fp8) -> bool:
    x, arrays = operands.x, jax.tree.leaves(operands)
    if options.axes != (-1,) or x.ndim < 2 or not is_static(x.shape) or x.size < _LEAST_ELEMENTS:
        return False
    height, _ = blocks.block_sizes(recipe.block, x.shape)
    return (
        height >= _LEAST_BLOCK_ROWS
        and x.shape[-2] % height == 0
        and all(each.shape[-2] == 1 for each in jax.tree.leaves((operands.weight, operands.bias)))
        and arithmetic_dtype(*(each.dtype for each in arrays)) == jnp.float32
        # Cutting the rows into blocks would need a new sharding.
        and not any(any(explicit.spec_of(jax.typeof(each))) for each in arrays)
    )


def quantized_norm(
    operands: Operands, options: Options, recipe: Fp8, implementation: Implementation | None
) -> list[object]:
    x, residual, weight, bias = operands
    if residual is not None:
        x = (widen(x, jnp.float32) + widen(residual, jnp.float32)).astype(operands.sum_dtype)
    height, width = blocks.block_sizes(recipe.block, x.shape)
    rows = x.reshape(*x.shape[:-2], -1, height, x.shape[-1])
    weight, bias = jax.tree.map(lambda each: widen(each, jnp.float32)[..., None, :], (weight, bias))
    rows, weight, bias = lax.stop_gradient((rows, weight, bias))

    (maxima,) = maxima_p(Operands(rows, None, weight, bias), MaximaOptions(options), implementation)
    gain = math.apply_gain(jnp.ones_like(maxima), weight, options.weight_offset)
    floor = jnp.where(maxima > 0, jnp.abs(gain) * _LEAST_SHARE_OF_WEIGHT, 0.0)
    by_column = jnp.maximum(maxima, floor)[..., 0, :]
    block = recipe.block if isinstance(recipe.block, str) else (1, width)
    scale = quantize_reference.find_scale(
        by_column, quantize_signature.Options(recipe.with_block(block), x.ndim)
    )
    divisor = blocks.spread_scale(fp8.unpack_scale(scale), block, by_column.shape)[..., None, :]

    def divide(parameter: jax.Array) -> jax.Array:
        """Only a column of zeros can overflow, and an infinity would turn those into NaN."""
        largest = jnp.finfo(jnp.float32).max
        quotient = jnp.clip(parameter / divisor, -largest, largest)
        return jnp.where(jnp.isinf(parameter), parameter, quotient)

    plain = dataclasses.replace(options, weight_offset=0.0, out_dtype=jnp.dtype(recipe.dtype))
    (values,) = rms_norm_p(
        Operands(rows, None, *jax.tree.map(divide, (gain, bias))), plain, implementation
    )
    leaves = Leaves(lax.bitcast_convert_type(values, jnp.uint8).reshape(x.shape), scale)
    result = assemble(leaves, recipe.dtype, recipe.scale_dtype, recipe.block, x.shape, operands)
    return [result] if residual is None else [result, x]
