"""Spells `op(a) @ x` so that XLA keeps the error bound, and widens no whole matrix in memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, dequantize
from jaxops._core.dtypes import DType, widen
from jaxops._core.formats import FORMATS
from jaxops._core.shapes import ceil_div, floor_power_of_two, is_at_most, is_static, round_up
from jaxops._ops.gemv.batches import vector_count
from jaxops._ops.gemv.groups import STEP_ELEMENTS
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

# XLA adds up a product's terms in long chains. On rows of one value, a float32 chain of 256 uses
# up the error bound, so longer sums are cut into chunks of half as many.
_LONGEST_CHAIN = 256
_CHUNK_TERMS = 128
# The tensor cores take 16 terms in each link of a chain, but truncate where others round.
_TENSOR_CORE_CHUNK_TERMS = 512
# The sums of the chunks are added up in a tree with this many branches.
_BRANCHES = 16

type _Multiply = Callable[[jax.Array, jax.Array, Options, DType], jax.Array]


def product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    """Of the matrix operands and `x`, with sums in `dtype`."""
    on_cpu, elsewhere = (
        functools.partial(_product, options=options, dtype=dtype, on_cpu=each)
        for each in (True, False)
    )
    # Batch axes of size 1 can keep XLA's CPU backend from its fast routines.
    arrays = jax.tree.leaves(operands)
    ones = [at for at in range(operands.x.ndim - 1) if all(each.shape[at] == 1 for each in arrays)]
    squeezed = jax.tree.map(lambda each: each.squeeze(ones), operands)
    return jnp.expand_dims(lax.platform_dependent(squeezed, cpu=on_cpu, default=elsewhere), ones)


def _product(operands: Operands, options: Options, dtype: DType, on_cpu: bool) -> jax.Array:
    a, x = operands.a, operands.x
    vectors, terms = vector_count(operands), x.shape[-1]
    shape = options.matrix_shape(a)
    if not is_static(a.shape[-2:]) or a.size == 0:
        return _dot(_matrix(operands, options, dtype), x, options, dtype)
    # A 16-bit result hides the chains' error, and so does arithmetic in float64.
    is_single = (
        jnp.finfo(options.rounded_to or options.out_dtype).bits == jnp.finfo(dtype).bits == 32
    )
    # XLA has no dot of other dtypes, and would first widen the matrix in memory.
    has_dot = a.dtype == dtype or (a.dtype == x.dtype and not (on_cpu and a.dtype == jnp.float16))
    chunk = (
        _TENSOR_CORE_CHUNK_TERMS if has_dot and a.dtype != dtype and not on_cpu else _CHUNK_TERMS
    )
    needs_chunks = is_single and terms > max(_LONGEST_CHAIN, chunk)
    is_few = is_at_most(vectors, MOST_VECTORS)

    dot = _cpu_dot if on_cpu else _dot
    if on_cpu and vectors == 1 and dtype == jnp.float32:
        dot = _two_row_dot
    multiply = dot
    if on_cpu:
        sums_faster = a.dtype == dtype == jnp.float32
    else:
        sums_faster = not has_dot or (vectors == 1 and a.dtype != dtype)
    if is_few and sums_faster:
        multiply = _multiply_and_sum
        # A GPU's threads share each such sum, which keeps its chains short.
        needs_chunks &= on_cpu

    # XLA stores what a dot reads, and also e2m1's codes, as their decoding reads each twice.
    is_stored = (not has_dot and multiply is dot) or options.code_type == jnp.float4_e2m1fn
    if is_stored and not is_at_most(a.size * options.per_word, STEP_ELEMENTS):
        outputs = shape[-1 if options.transpose else -2]
        size = max(_CHUNK_TERMS, floor_power_of_two(STEP_ELEMENTS // outputs))
        size = _CHUNK_TERMS if needs_chunks else size
        return _in_steps(multiply, operands, options, dtype, size)
    if not needs_chunks:
        return multiply(_matrix(operands, options, dtype), x, options, dtype)
    # With more vectors than this, the chunks' sums would outgrow the matrix. On a CPU, XLA would
    # transpose the matrix for a dot that has the chunks as a batch.
    if not is_at_most(vectors, chunk) or (on_cpu and multiply is dot):
        return _in_steps(dot, operands, options, dtype, chunk)
    return _in_chunks(multiply, _matrix(operands, options, dtype), x, options, dtype, chunk)


def _matrix(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    if options.code_type is None:
        return operands.a.conj() if options.conjugate else operands.a
    weights = FORMATS[options.code_type]
    codes = weights.unpack(operands.a)
    if operands.scale is None:
        return weights.decode(codes)
    return dequantize.reference(
        dequantize.Operands(codes, operands.scale, operands.zero_point, operands.tensor_scale),
        dequantize.Options(
            options.block, options.code_type, options.scale_type, jnp.finfo(dtype).dtype
        ),
    )[0]


def _multiply_and_sum(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    terms = widen(a, dtype) * jnp.expand_dims(widen(x, dtype), -1 if options.transpose else -2)
    return jnp.sum(terms, axis=-2 if options.transpose else -1)


def _dot(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    if a.dtype != x.dtype:
        a, x = widen(a, dtype), widen(x, dtype)
    # With the matrix first, XLA would transpose it on a CPU, which takes 18 times as long.
    spelling = ("...k,...ko->...o", x, a) if options.transpose else ("...ok,...k->...o", a, x)
    return jnp.einsum(*spelling, precision=lax.Precision.HIGHEST, preferred_element_type=dtype)


def _cpu_dot(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    """JAX 0.11 has no transposed bfloat16 dot on a CPU unless the matrices' batch axes lead."""
    batch = list(range(x.ndim - 1))
    order = sorted(batch, key=lambda at: a.shape[at] == 1)
    if order == batch or not options.transpose:
        return _dot(a, x, options, dtype)
    a, x = (jnp.moveaxis(each, order, batch) for each in (a, x))
    return jnp.moveaxis(_dot(a, lax.optimization_barrier(x), options, dtype), batch, order)


