"""The last step of gemv, for the reference and the Pallas kernels alike."""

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
