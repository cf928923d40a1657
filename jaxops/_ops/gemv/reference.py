"""gemv in `jax.numpy`."""

import math as scalar_math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType, arithmetic_dtype, widen
from jaxops._ops.gemv import math
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options


def vector_count(operands: Operands) -> int:
    """How many vectors meet each matrix."""
    sizes = zip(operands.a.shape[:-2], operands.x.shape[:-1], strict=True)
    return scalar_math.prod(x_size for a_size, x_size in sizes if a_size == 1)


def gemv(operands: Operands, options: Options) -> list[jax.Array]:
    dtype = arithmetic_dtype(options.out_dtype, *(a.dtype for a in jax.tree.leaves(operands)))
    y, alpha, beta = (None if each is None else widen(each, dtype) for each in operands[2:])
    product = _product(operands, options, dtype)
    return [math.combine(product, y, alpha, beta).astype(options.out_dtype)]


def _product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    a, x = operands.a.conj() if options.conjugate else operands.a, operands.x
    vectors = vector_count(operands)
    # A dot of these would first widen the whole matrix in memory.
    widens = a.dtype != dtype and (vectors == 1 or a.dtype != x.dtype)
    if widens and vectors <= MOST_VECTORS:
        terms = widen(a, dtype) * jnp.expand_dims(widen(x, dtype), -1 if options.transpose else -2)
        return jnp.sum(terms, axis=-2 if options.transpose else -1)
    if a.dtype != x.dtype:
        a, x = widen(a, dtype), widen(x, dtype)
    return jnp.einsum(
        "...ko,...k->...o" if options.transpose else "...ok,...k->...o",
        a,
        x,
        precision=lax.Precision.HIGHEST,
        preferred_element_type=dtype,
    )
