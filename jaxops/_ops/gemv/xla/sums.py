"""Cuts a product's sums into parts: for the error bound, or to widen a part of the matrix only."""

import dataclasses
import functools
from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks
from jaxops._core.dtypes import DType, widen
from jaxops._core.shapes import ceil_div, floor_power_of_two, is_at_most, is_static, round_up
from jaxops._ops.gemv.batches import batch_shape
from jaxops._ops.gemv.groups import STEP_ELEMENTS
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots

# XLA adds up a product's terms in long chains. On rows of one value, a float32 chain of 256 uses
# up the error bound, so longer sums are cut into chunks of half as many. Tensor cores need as short
# ones, as they truncate: on an H100, 512 positive terms of mixed sizes were off by twice the bound.
_LONGEST_CHAIN = 256
CHUNK_TERMS = 128
# The chunks' sums may have this many elements, however small the operands are.
_FEW_SUMS = 2**23
# A smaller batch of chunks saves less than it costs to add its sum to the total.
_LEAST_BATCH = 4
# The sums of the chunks are added up in a tree with this many branches.
_BRANCHES = 16


def needs_chunks(operands: Operands, options: Options, dtype: DType) -> bool:
    """A 16-bit result hides the error of a long chain, and so does arithmetic in float64."""
    result_dtype = options.rounded_to or options.out_dtype
    is_single = jnp.finfo(result_dtype).bits == jnp.finfo(dtype).bits == 32
    is_16_bit = operands.a.dtype.itemsize == operands.x.dtype.itemsize == 2
    return is_single and operands.x.shape[-1] > (CHUNK_TERMS if is_16_bit else _LONGEST_CHAIN)


def result_size(operands: Operands, options: Options) -> int:
    outputs = options.matrix_shape(operands.a)[dots.matrix_axes(options)[0]]
    return prod(batch_shape(operands, options)) * outputs


def is_too_large_to_widen(operands: Operands, options: Options) -> bool:
    return not is_at_most(operands.a.size * options.per_word, STEP_ELEMENTS)


def terms_to_widen(operands: Operands, options: Options) -> int:
    """The terms of one step, where a matrix is too large to widen at once."""
    shape = options.matrix_shape(operands.a)
    per_term = prod(shape) // operands.x.shape[-1] if is_static(shape) else max(shape[-2:])
    return max(CHUNK_TERMS, floor_power_of_two(STEP_ELEMENTS // per_term))


def in_chunks(
    operands: Operands, options: Options, dtype: DType, most_terms: int | None = None
) -> jax.Array:
    """Batched dots of chunks, each of as many as there is memory for the sums of."""
    a, x, results = operands.a, operands.x, result_size(operands, options)
    chunks, batch = ceil_div(x.shape[-1], CHUNK_TERMS), 1
    if is_static((a.size, x.size, results)):
        batch = max(_FEW_SUMS, 2 * (a.size + x.size)) // max(1, results)
        batch = min(batch, (most_terms or chunks * CHUNK_TERMS) // CHUNK_TERMS)
    if batch < min(chunks, _LEAST_BATCH):
        return in_steps(dots.dot, operands, options, dtype, CHUNK_TERMS)
    batch = ceil_div(chunks, ceil_div(chunks, batch))
    return in_steps(_dot_in_chunks, operands, options, dtype, batch * CHUNK_TERMS)


def _dot_in_chunks(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    """With the chunks moved to the front of the operands, cuBLAS would need a transposed copy."""
    spelling = "...ck,...cko->c...o" if options.transpose else "...ck,...ock->c...o"
    a, x = _cut_into_chunks(a, x, options)
    return _in_a_tree(dots.einsum(spelling, x, a, dtype), 0)


def multiply_and_sum_in_chunks(
    a: jax.Array, x: jax.Array, options: Options, dtype: DType
) -> jax.Array:
    a, x = _cut_into_chunks(a, x, options)
    if options.transpose:
        return _in_a_tree(dots.multiply_and_sum(a, x, options, dtype), -2)
    return _in_a_tree(jnp.sum(widen(a, dtype) * widen(x, dtype)[..., None, :, :], -1), -1)


def _cut_into_chunks(a: jax.Array, x: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    """Chunks that divide the terms spare a padded copy."""
    sizes = range(CHUNK_TERMS, CHUNK_TERMS // 4, -1)
    size = next((size for size in sizes if x.shape[-1] % size == 0), CHUNK_TERMS)
    return _cut(a, dots.matrix_axes(options)[1], size), _cut(x, -1, size)


def _in_a_tree(sums: jax.Array, axis: int) -> jax.Array:
    axis %= sums.ndim
    while sums.shape[axis] > 1:
        # XLA would join sums that follow each other into one chain again.
        branches = min(sums.shape[axis], 2 * _BRANCHES)
        sums = _cut(lax.optimization_barrier(sums), axis, branches).sum(axis + 1)
    return sums.squeeze(axis)


def _cut(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Splits an axis in two, the second of this size, and fills it up with zeros."""
    axis, length = axis % array.ndim, array.shape[axis]
    padding = [
        (0, round_up(length, size) - length if at == axis else 0) for at in range(array.ndim)
    ]
    shape = (*array.shape[:axis], ceil_div(length, size), size, *array.shape[axis + 1 :])
    return jnp.pad(array, padding).reshape(shape)


def in_steps(
    multiply: dots.Multiply, operands: Operands, options: Options, dtype: DType, size: int
) -> jax.Array:
    """A loop that multiplies `size` terms at a time."""
    if operands.x.shape[-1] <= size:
        return dots.at_once(multiply, operands, options, dtype)
    axis = dots.matrix_axes(options)[1]
    sizes = blocks.block_sizes(options.block, options.matrix_shape(operands.a))
    steps, rest = divmod(operands.x.shape[-1], size)

    def step(number: Any, length: int = size) -> jax.Array:
        start, own_sizes = number * size, list(sizes)
        own_sizes[axis], places = blocks.cut_blocks(sizes[axis], start, length, size)
        grids = operands.scale, operands.zero_point
        scale, zero_point = blocks.take_scales(grids, {axis: places})
        tensor_scale = operands.tensor_scale
        if tensor_scale is not None and tensor_scale.shape[axis] > 1:
            tensor_scale = lax.dynamic_slice_in_dim(tensor_scale, start, length, axis)
        word = 1 if options.transpose else options.per_word
        a = lax.dynamic_slice_in_dim(operands.a, number * (size // word), length // word, axis)
        x = lax.dynamic_slice_in_dim(operands.x, start, length, -1)
        part = Operands(a, x, scale=scale, zero_point=zero_point, tensor_scale=tensor_scale)
        own = dataclasses.replace(options, block=(own_sizes[0], own_sizes[1]))
        return dots.at_once(multiply, part, own, dtype)

    sums = [_add_up(step, 0, steps), *([step(steps, rest)] if rest else [])]
    return functools.reduce(jnp.add, sums)


def _add_up(term: Callable[[Any], jax.Array], first: Any, count: int) -> jax.Array:
    """The sum of `count` terms from `first` on, in nested loops that keep each chain short."""
    if count == 1:
        return term(first)
    each = 1 if count <= 2 * _BRANCHES else ceil_div(count, _BRANCHES)
    branches, rest = divmod(count, each)
    zeros = jnp.zeros_like(jax.eval_shape(term, first))
    total = lax.fori_loop(
        0, branches, lambda at, total: total + _add_up(term, first + at * each, each), zeros
    )
    return total + _add_up(term, first + branches * each, rest) if rest else total
