"""Rows too long for a team. A first launch reads them in parts, and notes a few numbers on each.

The notes are scaled by a power of two near the part's largest size, so no row leaves float32's
range. Notes on notes have the same form, so further launches can shorten them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import LANES
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import floor_power_of_two
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile
from jaxops._ops.rms_norm.pallas.tile_plan import RowGrid, in_parts

PART_ELEMENTS = 8192
# Every block of the last launch reads the notes on its rows, so they must be few.
MOST_NOTES = 256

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
    """`read(tile, rows, input refs)` gives the notes on a tile's elements."""
    notes = _take_notes(grid, in_parts(tile, PART_ELEMENTS), inputs, read, with_products)
    while (on_notes := _tile_on(notes, tile)).length > max(4, MOST_NOTES // tile.height):
        shorter = in_parts(on_notes, max(PART_ELEMENTS // 4, 4 * tile.height))
        notes = _take_notes(grid, shorter, notes, _read_notes, with_products)
    return notes


@dataclasses.dataclass(frozen=True)
class Summary:
    """Stands for whole rows in the norm's formulas, and spreads over a block's part of them."""

    part: RowTile
    tile: RowTile
    notes: Notes

    @classmethod
    def load(cls, part: RowTile, rows: Rows, refs: Notes) -> "Summary":
        tile = _tile_on(refs, part)
        if not tile.across:
            # Each warp adds up the notes for itself, and waits for no other.
            tile = dataclasses.replace(tile, row_threads=min(LANES, tile.row_threads))
        return cls(part, tile, _read_notes(tile, rows, refs))

    @property
    def length(self) -> int:
        return self.part.length

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        return self.tile.sums(*(term * self.notes.squares for term in terms))

    def spread(self, per_row: jax.Array) -> jax.Array:
        return self.part.spread(self.part.per_row_layout.adopt(per_row, self.tile.per_row_layout))

    def constant(self, value: float, dtype: DType) -> float:
        return value

    def inverse_rms(self, stored: DType, eps: float) -> math.InverseRms:
        return math.inverse_rms(self, self.notes.size, stored, eps)

    def component_along(self, inverse: math.InverseRms) -> jax.Array:
        sizes = math.apply_inverse(self.tile, self.notes.size, inverse).unit
        (total,) = self.tile.sums(self.notes.products * sizes)
        return self.spread(total * (1 / self.length))


def _tile_on(notes: Notes, tile: RowTile) -> RowTile:
    """The same rows as in `tile`, so that their sums end in the same threads."""
    count = notes.size.shape[tile.length_axis - 2]
    threads = min(tile.row_threads, floor_power_of_two(count))
    return RowTile(count, tile.run if tile.across else 1, threads, tile.height, tile.across)


def _read_notes(tile: RowTile, rows: Rows, refs: Notes) -> Notes:
    return Notes._make(tile.load(ref, rows) for ref in refs)


def _take_notes(
    grid: RowGrid,
    planned: RowTile,
    inputs: Any,
    read: Callable[[RowTile, Rows, Any], Notes],
    with_products: bool,
) -> Notes:
    blocks = planned.in_memory_order(grid.counts(planned), [planned.parts])

    def body(at: list[Index], team: Team, refs: Any, note_refs: Notes) -> None:
        # Going backwards leaves the first rows in the L2 cache for the next launch.
        at = [count - 1 - each for count, each in zip(blocks, at, strict=True)]
        part = at.pop(planned.length_axis - 2)
        tile, rows = planned.placed(team, part), grid.rows(planned, at)
        merged = _merge(tile, read(tile, rows, refs))
        place = tile.in_memory_order(rows, [part])
        jax.tree.map(lambda ref, new: tile.per_row_layout.store(ref, place, new), note_refs, merged)

    each = jax.ShapeDtypeStruct(planned.in_memory_order(grid.extents, [planned.parts]), jnp.float32)
    types = Notes(each, each, each if with_products else None)
    notes: Notes = launch("rms_norm_summary", body, inputs, types, grid=blocks)
    return notes


def _merge(tile: RowTile, notes: Notes) -> Notes:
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
