"""gemv in plain JAX. Which spelling is faster depends on the dtype and the device."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxops


def _widened(a: Any, dtype: Any) -> jax.Array:
    """Plain JAX's best spelling of scaled fp8: a reshape into blocks, and a broadcast."""
    if not isinstance(a, jaxops.Quantized):
        return a.astype(dtype)
    *batch, height, width = a.shape
    (rows, columns), scale = a.scale.shape[-2:], a.scale.astype(jnp.float32)
    if isinstance(a.block, tuple) and (height % a.block[0] or width % a.block[1]):
        return a.dequantize(dtype)
    blocks = a.values.astype(jnp.float32).reshape(*batch, rows, height // rows, columns, -1)
    return (blocks * scale[..., None, :, None]).reshape(a.shape).astype(dtype)


def dot(a: Any, x: jax.Array, trans: str) -> jax.Array:
    matrix = _widened(a, x.dtype)
    if matrix.ndim == 2:
        return jnp.matmul(x, matrix.T if trans == "N" else matrix, precision="highest")
    spelling = "...k,...ok->...o" if trans == "N" else "...k,...ko->...o"
    return jnp.einsum(spelling, x, matrix, precision="highest")


def multiply_and_sum(a: Any, x: jax.Array, trans: str) -> jax.Array:
    matrix = _widened(a, jnp.float32)
    terms = (matrix if trans == "N" else matrix.mT) * x[..., None, :].astype(jnp.float32)
    return jnp.sum(terms, -1).astype(x.dtype)
