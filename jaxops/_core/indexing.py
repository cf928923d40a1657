"""Indexes the leaves of a `Quantized` along all axes but the last."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxops._core import blocks
from jaxops._core.blocks import Block
from jaxops._core.shapes import Shape
from jaxops._core.sharding import explicit
from jaxops._core.storage import Leaves


def index_leaves(
    leaves: Leaves, block: Block, entries: tuple[Any, ...], sharding: NamedSharding | jax.P | None
) -> tuple[Leaves, Block]:
    """Where the entries reach the rows, each row that they pick takes its blocks' scales along."""
    words, depth = leaves.words, len(entries)
    picked = words.at[entries].get(out_sharding=sharding or _sharding_of_rows(words, entries))
    picks_rows = depth == words.ndim - 1
    rows = blocks.block_sizes(block, words.shape)[0] if picks_rows else 1
    block = blocks.within_a_row(block) if picks_rows else block
    indexed_rank = picked.ndim - (words.ndim - depth)
    block_rank = 1 if block == blocks.within_a_row(block) else 2

    def pick(grid: jax.Array) -> jax.Array:
        has_every_row = grid.shape[depth - 1] == words.shape[depth - 1]
        places = _places(grid.shape[:depth], words.shape[:depth], 1 if has_every_row else rows)
        places = places.at[entries].get(out_sharding=explicit.leading(picked, indexed_rank))
        # The scales are sharded as the values are, except along the axes of a block.
        kept = picked.ndim - (2 if grid.shape[-2] == 1 and not picks_rows else block_rank)
        coordinates = jnp.unravel_index(places, grid.shape[:depth])
        return grid.at[coordinates].get(out_sharding=explicit.leading(picked, kept))

    return jax.tree.map(pick, leaves._replace(words=None))._replace(words=picked), block


def _sharding_of_rows(words: jax.Array, entries: tuple[Any, ...]) -> NamedSharding | None:
    """The rows that one array picks are sharded as it is, and their own axes as they were."""
    if len(entries) != 1 or not isinstance(entries[0], jax.Array | np.ndarray):
        return None
    index, table = jax.typeof(entries[0]), jax.typeof(words)
    mesh = explicit.mesh_of([index, table])
    if not mesh.explicit_axes or index.dtype == bool:
        return None
    leading = explicit.spec_of(index)
    taken = set(jax.tree.leaves(leading))
    trailing = [tuple(a for a in axes if a not in taken) for axes in explicit.spec_of(table)[1:]]
    return NamedSharding(mesh, jax.P(*leading, *trailing))


def _places(grid: Shape, shape: Shape, rows: int) -> jax.Array:
    """Where in `grid` each entry of `shape` has its scales. Along the last axis, `rows` share."""
    places = jnp.arange(math.prod(grid)).reshape(grid)
    return jnp.broadcast_to(jnp.take(places, jnp.arange(shape[-1]) // rows, -1, mode="clip"), shape)
