"""Sorts vectors by the matrix that they picked, so that no matrix is copied once for each."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core.shapes import Shape, ceil_div, is_static, round_up, with_rank
from jaxops._ops.gemv.prefill import PREFILL_VECTORS

# The elements of matrices that one step of a loop works on.
STEP_ELEMENTS = 2**22


class Tiles(NamedTuple):
    """Tiles of vectors that share a matrix."""

    matrix: jax.Array
    """Each tile's flat position among the matrices."""
    members: jax.Array
    """`[..., tile, place]`: flat positions in the batch. An empty place is out of bounds."""


class Groups(NamedTuple):
    first: jax.Array
    """The members of each matrix's first tile. Together they make one batched product."""
    rest: Tiles
    """For the matrices that had more vectors, laid out as `[step, tile]` for a loop."""
    steps: jax.Array
    """How many steps of `rest` have members."""


def flat_positions(own: Shape, batch: Shape) -> jax.Array:
    """For each entry of the batch, which entry of an operand broadcasts to it."""
    return jnp.broadcast_to(jnp.arange(math.prod(own), dtype=jnp.int32).reshape(own), batch).ravel()


def picked_matrices(position: jax.Array, stack: Shape, stack_axis: int) -> jax.Array:
    """Flat positions among matrices with the leading sizes `stack`, or else past them all."""
    count = math.prod(stack)
    numbers = jnp.arange(count, dtype=jnp.int32).reshape(stack)
    return jnp.take_along_axis(
        numbers, position, stack_axis, mode="fill", fill_value=count, wrap_negative_indices=False
    )


def sort_into_groups(
    position: jax.Array, stack: Shape, stack_axis: int, batch: Shape, matrix_size: int
) -> Groups:
    """An entry whose position lies outside the stack is left out."""
    count, entries = math.prod(stack), math.prod(batch)
    picked = jnp.broadcast_to(picked_matrices(position, stack, stack_axis), batch).ravel()
    order = jnp.argsort(picked).astype(jnp.int32)
    counts = jnp.zeros(count, jnp.int32).at[picked].add(1, mode="drop")
    bounds = jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)

    size = tile_size(entries, count)

    def members(matrix: jax.Array, tile_in_matrix: jax.Array | int) -> jax.Array:
        start, end = bounds[matrix] + tile_in_matrix * size, bounds[matrix + 1]
        places = start[..., None] + with_rank(jnp.arange(size, dtype=jnp.int32), start.ndim + 1)
        return jnp.where(places < end[..., None], jnp.take(order, places, mode="clip"), entries)

    most = max(1, (entries - 1) // size) if is_static((entries,)) else count
    per_step = min(most, ceil_div(STEP_ELEMENTS, max(1, matrix_size)))
    tiles = jnp.arange(round_up(most, per_step), dtype=jnp.int32).reshape(-1, per_step)
    own_tiles = jnp.maximum(counts - 1, 0) // size
    ends = jnp.cumsum(own_tiles, dtype=jnp.int32)
    matrix = jnp.searchsorted(ends, tiles, side="right", method="scan_unrolled").clip(max=count - 1)
    rest = Tiles(matrix, members(matrix, 1 + tiles - (ends - own_tiles)[matrix]))
    first = members(jnp.arange(count, dtype=jnp.int32), 0)
    return Groups(first, rest, (ends[-1] + (per_step - 1)) // per_step)


def tile_size(entries: int, count: int) -> int:
    """Room for the average group and three standard deviations of an even, random choice."""
    average = ceil_div(entries, count)
    if not is_static((entries,)):
        return average
    size = min(entries, average + 3 * math.isqrt(average) + 2)
    # Empty places must not turn a call into a prefill, whose weights are rounded.
    return size if entries >= PREFILL_VECTORS * count else min(size, PREFILL_VECTORS - 1)


def gather_vectors(vectors: jax.Array, batch: Shape, members: jax.Array) -> jax.Array:
    """The members' vectors, and zeros in the empty places."""
    own = vectors.shape[:-1]
    rows = jnp.take(flat_positions(own, batch), members, mode="fill", fill_value=2**31 - 1)
    flat = vectors.reshape(math.prod(own), vectors.shape[-1])
    return jnp.take(flat, rows, 0, mode="fill", fill_value=0)