def _two_row_dot(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    """On a CPU, only a product with several rows gets XLA's fast routines."""
    return _cpu_dot(a[None], jnp.stack([x, jnp.zeros_like(x)]), options, dtype)[0]


def _in_chunks(
    multiply: _Multiply, a: jax.Array, x: jax.Array, options: Options, dtype: DType, most: int
) -> jax.Array:
    """Makes the chunks a batch axis. Chunks that divide the terms spare a padded copy."""
    terms = x.shape[-1]
    sizes = range(most, most // 8, -1)
    size = next((size for size in sizes if terms % size == 0), most)
    a, x = _cut(a, -2 if options.transpose else -1, size), _cut(x, -1, size)
    axis = -2
    if options.transpose:
        sums = multiply(a, x, options, dtype)
    elif multiply is _dot:
        sums = multiply(a.swapaxes(-2, -3), x, options, dtype)
    else:
        sums, axis = jnp.sum(widen(a, dtype) * widen(x, dtype)[..., None, :, :], -1), -1
    while sums.shape[axis] > 1:
        # XLA would join sums that follow each other into one chain again.
        branches = min(sums.shape[axis], 2 * _BRANCHES)
        sums = _cut(lax.optimization_barrier(sums), axis, branches).sum(axis)
    return sums.squeeze(axis)


def _cut(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Splits an axis in two, the second of this size, and fills it up with zeros."""
    axis, length = axis % array.ndim, array.shape[axis]
    padding = [
        (0, round_up(length, size) - length if at == axis else 0) for at in range(array.ndim)
    ]
    shape = (*array.shape[:axis], ceil_div(length, size), size, *array.shape[axis + 1 :])
    return jnp.pad(array, padding).reshape(shape)


def _in_steps(
    multiply: _Multiply, operands: Operands, options: Options, dtype: DType, size: int
) -> jax.Array:
    """A loop that multiplies `size` terms at a time."""
    axis = -2 if options.transpose else -1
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
        return multiply(_matrix(part, own, dtype), x, own, dtype)

    sums = [_add_up(step, 0, steps)] if steps else []
    return functools.reduce(jnp.add, sums + ([step(steps, rest)] if rest else []))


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
