"""The `@` operator of a `Quantized`, with the shapes of `jnp.matmul`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.quantized import Quantized, as_plain
from jaxops._ops.gemv.api import gemv


def matmul(left: Any, right: Any) -> jax.Array:
    left, right = (
        each if isinstance(each, Quantized) else jnp.asarray(each) for each in (left, right)
    )
    if 0 in (left.ndim, right.ndim) or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ValueError(f"The shapes {left.shape} and {right.shape} have no matrix product.")
    if isinstance(right, Quantized) and right.ndim > 1:
        return _times_rows(right, left, "T")
    if left.ndim > 1 and right.ndim > 1:
        return _times_rows(left, right.mT, "N").mT
    if left.ndim > 1:
        return gemv(left, right)
    if right.ndim > 1:
        return gemv(right, left, trans="T")
    return gemv(as_plain(left)[None], right)[0]


def _times_rows(matrices: Quantized, rows: Any, trans: Any) -> jax.Array:
    """Each of the matrices times all the rows of the matrix that broadcasts against it."""
    if matrices.ndim == 2 or rows.ndim == 1:
        return gemv(matrices, rows, trans=trans)
    rows = as_plain(rows)
    rows = jnp.moveaxis(jnp.expand_dims(rows, range(matrices.ndim - rows.ndim)), -2, 0)
    return jnp.moveaxis(gemv(matrices, rows, trans=trans), 0, -2)
