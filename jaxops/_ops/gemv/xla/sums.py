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
from jaxops._core.dtypes import DType
from jaxops._core.shapes import ceil_div, floor_power_of_two, is_at_most, is_static, round_up
from jaxops._ops.gemv.groups import STEP_ELEMENTS
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla import dots

# XLA adds up a product's terms in long chains. On rows of one value, a float32 chain of 256 uses
# up the error bound, so longer sums are cut into chunks of half as many.
_LONGEST_CHAIN = 256
CHUNK_TERMS = 128
# The sums of the chunks are added up in a tree with this many branches.
_BRANCHES = 16


def needs_chunks(
    operands: Operands, options: Options, dtype: DType, chunk: int = CHUNK_TERMS
) -> bool:
    """A 16-bit result hides the error of a long chain, and so does arithmetic in float64."""
    result_dtype = options.rounded_to or options.out_dtype
    is_single = jnp.finfo(result_dtype).bits == jnp.finfo(dtype).bits == 32
    return is_single and operands.x.shape[-1] > max(_LONGEST_CHAIN, chunk)


def is_too_large_to_widen(operands: Operands, options: Options) -> bool:
    return not is_at_most(operands.a.size * options.per_word, STEP_ELEMENTS)


def terms_to_widen(operands: Operands, options: Options) -> int:
    """The terms of one step, where a matrix is too large to widen at once."""
    shape = options.matrix_shape(operands.a)
    per_term = prod(shape) // operands.x.shape[-1] if is_static(shape) else max(shape[-2:])
    return max(CHUNK_TERMS, floor_power_of_two(STEP_ELEMENTS // per_term))


def in_chunks(
    multiply: dots.Multiply, a: jax.Array, x: jax.Array, options: Options, dtype: DType, most: int
) -> jax.Array:
    """Makes the chunks a batch axis. Chunks that divide the terms spare a padded copy."""
    terms, terms_axis = x.shape[-1], dots.matrix_axes(options)[1]
    if terms <= most:
        return multiply(a, x, options, dtype)
    size = next((size for size in range(most, most // 8, -1) if terms % size == 0), most)
    a, x = _cut(a, terms_axis, size), _cut(x, -1, size)
    if multiply is dots.multiply_and_sum and not options.transpose:
        # The chunks stay in their rows, as a CPU would copy the matrix to move them.
        sums = multiply(a[..., None, :], x[..., None, :, :], options, dtype)
        return _in_a_tree(sums[..., 0], -1)
    # With the chunks outermost, each is a matrix product of the usual layout.
    sums = multiply(jnp.moveaxis(a, terms_axis - 1, 0), jnp.moveaxis(x, -2, 0), options, dtype)
    return _in_a_tree(sums, 0)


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
