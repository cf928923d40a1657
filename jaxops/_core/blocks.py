"""Which elements share a scale, and the grid of scales that an array or a part of it has."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.shapes import Shape, ceil_div, is_static
from jaxops._core.sharding.axes import Axis, Shard

type Block = Literal["tensor", "row", "column"] | tuple[int, int]

# The rows and columns that share a scale. None is the whole axis.
_NAMED_BLOCKS: dict[Block, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "column": (None, 1),
}


def check_block(block: Any) -> Block:
    if isinstance(block, str) and block in _NAMED_BLOCKS:
        return block
    try:
        rows, columns = map(operator.index, block)
    except (TypeError, ValueError):
        rows = columns = 0
    if min(rows, columns) < 1:
        raise ValueError(
            f"block={block!r} is unknown; use 'tensor', 'row', 'column' or two positive sizes."
        )
    return rows, columns


def as_matrix_shape(shape: Shape) -> Shape:
    """A vector counts as one row."""
    return (1,) * (2 - len(shape)) + shape


def block_sizes(block: Block, shape: Shape) -> tuple[int, int]:
    """The rows and columns of a whole block of an array of this shape."""
    rows, columns = (
        max(1, min(size or extent, extent)) if is_static((extent,)) else size or extent
        for size, extent in zip(_sizes(block), as_matrix_shape(shape)[-2:], strict=True)
    )
    return rows, columns


def scale_shape(block: Block, shape: Shape) -> Shape:
    """One entry for each block of each matrix."""
    matrix = as_matrix_shape(shape)
    pairs = zip(matrix[-2:], _sizes(block), strict=True)
    grid = (ceil_div(extent, size) if size else 1 for extent, size in pairs)
    return (*matrix[:-2], *grid)[len(matrix) - len(shape) :]


def within_a_row(block: Block) -> Block:
    """The block that gives each row of a matrix the scales that `block` gives a vector."""
    columns = _sizes(block)[1]
    return "row" if columns is None else (1, columns)


def transposed(block: Block) -> Block:
    if isinstance(block, str):
        return next(name for name, sizes in _NAMED_BLOCKS.items() if sizes[::-1] == _sizes(block))
    return block[1], block[0]


def spread_scale(scale: jax.Array, block: Block, shape: Shape) -> jax.Array:
    """Repeats each block's scale until the scales broadcast against an array of `shape`."""
    for axis, size in zip((-1, -2)[: len(shape)], block_sizes(block, shape)[::-1], strict=False):
        if scale.shape[axis] not in (1, shape[axis]):
            scale = lax.slice_in_dim(jnp.repeat(scale, size, axis), 0, shape[axis], axis=axis)
    return scale


def grid_labels(labels: Sequence[Hashable], block: Block, shape: Shape) -> list[Hashable]:
    """The labels of the scales of an array that has `labels`, and two axes or more."""
    return [*labels[:-2], *map(Axis, labels[-2:], block_sizes(block, shape))]


def cut_blocks(size: int, start: Any, length: int, alignment: int) -> tuple[int, jax.Array]:
    """Cuts blocks of `size` so that `length` elements from `start` on are whole smaller blocks.

    `start` is a multiple of `alignment`. Gives the smaller size, and where each small block lies.
    """
    smaller = math.gcd(size, length, alignment)
    return smaller, (start + jnp.arange(0, length, smaller, dtype=jnp.int32)) // size


def cut_by_shard(
    block: Block, shape: Shape, labels: Sequence[Hashable], shard: Shard
) -> tuple[Block, dict[int, jax.Array]]:
    """The blocks of a shard of this shape, whose last two axes have the last two `labels`.

    Along each axis where the shard cuts blocks, it also gives their places in the whole grid.
    """
    if isinstance(block, str):
        return block, {}
    sizes, places = list(block), {}
    for axis in (-2, -1):
        label, length = labels[axis], shape[axis]
        if label in shard.split and length % sizes[axis] and sizes[axis] < shard.extents[label]:
            sizes[axis], places[axis] = cut_blocks(sizes[axis], shard.starts[label], length, length)
    return (sizes[0], sizes[1]), places


def take_scales[Grids](grids: Grids, places: dict[int, jax.Array]) -> Grids:
    """Takes the same places from each grid of a pytree."""
    for axis, own in places.items():
        grids = jax.tree.map(
            functools.partial(jnp.take, indices=own, axis=axis, mode="clip"), grids
        )
    return grids


def _sizes(block: Block) -> tuple[int | None, int | None]:
    return _NAMED_BLOCKS[block] if isinstance(block, str) else block
