"""Sorts gemv's batch axes into matrices and vectors, for the kernels."""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp

from jaxops._core.shapes import Shape, ceil_div, merge_axes
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

_MATRIX_OPERANDS = ("a", "scale")


def _batch_axes(operands: Operands) -> tuple[Shape, list[int], list[int]]:
    """The batch shape, the axes along which the matrix varies, and those that share it."""
    rank = operands.x.ndim - 1
    batch = jnp.broadcast_shapes(*(each.shape[:rank] for each in jax.tree.leaves(operands)))
    matrix = jax.tree.leaves((operands.a, operands.scale, operands.index))
    shared = [axis for axis in range(rank) if all(each.shape[axis] == 1 for each in matrix)]
    return batch, [axis for axis in range(rank) if axis not in shared], shared


def vector_count(operands: Operands) -> int:
    """How many vectors meet each matrix."""
    batch, _, shared = _batch_axes(operands)
    return prod(batch[axis] for axis in shared)


def refusal(operands: Operands, options: Options) -> str | None:
    vectors = vector_count(operands)
    # For fp8, passes of 16 vectors beat XLA's product of widened float32 tiles.
    if vectors > MOST_VECTORS and operands.a.dtype.itemsize > 1:
        return (
            f"{vectors} vectors share a matrix, and more than {MOST_VECTORS} make a matrix product"
        )
    return None


def run_flat(
    kernel: Callable[[Operands, Options], jax.Array], operands: Operands, options: Options
) -> list[jax.Array]:
    """Calls a kernel that gives `[*batch, vectors, outputs]`, for at most 16 vectors.

    It gets `a` and `scale` as `[*batch, stack, rows, columns]`, and the others as
    `[*batch, vectors, length]`. Any of their leading sizes may be 1, and broadcasts.
    """
    batch, varying, shared = _batch_axes(operands)
    order = [*varying, *shared, len(batch)]
    vectors = vector_count(operands)
    passes = ceil_div(vectors, MOST_VECTORS)
    per_pass = ceil_div(vectors, passes)

    def sort_axes(name: str, array: jax.Array) -> jax.Array:
        matrices = [array.shape[axis] for axis in varying]
        if name in _MATRIX_OPERANDS:
            return array.reshape(*matrices, 1, -1, *array.shape[-2:])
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
    result = kernel(Operands(**flat), options)
    result = result.reshape(-1, passes * per_pass, result.shape[-1])[:, :vectors]
    result = result.reshape(*(batch[axis] for axis in order[:-1]), -1)
    return [result.transpose([order.index(axis) for axis in range(len(order))])]


def flat_result_shape(flat: Operands, options: Options) -> Shape:
    rank = flat.a.ndim - 3
    batch = jnp.broadcast_shapes(*(each.shape[:rank] for each in jax.tree.leaves(flat)))
    vectors = 1 if flat.x is None else flat.x.shape[-2]
    return (*batch, vectors, flat.a.shape[-1 if options.transpose else -2])
