"""Exact scaling by 2^64. XLA's arithmetic on a CPU takes subnormals for zero, so these use bits."""

import jax
import jax.numpy as jnp
from jax import lax

_EXPONENT = 64
MAGNIFICATION = 2.0**_EXPONENT


def magnify(value: jax.Array) -> jax.Array:
    """`value * 2**64`, for float32, float64 or their complex numbers."""
    if jnp.iscomplexobj(value):
        return lax.complex(magnify(value.real), magnify(value.imag))
    limits = jnp.finfo(value.dtype)
    gaps = magnitude_bits(value)
    subnormal = gaps.astype(value.dtype) * 2.0 ** (limits.minexp - limits.nmant + _EXPONENT)
    return jnp.where(gaps < 2**limits.nmant, jnp.copysign(subnormal, value), value * MAGNIFICATION)


def shrink(value: jax.Array) -> jax.Array:
    """`value / 2**64`, for float32."""
    gaps = lax.round(jnp.abs(value) * 2.0 ** (149 - _EXPONENT), lax.RoundingMethod.TO_NEAREST_EVEN)
    sign = lax.bitcast_convert_type(value, jnp.int32) & -(2**31)
    subnormal = lax.bitcast_convert_type(gaps.astype(jnp.int32) | sign, jnp.float32)
    return jnp.where(gaps < 2**23, subnormal, value * (1 / MAGNIFICATION))


def magnitude_bits(value: jax.Array) -> jax.Array:
    """The bits of the absolute value, as integers. They have the order of the floats."""
    integers = jnp.dtype(f"int{8 * value.dtype.itemsize}")
    return lax.bitcast_convert_type(value, integers) & jnp.iinfo(integers).max


def is_tiny(scale: jax.Array) -> jax.Array:
    """Which float32 scales can meet subnormals."""
    return jnp.abs(scale) < 1 / MAGNIFICATION


def magnify_tiny(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which scales are tiny, and the scales with those magnified."""
    return is_tiny(scale), jnp.where(is_tiny(scale), magnify(scale), scale)
