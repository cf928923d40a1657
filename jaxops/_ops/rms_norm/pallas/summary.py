"""Rows too long for a team. Blocks note a few numbers on their parts, which stand for the row.

The notes are scaled by a power of two near the part's largest size, so no row leaves float32's
range. Notes on notes have the same form, so further launches bring them down to one a row.
"""

import dataclasses
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import floor_power_of_two
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.pallas.row_grid import RowGrid
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile
from jaxops._ops.rms_norm.pallas.tile_plan import in_parts

PART_ELEMENTS = 8192

_EXPONENT = 1 << 23


class Notes(NamedTuple):
    """For each part, `size` and the sums of `(x / size)**2` and of `direction * x / size`.

    An element is a part too: its size is `x`, its squares are None and its products `direction`.
    """

    size: Any
    squares: Any
    products: Any


def summarise(
    grid: RowGrid,
    tile: RowTile,
    inputs: Any,
    read: Callable[[RowTile, Rows, Any], Notes],
    *,
    with_products: bool,
) -> Notes:
    """One note a row. `read(tile, rows, input refs)` gives the notes on a tile's elements."""
    elements = PART_ELEMENTS // (2 if with_products and not tile.width else 1)
    notes = _take_notes(grid, in_parts(tile, elements), inputs, read, with_products)
    while (count := notes.size.shape[-2 if tile.width else -1]) > 1:
        shorter = in_parts(tile_of_notes(count, tile, tile.row_threads), PART_ELEMENTS // 2)
        notes = _take_notes(grid, shorter, notes, read_notes, with_products)
    return notes


@dataclasses.dataclass(frozen=True)
class Summary:
    """Stands for whole rows in the norm's formulas, and spreads over a block's part of them."""

    part: RowTile
    notes: Notes
    tile: RowTile | None = None
    """Holds the notes, if a row has several."""

    @classmethod
    def load(cls, part: RowTile, rows: Rows, refs: Notes) -> "Summary":
        place = part.in_memory_order(rows, [0])
        return cls(part, jax.tree.map(lambda ref: part.per_row_layout.load(ref, place), refs))

    @property
    def length(self) -> int:
        return self.part.length

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        weighted = [term * self.notes.squares for term in terms]
        if self.tile is None:
            return weighted
        own, twin = self.part.per_row_layout, self.tile.per_row_layout
        return [own.adopt(total, twin) for total in self.tile.sums(*weighted)]

    def spread(self, per_row: jax.Array) -> jax.Array:
        return self.part.spread(per_row)

    def constant(self, value: float, dtype: DType) -> float:
        return value

    def inverse_rms(self, stored: DType, eps: float) -> math.InverseRms:
        return math.inverse_rms(self, self.notes.size, stored, eps)

    def component_along(self, inverse: math.InverseRms) -> jax.Array:
        """For one note a row."""
        return self.spread(self.notes.products * inverse.times(self.notes.size) * (1 / self.length))


def tile_of_notes(count: int, tile: RowTile, threads: int) -> RowTile:
    """For `count` notes on each of the rows of `tile`."""
    run, threads = tile.run if tile.width else 1, min(threads, floor_power_of_two(count))
    return RowTile(count, run, threads, tile.height, tile.width, tile.across)


def read_notes(tile: RowTile, rows: Rows, refs: Notes) -> Notes:
    return Notes._make(tile.load(ref, rows) for ref in refs)


def _take_notes(
    grid: RowGrid,
    planned: RowTile,
    inputs: Any,
    read: Callable[[RowTile, Rows, Any], Notes],
    with_products: bool,
) -> Notes:
    counts = grid.counts(planned)
    position = len(counts) - bool(planned.width)
    if with_products and not planned.width and prod(counts) <= 32:
        # Each part of the weight is then read once for all rows.
        position = 0
    blocks = (*counts[:position], planned.parts, *counts[position:])

    def body(at: list[Index], team: Team, refs: Any, note_refs: Notes) -> None:
        # Going backwards leaves in the L2 cache what the last launch reads first.
        at = [count - 1 - each for count, each in zip(blocks, at, strict=True)]
        part = at.pop(position)
        tile, rows = planned.placed(team, part), grid.rows(planned, at)
        merged = merge(tile, read(tile, rows, refs))
        place = tile.in_memory_order(rows, [part])
        jax.tree.map(lambda ref, new: tile.per_row_layout.store(ref, place, new), note_refs, merged)

    each = jax.ShapeDtypeStruct(planned.in_memory_order(grid.extents, [planned.parts]), jnp.float32)
    types = Notes(each, each, each if with_products else None)
    notes: Notes = launch("rms_norm_summary", body, inputs, types, grid=blocks)
    return notes


def merge(tile: RowTile, notes: Notes) -> Notes:
    sizes = tile.zero_repeats(notes.size)
    bits = lax.bitcast_convert_type(tile.largest(jnp.abs(sizes)), jnp.int32) & (255 * _EXPONENT)
    # Within these limits, the power and its inverse are both normal numbers.
    bits = jnp.minimum(jnp.maximum(bits, _EXPONENT), 253 * _EXPONENT)
    scaled = sizes * tile.spread(lax.bitcast_convert_type(254 * _EXPONENT - bits, jnp.float32))
    terms = [scaled * (scaled if notes.squares is None else scaled * notes.squares)]
    if notes.products is not None:
        terms.append(scaled * notes.products)
    squares, products, *_ = *tile.sums(*terms), None
    return Notes(lax.bitcast_convert_type(bits, jnp.float32), squares, products)
