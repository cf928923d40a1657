"""Sorts gemv's batch axes into matrices and vectors, for the contraction kernel."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.layout import THREADS
from jaxops._core.mosaic.tiling import INT32_LIMIT
from jaxops._core.shapes import Shape, merge_axes
from jaxops._ops.gemv.pallas.contraction import contract
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options


def _batch_axes(operands: Operands) -> tuple[Shape, list[int], list[int]]:
    """The batch shape, the axes along which `a` varies, and the axes along which it is shared."""
    a_batch = operands.a.shape[:-2]
    batch = jnp.broadcast_shapes(a_batch, *(v.shape[:-1] for v in jax.tree.leaves(operands[1:])))
    shared = [axis for axis, size in enumerate(a_batch) if size == 1]
    return batch, [axis for axis in range(len(batch)) if axis not in shared], shared


def refusal(operands: Operands, options: Options) -> str | None:
    batch, _, shared = _batch_axes(operands)
    if (vectors := prod(batch[axis] for axis in shared)) > MOST_VECTORS:
        return (
            f"{vectors} vectors share a matrix, and more than {MOST_VECTORS} make a matrix product"
        )
    rows, columns = operands.a.shape[-2:]
    if max(min(rows, THREADS), vectors) * columns >= INT32_LIMIT or vectors * rows >= INT32_LIMIT:
        return f"a tile of a {rows} by {columns} matrix would need 64-bit offsets"
    return None


def drawback(operands: Operands, options: Options) -> str | None:
    batch, _, shared = _batch_axes(operands)
    # With 16 vectors, cuBLAS took 76 us to our 92, and 59 us to our 170 when transposed.
    most = 4 if options.transpose else 8
    if operands.a.dtype == jnp.float32 and prod(batch[axis] for axis in shared) > most:
        return f"XLA is faster for more than {most} float32 vectors"
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    batch, varying, shared = _batch_axes(operands)
    order = [*varying, *shared, len(batch)]
    vector_shape = tuple(batch[axis] for axis in shared)

    def vectors_last(array: jax.Array) -> jax.Array:
        array = array.transpose(order)
        matrices, own_vectors = array.shape[: len(varying)], array.shape[len(varying) : -1]
        if prod(own_vectors) > 1:
            array = jnp.broadcast_to(array, (*matrices, *vector_shape, array.shape[-1]))
        return array.reshape(*matrices, -1, array.shape[-1])

    a = operands.a.reshape(*(batch[axis] for axis in varying), *operands.a.shape[-2:])
    arrays, tree = jax.tree.flatten(Operands(a, *jax.tree.map(vectors_last, operands[1:])))
    merged = merge_axes([array.shape[:-2] for array in arrays])
    flat: Any = tree.unflatten(
        array.reshape(*shape, *array.shape[-2:])
        for array, shape in zip(arrays, merged, strict=True)
    )
    result = contract(flat, options.transpose, options.out_dtype)
    result = result.reshape(*(batch[axis] for axis in order[:-1]), result.shape[-1])
    return [result.transpose([order.index(axis) for axis in range(len(order))])]
