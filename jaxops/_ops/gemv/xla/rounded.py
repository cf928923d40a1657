"""Rounds a narrow matrix to the vectors' 16-bit dtype, at the speed of a GPU's memory."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, fp8
from jaxops._core.dtypes import DType
from jaxops._core.formats import FORMATS
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots

# A float16 holds all numbers below twice this power of two.
_FLOAT16_EXPONENT = 14
_LARGEST_ZERO_POINT = 255


def weights(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array | None]:
    """The matrix, and for float16 the power of two that each output must be multiplied by."""
    value = dots.matrix(operands, options, jnp.dtype(jnp.float32))
    if operands.x.dtype != jnp.float16 or operands.scale is None:
        return _stored_in_pairs(value, operands.x.dtype), None
    exponent = _exponent_for_float16(operands, options)
    fitted = _stored_in_pairs(value * _power_of_two(-exponent), operands.x.dtype)
    return fitted, _power_of_two(exponent).squeeze(dots.matrix_axes(options)[1])


def _exponent_for_float16(operands: Operands, options: Options) -> jax.Array:
    """Brings the largest weight that an output's scales allow to the top of float16's range."""
    assert options.code_type is not None
    terms_axis = dots.matrix_axes(options)[1]

    def largest(grid: jax.Array) -> jax.Array:
        return jnp.abs(grid).max(terms_axis, keepdims=True)

    scale = largest(fp8.unpack_scale(operands.scale, options.scale_type))
    scale = blocks.spread_scale(scale, options.block, options.matrix_shape(operands.a))
    if operands.tensor_scale is not None:
        scale *= largest(operands.tensor_scale)
    offset = 0 if operands.zero_point is None else _LARGEST_ZERO_POINT
    limit = scale * (FORMATS[options.code_type].largest + offset)
    exponent = (lax.bitcast_convert_type(limit, jnp.int32) >> 23) - 127
    return jnp.clip(exponent - _FLOAT16_EXPONENT, -126, 126)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _stored_in_pairs(value: jax.Array, dtype: DType) -> jax.Array:
    """XLA gives a thread four results, so with 16-bit ones the launch of blocks limits the speed.

    On an H100, 14336 by 4096 four-bit weights took 71 us that way, and 52 us as pairs.
    """
    rounded = value.astype(dtype)
    if value.shape[-1] % 2:
        return rounded
    bits = lax.bitcast_convert_type(rounded, jnp.uint16).astype(jnp.uint32)
    pairs = lax.optimization_barrier(bits[..., 0::2] | bits[..., 1::2] << 16)
    return lax.bitcast_convert_type(pairs, dtype).reshape(value.shape)
