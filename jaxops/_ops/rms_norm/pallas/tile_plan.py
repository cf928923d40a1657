"""Chooses the tile. The number of rows before the normalised axes changes no order of a sum."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import LANES, LONGEST_SUMMED_RUN, THREADS, deal_row, widest_run
from jaxops._core.mosaic.team import LARGEST_TEAM
from jaxops._core.mosaic.tiling import INT32_LIMIT, Index, Tiles
from jaxops._core.shapes import Shape, ceil_div, ceil_power_of_two, floor_power_of_two, round_up
from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile

# More hides no more latency, and costs registers: 18 a thread beat 36 by 10% on rows of 576.
THREAD_ELEMENTS = 16
# Blocks that share a row take about this many elements each.
SHARE_ELEMENTS = 4096
WIDE_BYTES = 128
SECTOR_BYTES = 32


class Capacity(NamedTuple):
    """The elements that a kernel's registers hold."""

    alone: int
    in_team: int
    longest_run: int


class RowGrid(NamedTuple):
    """The axes that count rows, and the one of them along which a tile takes several."""

    extents: Shape
    axis: int
    length: int
    side_by_side: bool

    @classmethod
    def of(cls, extents: Shape, length: int, stride: int, tileable: Sequence[int]) -> "RowGrid":
        if stride > 1:
            return cls((*extents, stride), len(extents), length, True)
        return cls(extents, max(reversed(tileable), key=lambda at: extents[at]), length, False)

    def tiles(self, tile: RowTile) -> Tiles:
        return Tiles(self.extents[self.axis], tile.height)

    def counts(self, tile: RowTile) -> Shape:
        return (*self.extents[: self.axis], self.tiles(tile).count, *self.extents[self.axis + 1 :])

    def rows(self, tile: RowTile, at: Sequence[Index]) -> Rows:
        return [*at[: self.axis], self.tiles(tile)[at[self.axis]], *at[self.axis + 1 :]]

    def shaped[T](self, flat: T, tile: RowTile) -> T:
        """Gives the arrays of `rows.flatten` the tile's axes."""
        last = (self.length, -1) if self.side_by_side else tile.row_shape
        return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], *last), flat)


def refusal(operands: Any, options: Any) -> str | None:
    norm = getattr(options, "norm", options)
    spanned = min(rows.row_length(operands, norm), SHARE_ELEMENTS) * rows.row_stride(operands, norm)
    if spanned >= INT32_LIMIT:
        return "a tile would need 64-bit offsets"
    return rows.refusal(operands, options)


def plan(grid: RowGrid, dtype: DType, capacity: Capacity, group: int | None = None) -> RowTile:
    if grid.side_by_side:
        return _side_by_side(grid, dtype, capacity)
    length = grid.length
    run = min(widest_run(length, dtype), capacity.longest_run)
    if length > capacity.alone:
        return _shared(RowTile(length, run, THREADS, 1, group=group), capacity)
    wanted = max(LANES, floor_power_of_two(length // THREAD_ELEMENTS))
    row_threads, shorter_run = deal_row(length, dtype, wanted, capacity.longest_run)
    if group is None or group // shorter_run <= min(LANES, row_threads):
        run = shorter_run
    rows_per_thread = ceil_power_of_two(ceil_div(THREAD_ELEMENTS, ceil_div(length, row_threads)))
    # Offsets within a tile are 32-bit.
    reach = (INT32_LIMIT - 1) // (math.prod(grid.extents[grid.axis + 1 :]) * length)
    available = floor_power_of_two(min(grid.extents[grid.axis], reach))
    height = min(THREADS // row_threads * rows_per_thread, available)
    return RowTile(length, run, row_threads, height, group=group)


def in_parts(tile: RowTile, elements: int) -> RowTile:
    """Cuts the rows so that a block takes about this many elements."""
    whole = dataclasses.replace(tile, team_size=1, parts=1)
    cut = dataclasses.replace(whole, parts=ceil_div(math.prod(whole.shape), elements))
    return dataclasses.replace(whole, parts=cut.shares.count)


def _shared(whole: RowTile, capacity: Capacity) -> RowTile:
    elements = math.prod(whole.shape)
    if elements > LARGEST_TEAM * capacity.in_team:
        return in_parts(whole, SHARE_ELEMENTS)
    wanted = dataclasses.replace(
        whole, team_size=min(LARGEST_TEAM, ceil_div(elements, SHARE_ELEMENTS))
    )
    # Shares are whole granules, so fewer of them may cover the row.
    return dataclasses.replace(whole, team_size=wanted.shares.count)


def _side_by_side(grid: RowGrid, dtype: DType, capacity: Capacity) -> RowTile:
    """A tile is as wide as a cache line, or narrower if a team can then hold whole rows."""
    length, stride = grid.length, grid.extents[-1]
    wide, narrow = WIDE_BYTES // dtype.itemsize, SECTOR_BYTES // dtype.itemsize
    fitting = floor_power_of_two(LARGEST_TEAM * capacity.alone // length)
    width = min(fitting, wide) if fitting >= min(narrow, stride) else wide
    width = max(width, floor_power_of_two(THREAD_ELEMENTS * THREADS // length))
    whole = across_rows(length, stride, dtype, width)
    return whole if math.prod(whole.shape) <= capacity.alone else _shared(whole, capacity)


def across_rows(length: int, stride: int, dtype: DType, width: int) -> RowTile:
    """About `width` of `stride` rows that lie side by side, in tiles that overlap little."""
    run = min(widest_run(stride, dtype), LONGEST_SUMMED_RUN, width)
    even = ceil_div(stride, max(1, round(stride / width)))
    across = min(floor_power_of_two(even // run), max(LANES, THREADS // floor_power_of_two(length)))
    while round_up(even, across * run) > even * 1.2 and across > 1:
        across //= 2
    height = min(stride, round_up(even, across * run))
    return RowTile(length, run, min(THREADS // across, floor_power_of_two(length)), height, across)
