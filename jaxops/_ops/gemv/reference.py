"""gemv in `jax.numpy`."""

import dataclasses
import functools
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType, arithmetic_dtype, widen
from jaxops._core.shapes import Shape, is_at_most
from jaxops._ops.gemv import groups, math
from jaxops._ops.gemv.batches import batch_shape
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.xla.product import product


def gemv(operands: Operands, options: Options) -> list[jax.Array]:
    dtype = arithmetic_dtype(options.out_dtype, *(a.dtype for a in jax.tree.leaves(operands)))
    extras = jax.tree.map(
        lambda each: widen(each, dtype), (operands.y, operands.alpha, operands.beta)
    )
    factors = operands._replace(y=None, alpha=None, beta=None)
    multiply = _indexed_product if options.indexed else product
    if not jax.tree.leaves(extras):
        return [multiply(factors, options, dtype)]
    unrounded = multiply(factors, options.unrounded(dtype), dtype)
    return [math.combine(unrounded, *extras).astype(options.out_dtype)]


def copies_no_more_than_the_stack(position: jax.Array, stack: Shape, stack_axis: int) -> bool:
    """Whether the matrices that are picked may each be copied."""
    unpicked = list(stack)
    unpicked[stack_axis] = 1
    return is_at_most(prod(jnp.broadcast_shapes(position.shape, tuple(unpicked))), prod(stack))


def _indexed_product(operands: Operands, options: Options, dtype: DType) -> jax.Array:
    a, x, index = operands.a, operands.x, operands.index
    assert options.stack_axis is not None
    stack = jnp.broadcast_shapes(*(each.shape[:-2] for each in operands.matrices.values()))
    axis, plain = options.stack_axis + 2, dataclasses.replace(options, stack_axis=None)
    position = math.position_in_stack(index[..., 0], stack[axis])
    if a.size == 0 or copies_no_more_than_the_stack(position, stack, axis):
        pick = functools.partial(
            jnp.take_along_axis, indices=position[..., None, None], axis=axis - 2, mode="clip"
        )
        return product(operands.map_matrices(pick)._replace(index=None), plain, dtype)

    batch = batch_shape(operands, options)
    outputs = options.matrix_shape(a)[-1 if options.transpose else -2]
    first, rest, steps = groups.sort_into_groups(
        position, stack, axis, batch, prod(options.matrix_shape(a)[-2:])
    )

    def store(result: jax.Array, matrices: Operands, members: jax.Array) -> jax.Array:
        tiles = matrices.map_matrices(lambda each: each[..., None, :, :])._replace(
            x=groups.gather_vectors(x, batch, members), index=None
        )
        return result.at[members].set(product(tiles, plain, dtype), mode="drop")

    def step(number: jax.Array, result: jax.Array) -> jax.Array:
        def pick(matrices: jax.Array) -> jax.Array:
            at = groups.flat_positions(matrices.shape[:-2], stack)[rest.matrix[number]]
            return matrices.reshape(-1, *matrices.shape[-2:])[at]

        return store(result, operands.map_matrices(pick), rest.members[number])

    result = jnp.zeros((prod(batch), outputs), options.out_dtype)
    result = store(result, operands, first.reshape(*stack, -1))
    return lax.fori_loop(jnp.int32(0), steps, step, result).reshape(*batch, outputs)
