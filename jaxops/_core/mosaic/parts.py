"""Float32 operands for tensor cores that read only the first bits of each value.

Such an operand is the sum of a few short parts, each of which gets a product of its own.
"""

import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
from jax import lax

TF32_BITS = 11
BFLOAT16_BITS = 8
_FLOAT32_BITS = 24


def truncate(value: jax.Array, bits: int) -> jax.Array:
    mask = jnp.uint32(2**32 - 2 ** (_FLOAT32_BITS - bits))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(value, jnp.uint32) & mask, jnp.float32)


def split(value: jax.Array, bits: int, count: int) -> Iterator[jax.Array]:
    """The last part is not truncated. Two of TF32 hold a float32 to one part in 2^21."""
    for _ in range(count - 1):
        yield (part := truncate(value, bits))
        value = (value - part) * _enlargement(bits)
    yield value


def join(products: Iterable[jax.Array], bits: int) -> jax.Array:
    """Adds up the products of the parts that `split` gave."""

    def add(low: jax.Array, high: jax.Array) -> jax.Array:
        # An infinity makes its low products NaN, while the high ones are right.
        return jnp.where(jnp.abs(low) < jnp.inf, high + low * (1 / _enlargement(bits)), high)

    return functools.reduce(add, reversed(list(products)))


def _enlargement(bits: int) -> float:
    """As it is, the rest of a tiny value would be subnormal, and lose bits."""
    return 2.0 ** (bits - 2)
