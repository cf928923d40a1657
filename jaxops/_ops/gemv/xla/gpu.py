"""Chooses the spelling of a product for XLA's GPU backend, and for any other but the CPU's."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.shapes import is_at_most
from jaxops._ops.gemv.batches import vector_count
from jaxops._ops.gemv.prefill import rounds_weights
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots, pieces, rounded, sums

# For up to this many vectors, decoding the matrix for each beats storing it widened.
_FEW_VECTORS = 16
# cuBLAS splits the terms of a product that has few results and long sums, and it may round the
# parts to the result's dtype.
_RESULTS_TO_FILL_A_GPU = 2**21
_TERMS_TOO_FEW_TO_SPLIT = 256


def product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    vectors = vector_count(operands)
    if rounds_weights(operands, options):
        return _prefill(operands, options, dtype)
    if vectors == 1 or (is_at_most(vectors, _FEW_VECTORS) and not _has_dot(operands, dtype)):
        return _without_dot(operands, options, dtype)
    if sums.needs_chunks(operands, options, dtype):
        return _with_short_chains(operands, options, dtype)
    if _has_dot(operands, dtype):
        return _dot_and_round(operands.a, operands, options, dtype)
    if not sums.is_too_large_to_widen(operands, options):
        return dots.at_once(dots.dot, operands, options, dtype)
    return sums.in_steps(dots.dot, operands, options, dtype, sums.terms_to_widen(operands, options))


def _has_dot(operands: Operands, dtype: DType) -> bool:
    """For any other matrix, XLA stores a widened copy first."""
    return operands.a.dtype in (dtype, operands.x.dtype)


def _without_dot(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Many threads share each of these sums, which keeps its chains short."""
    if dtype == jnp.complex128 and options.transpose:
        return _complex_sum_down_columns(operands.a.astype(dtype), operands.x.astype(dtype))
    return dots.at_once(dots.multiply_and_sum, operands, options, dtype)


def _complex_sum_down_columns(a: jax.Array, x: jax.Array) -> jax.Array:
    """One real sum for both parts. For a complex128 sum, XLA would first store all its terms."""
    for_real, for_imaginary = (
        jnp.stack(parts, -1)[..., None, :] for parts in ([x.real, x.imag], [-x.imag, x.real])
    )
    parts = (a.real[..., None] * for_real + a.imag[..., None] * for_imaginary).sum(-3)
    return lax.complex(parts[..., 0], parts[..., 1])


def _dot_and_round(a: jax.Array, operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """A dot that rounds its own sums saves a pass over the result."""
    x = operands.x
    is_unsplit = x.shape[-1] <= _TERMS_TOO_FEW_TO_SPLIT or is_at_most(
        _RESULTS_TO_FILL_A_GPU, sums.result_size(operands, options)
    )
    can_round = a.dtype == x.dtype == options.out_dtype and is_unsplit
    return dots.dot(a, x, options, options.out_dtype if can_round else dtype)


def _prefill(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    weights, powers = rounded.weights(operands, options)
    if powers is None:
        return _dot_and_round(weights, operands, options, dtype)
    return dots.dot(weights, operands.x, options, dtype) * powers


def _with_short_chains(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    most_terms = None if _has_dot(operands, dtype) else sums.terms_to_widen(operands, options)
    in_chunks = functools.partial(sums.in_chunks, operands, options, dtype, most_terms)
    if not pieces.are_faster(operands, options, dtype, target_chip()):
        return in_chunks()
    result = pieces.product(operands, options, dtype)
    return lax.cond(jnp.isfinite(result).all(), lambda: result, in_chunks)
