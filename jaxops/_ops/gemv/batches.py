"""Sorts gemv's batch axes into matrices and vectors, for the kernels."""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp

from jaxops._core.shapes import Shape, ceil_div, is_at_most, is_static, merge_axes, with_rank
from jaxops._ops.gemv import math
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options


def batch_shape(operands: Operands, options: Options) -> Shape:
    """The leading sizes of the result."""
    rank = operands.x.ndim - 1
    batch = list(jnp.broadcast_shapes(*(each.shape[:rank] for each in jax.tree.leaves(operands))))
    if options.stack_axis:
        batch[options.stack_axis + 2] = 1
    return tuple(batch)


def _batch_axes(operands: Operands) -> tuple[Shape, list[int], list[int]]:
    """The batch shape, the axes along which the matrix varies, and those that share it."""
    rank = operands.x.ndim - 1
    batch = jnp.broadcast_shapes(*(each.shape[:rank] for each in jax.tree.leaves(operands)))
    matrix = jax.tree.leaves((operands.matrices, operands.index))
    shared = [axis for axis in range(rank) if all(each.shape[axis] == 1 for each in matrix)]
    return batch, [axis for axis in range(rank) if axis not in shared], shared


def vector_count(operands: Operands) -> int:
    """How many vectors meet each matrix."""
    batch, _, shared = _batch_axes(operands)
    return prod(batch[axis] for axis in shared)


def refusal(operands: Operands, options: Options, most_vectors: int = MOST_VECTORS) -> str | None:
    """`most_vectors` are those that the kernel takes in one pass over the matrix."""
    if not is_static(operands.a.shape[options.stack_axis or -2 :]):
        return "a size of the matrix is symbolic"
    vectors = vector_count(operands)
    # For narrow weights, several passes beat XLA's product of widened float32 tiles.
    if not is_at_most(vectors, most_vectors) and not options.is_narrow(operands.a):
        return (
            f"{vectors} vectors share a matrix, and more than {most_vectors} make a matrix product"
        )
    return None


def _as_one_stack(operands: Operands, options: Options) -> Operands:
    """Joins the stack axis and the batch axes after it into one, just before the matrix's two."""
    if not (stack_axis := options.stack_axis):
        return operands
    # Otherwise XLA fuses an update of the stack into our reshapes, and copies the stack for it.
    operands = operands._replace(a=jax.lax.optimization_barrier(operands.a))
    size, *inner = operands.a.shape[stack_axis:-2]
    index = operands.index
    if prod(inner) != 1:
        within = jnp.arange(prod(inner), dtype=jnp.int32).reshape(*inner, 1)
        index = math.position_in_stack(index, size) * prod(inner) + with_rank(within, index.ndim)

    def join(stack: jax.Array) -> jax.Array:
        outer, ones, last = stack.shape[:stack_axis], (1,) * (1 + len(inner)), stack.shape[-2:]
        stack = jnp.broadcast_to(stack, (*outer, size, *inner, *last))
        return stack.reshape(*outer, *ones, size * prod(inner), *last)

    return operands.map_matrices(join)._replace(index=index)


def run_flat(
    kernel: Callable[[Operands, Options], jax.Array],
    operands: Operands,
    options: Options,
    most_vectors: int = MOST_VECTORS,
) -> list[jax.Array]:
    """Calls a kernel that takes operands from `flatten`, and gives `[*batch, vectors, outputs]`."""
    operands = _as_one_stack(operands, options)
    batch, varying, shared = _batch_axes(operands)
    order, vectors = [*varying, *shared, len(batch)], vector_count(operands)
    result = kernel(_in_passes(operands, most_vectors), options)
    outputs, padded = result.shape[-1], prod(_passes(vectors, most_vectors))
    result = result.reshape(prod(batch[axis] for axis in varying), padded, outputs)
    result = result[:, :vectors].reshape(*(batch[axis] for axis in order[:-1]), outputs)
    return [result.transpose([order.index(axis) for axis in range(len(order))])]


def flatten(operands: Operands, options: Options, most_vectors: int) -> Operands:
    """The matrix operands as `[*batch, stack, rows, columns]`, for `most_vectors` a pass.

    The others become `[*batch, vectors, length]`. Any leading size may be 1, and broadcasts.
    """
    return _in_passes(_as_one_stack(operands, options), most_vectors)


def _passes(vectors: int, most_vectors: int) -> tuple[int, int]:
    """Their number, and the vectors of each."""
    passes = ceil_div(vectors, most_vectors)
    return passes, ceil_div(vectors, passes) if is_static((vectors,)) else most_vectors


def _in_passes(operands: Operands, most_vectors: int) -> Operands:
    batch, varying, shared = _batch_axes(operands)
    order, vectors = [*varying, *shared, len(batch)], vector_count(operands)
    passes, per_pass = _passes(vectors, most_vectors)

    def sort_axes(name: str, array: jax.Array) -> jax.Array:
        matrices = [array.shape[axis] for axis in varying]
        if name in operands.matrices:
            return array.reshape(
                *matrices, 1, prod(array.shape[len(batch) : -2]), *array.shape[-2:]
            )
        array, length = array.transpose(order), array.shape[-1]
        if array.size == prod(matrices) * length and name != "x":
            return array.reshape(*matrices, 1, 1, length)
        array = jnp.broadcast_to(array, (*matrices, *(batch[axis] for axis in shared), length))
        padding = [*[(0, 0)] * len(matrices), (0, passes * per_pass - vectors), (0, 0)]
        array = jnp.pad(array.reshape(*matrices, vectors, length), padding)
        return array.reshape(*matrices, passes, per_pass, length)

    named = {name: sort_axes(name, a) for name, a in operands._asdict().items() if a is not None}
    rank = len(varying) + 1
    merged = merge_axes([array.shape[:rank] for array in named.values()])
    flat = {
        name: array.reshape(*shape, *array.shape[rank:])
        for (name, array), shape in zip(named.items(), merged, strict=True)
    }
    return Operands(**flat)


def flat_result_shape(flat: Operands, options: Options) -> Shape:
    rank = flat.a.ndim - 3
    batch = jnp.broadcast_shapes(*(each.shape[:rank] for each in jax.tree.leaves(flat)))
    vectors = 1 if flat.x is None else flat.x.shape[-2]
    return (*batch, vectors, options.matrix_shape(flat.a)[-1 if options.transpose else -2])
