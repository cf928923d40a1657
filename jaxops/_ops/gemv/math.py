"""The steps around the product, for the reference and the Pallas kernels alike."""

import jax
import jax.numpy as jnp


def scale(factor: jax.Array | None, value: jax.Array) -> jax.Array:
    """As in BLAS, a zero factor ignores the value, even a NaN."""
    if factor is None:
        return value
    return jnp.where(factor == 0, 0.0, factor * value)


def combine(
    product: jax.Array, y: jax.Array | None, alpha: jax.Array | None, beta: jax.Array | None
) -> jax.Array:
    result = scale(alpha, product)
    return result if y is None else result + scale(beta, y)


def position_in_stack(index: jax.Array, size: int) -> jax.Array:
    """As in `a[index]`, a negative index counts from the end, and one out of range is clamped."""
    return jnp.minimum(jnp.maximum(jnp.where(index < 0, index + size, index), 0), size - 1)
