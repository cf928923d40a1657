"""Chooses the spelling of a product for XLA's CPU backend."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import fp8, subnormals
from jaxops._core.dtypes import DType
from jaxops._core.shapes import is_at_most
from jaxops._ops.gemv.batches import vector_count
from jaxops._ops.gemv.prefill import rounds_weights
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots, sums

# For up to this many float32 vectors, a multiply and a sum beat a loop of dots.
_FEW_VECTORS = 16
# So they do for one vector and complex matrices of up to this many elements, two- or threefold.
_SMALL_COMPLEX_MATRIX = 256


def product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    a, x, vectors = operands.a, operands.x, vector_count(operands)
    # Rounding to float16 would gain nothing, as XLA has no dot of it.
    if rounds_weights(operands, options) and x.dtype == jnp.bfloat16:
        return _dot(_rounded(operands, options, dtype), x, options, dtype)

    needs_chunks = sums.needs_chunks(operands, options, dtype)
    if a.dtype == dtype == jnp.float32 and is_at_most(vectors, _FEW_VECTORS):
        multiply = sums.multiply_and_sum_in_chunks if needs_chunks else dots.multiply_and_sum
        return multiply(a, x, options, dtype)

    is_small = is_at_most(a.shape[-2] * a.shape[-1], _SMALL_COMPLEX_MATRIX)
    if jnp.iscomplexobj(a) and vectors == 1 and is_small:
        return dots.multiply_and_sum(a, x, options, dtype)

    dot = _two_row_dot if vectors == 1 and dtype == jnp.float32 else _dot
    if needs_chunks:
        # XLA would transpose the matrix for a dot that has the chunks as a batch.
        return sums.in_steps(dot, operands, options, dtype, sums.CHUNK_TERMS)
    has_dot = a.dtype == dtype or a.dtype == x.dtype == jnp.bfloat16
    if not has_dot and sums.is_too_large_to_widen(operands, options):
        return sums.in_steps(dot, operands, options, dtype, sums.terms_to_widen(operands, options))
    return dots.at_once(dot, operands, options, dtype)


def _rounded(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """The matrix is stored in any case, so it costs nothing to choose its formula at run time."""

    def formula(may_have_tiny_scales: bool) -> jax.Array:
        return dots.matrix(operands, options, dtype, may_have_tiny_scales).astype(operands.x.dtype)

    is_tiny = [
        subnormals.is_tiny(fp8.unpack_scale(each, options.scale_type)).any()
        for each in jax.tree.leaves((operands.scale, operands.tensor_scale))
    ]
    return lax.cond(jnp.array(is_tiny, bool).any(), lambda: formula(True), lambda: formula(False))


def _dot(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    """In the other order of the operands XLA transposes the matrix, and takes 18 times as long."""
    batch = list(range(x.ndim - 1))
    order = sorted(batch, key=lambda at: a.shape[at] == 1)
    if order == batch or not options.transpose:
        return dots.dot(a, x, options, dtype, matrix_first=not options.transpose)
    # JAX 0.11 has no transposed bfloat16 dot unless the matrices' batch axes lead.
    a, x = (jnp.moveaxis(each, order, batch) for each in (a, x))
    return jnp.moveaxis(dots.dot(a, lax.optimization_barrier(x), options, dtype), batch, order)


def _two_row_dot(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    """Only a product with several rows gets XLA's fast routines."""
    return _dot(a[None], jnp.stack([x, jnp.zeros_like(x)]), options, dtype)[0]
