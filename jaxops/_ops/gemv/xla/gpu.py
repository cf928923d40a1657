"""Chooses the spelling of a product for XLA's GPU backend, and for any other but the CPU's."""

import functools
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.shapes import is_at_most
from jaxops._ops.gemv.batches import batch_shape, vector_count
from jaxops._ops.gemv.prefill import rounds_weights
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots, pieces, rounded, sums

# For up to this many vectors, decoding the matrix for each beats storing it widened.
_FEW_VECTORS = 16
# XLA stores all the products for a longer complex128 sum down columns.
_COMPLEX128_CHUNK_TERMS = 30
# The chunks' sums may take this much memory, however small the operands are.
_SMALL_SUMS_ELEMENTS = 2**23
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
    if sums.needs_chunks(operands, options, dtype, _chunk_terms(operands, dtype)):
        return _with_short_chains(operands, options, dtype)
    if _has_dot(operands, dtype):
        return _dot_and_round(operands.a, operands, options, dtype)
    return _widened(dots.dot, operands, options, dtype)


def _has_dot(operands: Operands, dtype: DType) -> bool:
    """For any other matrix, XLA stores a widened copy first."""
    return operands.a.dtype in (dtype, operands.x.dtype)


def _chunk_terms(operands: Operands, dtype: DType) -> int:
    if operands.a.dtype == operands.x.dtype != dtype and operands.a.dtype.itemsize == 2:
        return pieces.tensor_core_chunk_terms(operands.a.dtype)
    return sums.CHUNK_TERMS


def _result_size(operands: Operands, options: Options) -> int:
    outputs = options.matrix_shape(operands.a)[dots.matrix_axes(options)[0]]
    return prod(batch_shape(operands, options)) * outputs


def _widened(
    multiply: dots.Multiply, operands: Operands, options: Options, dtype: DType
) -> jax.Array:
    if not sums.is_too_large_to_widen(operands, options):
        return dots.at_once(multiply, operands, options, dtype)
    return sums.in_steps(multiply, operands, options, dtype, sums.terms_to_widen(operands, options))


def _without_dot(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Many threads share each of these sums, which keeps its chains short."""
    multiply = dots.multiply_and_sum
    if dtype == jnp.complex128 and options.transpose:
        chunk = _COMPLEX128_CHUNK_TERMS
        return sums.in_chunks(multiply, operands.a, operands.x, options, dtype, chunk)
    if options.code_type == jnp.float4_e2m1fn:
        # XLA stores these codes unpacked, as their decoding reads each twice.
        return _widened(multiply, operands, options, dtype)
    return dots.at_once(multiply, operands, options, dtype)


def _dot_and_round(a: jax.Array, operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """A dot that rounds its own sums saves a pass over the result."""
    x = operands.x
    is_unsplit = x.shape[-1] <= _TERMS_TOO_FEW_TO_SPLIT or is_at_most(
        _RESULTS_TO_FILL_A_GPU, _result_size(operands, options)
    )
    can_round = a.dtype == x.dtype == options.out_dtype and is_unsplit
    return dots.dot(a, x, options, options.out_dtype if can_round else dtype)


def _prefill(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    weights, powers = rounded.weights(operands, options)
    if powers is None:
        return _dot_and_round(weights, operands, options, dtype)
    return dots.dot(weights, operands.x, options, dtype) * powers


def _with_short_chains(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    chunk = _chunk_terms(operands, dtype)
    in_a_loop = functools.partial(sums.in_steps, dots.dot, operands, options, dtype, chunk)
    if pieces.are_faster(operands, options, dtype, target_chip()):
        result = pieces.product(operands, options, dtype)
        return lax.cond(jnp.isfinite(result).all(), lambda: result, in_a_loop)

    # As a batch the chunks take two launches, but all their sums are stored.
    stored = _result_size(operands, options) * (operands.x.shape[-1] // chunk)
    limits = (_SMALL_SUMS_ELEMENTS, operands.a.size, operands.x.size)
    is_widened = not _has_dot(operands, dtype) and sums.is_too_large_to_widen(operands, options)
    if is_widened or not any(is_at_most(stored, limit) for limit in limits):
        return in_a_loop()
    matrix = dots.matrix(operands, options, dtype)
    return sums.in_chunks(dots.dot, matrix, operands.x, options, dtype, chunk)
