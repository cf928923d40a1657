"""Products of float32 arrays on tensor cores that read only TF32, the first 11 bits of each value.

Two such parts hold a float32 to one part in 2^21.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

# Unscaled, the low part of a tiny value would be subnormal, and lose bits.
_LOW_SCALE = 2.0**9


def truncate(value: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(value, jnp.uint32)
    return lax.bitcast_convert_type(bits & jnp.uint32(0xFFFFE000), jnp.float32)


def multiply_in_parts(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    left: jax.Array,
    right: jax.Array,
    splits_left: bool,
    splits_right: bool,
) -> jax.Array:
    """An operand that is not split must be exact in TF32."""
    high_left = truncate(left) if splits_left else left
    high_right = truncate(right) if splits_right else right
    high, lows = multiply(high_left, high_right), []
    if splits_left:
        lows.append(multiply((left - high_left) * _LOW_SCALE, high_right))
    if splits_right:
        lows.append(multiply(high_left, (right - high_right) * _LOW_SCALE))
    if not lows:
        return high
    low = sum(lows[1:], lows[0])
    # An infinity makes its low products NaN, while the high ones are right.
    return jnp.where(jnp.abs(low) < jnp.inf, high + low * (1 / _LOW_SCALE), high)
