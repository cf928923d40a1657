"""Gathers the vectors that picked one matrix into a tile, so that the kernel reads it once."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.shapes import ceil_power_of_two, round_up
from jaxops._ops.gemv import groups
from jaxops._ops.gemv.batches import flat_result_shape
from jaxops._ops.gemv.math import combine, position_in_stack
from jaxops._ops.gemv.pallas import kernel
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

# Sorting and gathering take about as long as reading this much.
_LEAST_SAVED_BYTES = 10**8


def saves_time(flat: Operands, options: Options) -> bool:
    """By the reads that it spares if the picks are random. Skewed ones spare more."""
    *batch, vectors, _ = flat_result_shape(flat, options)
    if not options.indexed or vectors > 1:
        return False
    if any(math.prod(each.shape[:-3]) > 1 for each in flat.matrices.values()):
        return False
    picks, count = math.prod(batch), flat.a.shape[-3]
    distinct = count * (1 - (1 - 1 / count) ** picks)
    matrix_bytes = flat.a.size * flat.a.dtype.itemsize // count
    return (picks - distinct) * matrix_bytes >= _LEAST_SAVED_BYTES


def run_grouped(flat: Operands, options: Options, most_vectors: int) -> jax.Array:
    """What `kernel.run` would give."""
    *batch, _, outputs = shape = flat_result_shape(flat, options)
    picks, count = math.prod(batch), flat.a.shape[-3]
    wanted = groups.tile_size(picks, count)
    size = min(
        most_vectors, ceil_power_of_two(wanted) if wanted < MOST_VECTORS else round_up(wanted, 8)
    )
    picked = jnp.broadcast_to(position_in_stack(flat.index[..., 0, 0], count), batch).ravel()
    matrices, members, places = _sort_into_tiles(picked, count, size)

    tiles = flat.map_matrices(lambda each: each.reshape(1, *each.shape[-3:]))._replace(
        x=groups.gather_vectors(flat.x[..., 0, :], tuple(batch), members),
        index=matrices.reshape(-1, 1, 1),
        y=None,
        alpha=None,
        beta=None,
    )
    extras = jax.tree.map(lambda each: each.astype(jnp.float32), (flat.y, flat.alpha, flat.beta))
    own = options.unrounded(jnp.dtype(jnp.float32)) if jax.tree.leaves(extras) else options
    products = kernel.run(tiles, own, skips_missing=True).reshape(-1, outputs)
    in_order = jnp.take(products, places, 0, mode="clip").reshape(shape)
    return combine(in_order, *extras).astype(options.out_dtype)


def _sort_into_tiles(
    picked: jax.Array, count: int, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each tile's matrix, each tile's picks, and each pick's place among those of all tiles.

    What is not used is out of bounds.
    """
    numbers, tiles = lax.iota(jnp.int32, len(picked)), count + len(picked) // size
    matrix, order = lax.sort_key_val(picked, numbers)
    first = lax.cummax(jnp.where(matrix != jnp.roll(matrix, 1), numbers, 0))
    # This leaves each matrix room for one partly filled tile, and needs no running sum.
    place = (matrix + first // size) * size + (numbers - first)
    return (
        jnp.full(tiles, count, jnp.int32).at[place // size].set(matrix),
        jnp.full(tiles * size, len(picked), jnp.int32).at[place].set(order).reshape(tiles, size),
        jnp.zeros_like(place).at[order].set(place),
    )
