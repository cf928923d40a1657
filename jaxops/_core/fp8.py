"""The formulas for scales that the references and the Pallas kernels share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops._core.blocks import Block
from jaxops._core.dtypes import E8M0, DType
from jaxops._core.formats import FORMATS
from jaxops._core.recipes import Fp8, Recipe
from jaxops._core.shapes import Shape

_MANTISSA_BITS = 23


def row_group(block: Block, shape: Shape) -> int | None:
    """The elements that share a scale, if a kernel that holds a row can find the scale itself."""
    if block == "row":
        return shape[-1]
    fits = not isinstance(block, str) and block[0] == 1 and shape[-1] % block[1] == 0
    return int(block[1]) if fits and block[1] in (16, 32, 64, 128) else None


def finite_size(value: jax.Array) -> jax.Array:
    size = jnp.abs(value)
    return jnp.where(size < jnp.inf, size, 0.0)


def scale_for(largest_size: jax.Array, recipe: Recipe) -> jax.Array:
    """The float32 scale that maps a block's largest finite size to the largest value."""
    largest = np.float32(recipe.format.largest)
    if recipe.scale_dtype == E8M0:
        # The difference of the bits is the quotient's exponent, rounded up without any error.
        bits = lax.bitcast_convert_type(largest_size, jnp.int32) - int(largest.view(np.int32))
        exponent = (bits + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
        scale_bits = (jnp.maximum(exponent, -126) + 127) << _MANTISSA_BITS
        scale = lax.bitcast_convert_type(scale_bits, jnp.float32)
    else:
        scale = jnp.maximum(largest_size * float(1 / largest), 2.0**-126)
    # On a CPU, XLA would also find a subnormal equal to zero.
    return jnp.where(lax.bitcast_convert_type(largest_size, jnp.int32) == 0, 1.0, scale)


def pack_scale(scale: jax.Array, recipe: Recipe) -> jax.Array:
    """What `scale_for` gave, as operands hold it: float32, or the bytes of e8m0."""
    if recipe.scale_dtype != E8M0:
        return scale
    return (lax.bitcast_convert_type(scale, jnp.int32) >> _MANTISSA_BITS).astype(jnp.uint8)


def packed_scale_dtype(recipe: Fp8) -> DType:
    return jnp.dtype(jnp.uint8 if recipe.scale_dtype == E8M0 else jnp.float32)


def unpack_scale(scale: jax.Array, byte_dtype: DType = E8M0) -> jax.Array:
    """The float32 values of scales. Bytes hold scales of `byte_dtype`."""
    if scale.dtype != jnp.uint8:
        return scale.astype(jnp.float32)
    code = scale.astype(jnp.int32)
    if byte_dtype != E8M0:
        return _e4m3_to_float32(code)
    # With this mantissa bit, the lowest code is the subnormal 2^-127 and the highest is NaN.
    mantissa = jnp.where((code == 0) | (code == 255), jnp.int32(2 ** (_MANTISSA_BITS - 1)), 0)
    return lax.bitcast_convert_type(code << _MANTISSA_BITS | mantissa, jnp.float32)


def _e4m3_to_float32(code: jax.Array) -> jax.Array:
    """By integer arithmetic, which chips without fp8 conversions have too."""
    bits = code & 0x7F
    normal = lax.bitcast_convert_type((bits << 20) + (120 << _MANTISSA_BITS), jnp.float32)
    # A subnormal has no leading bit, and the exponent of the smallest normal number.
    magnitude = jnp.minimum(normal, 2 * normal - 2.0**-6)
    magnitude = jnp.where(bits == 0x7F, jnp.float32(jnp.nan), magnitude)
    return jnp.where(code == bits, magnitude, -magnitude)


def encode(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The bytes of the nearest fp8 values."""
    return FORMATS[jnp.dtype(dtype)].encode(value)
