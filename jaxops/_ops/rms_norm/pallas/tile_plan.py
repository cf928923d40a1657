"""Chooses the tile. The number of rows before the normalised axes changes no order of a sum."""

import dataclasses
import math
from typing import Any, NamedTuple

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import LANES, LONGEST_SUMMED_RUN, THREADS, deal_row, widest_run
from jaxops._core.mosaic.team import LARGEST_TEAM
from jaxops._core.mosaic.tiling import INT32_LIMIT
from jaxops._core.shapes import ceil_div, ceil_power_of_two, floor_power_of_two, round_up
from jaxops._ops.rms_norm import rows
from jaxops._ops.rms_norm.pallas.row_grid import RowGrid
from jaxops._ops.rms_norm.pallas.tile import RowTile
from jaxops._ops.rms_norm.signature import Options

# More hides no more latency, and costs registers: 18 a thread beat 36 by 10% on rows of 576.
THREAD_ELEMENTS = 16
# Blocks that share a row take about this many elements each.
SHARE_ELEMENTS = 4096
LINE_BYTES = 128
MOST_SIDE_BY_SIDE = 8192


class Capacity(NamedTuple):
    """The elements that a block of a kernel holds, and the blocks that keep the chip busy."""

    alone: int
    in_team: int
    in_team_side_by_side: int
    longest_run: int
    wanted_blocks: int


def refusal(operands: Any, norm: Options) -> str | None:
    spanned = min(rows.row_length(operands, norm), SHARE_ELEMENTS) * rows.row_stride(operands, norm)
    return "a tile would need 64-bit offsets" if spanned >= INT32_LIMIT else None


def plan(grid: RowGrid, dtype: DType, capacity: Capacity, group: int | None = None) -> RowTile:
    if grid.side_by_side:
        return _side_by_side(grid, dtype, capacity)
    length = grid.length
    run = min(widest_run(length, dtype), capacity.longest_run)
    if length > capacity.alone:
        return _shared(RowTile(length, run, THREADS, 1, group=group), capacity)
    each = THREAD_ELEMENTS if run > 1 else THREAD_ELEMENTS * 3 // 4
    wanted = max(LANES, floor_power_of_two(length // each))
    row_threads, shorter_run = deal_row(length, dtype, wanted, capacity.longest_run)
    if group is None or group // shorter_run <= min(LANES, row_threads):
        run = shorter_run
    rows_per_thread = ceil_power_of_two(ceil_div(THREAD_ELEMENTS, ceil_div(length, row_threads)))
    # Short tiles for few rows spread them over the chip.
    filling = math.prod(grid.extents) * row_threads // (THREADS * capacity.wanted_blocks)
    rows_per_thread = min(rows_per_thread, floor_power_of_two(filling))
    height = min(THREADS // row_threads * rows_per_thread, grid.most_height)
    return RowTile(length, run, row_threads, height, group=group)


def in_parts(whole: RowTile, elements: int) -> RowTile:
    """Cuts the rows so that a block takes about this many elements."""
    whole = dataclasses.replace(whole, team_size=1, parts=1)
    return dataclasses.replace(whole, parts=_count(whole, math.prod(whole.shape) / elements))


def _count(whole: RowTile, wanted: float) -> int:
    """Shares are whole granules, so fewer blocks than wanted may cover the rows."""
    return dataclasses.replace(whole, parts=math.ceil(wanted)).shares.count


def _shared(whole: RowTile, capacity: Capacity) -> RowTile:
    elements = math.prod(whole.shape)
    # Rows side by side have more sums to swap, which pays only for large shares.
    wanted = capacity.in_team_side_by_side if whole.width else SHARE_ELEMENTS
    if elements > LARGEST_TEAM * (wanted if whole.width else capacity.in_team):
        return in_parts(whole, SHARE_ELEMENTS)
    size = elements / wanted
    # On rows of 24,576, the backward pass took 43 us in teams of six and 33 us in teams of eight.
    size = LARGEST_TEAM if size > 4 and not whole.width else min(size, LARGEST_TEAM)
    return dataclasses.replace(whole, team_size=_count(whole, size))


def _side_by_side(grid: RowGrid, dtype: DType, capacity: Capacity) -> RowTile:
    """A tile is a cache line wide, or half of one if a block or a team then holds whole rows."""
    line = LINE_BYTES // dtype.itemsize
    wide = _across_rows(grid, dtype, max(line, floor_power_of_two(SHARE_ELEMENTS // grid.length)))
    if math.prod(wide.shape[1:]) <= MOST_SIDE_BY_SIDE:
        return wide
    narrow = _across_rows(grid, dtype, line // 2)
    if math.prod(narrow.shape[1:]) <= MOST_SIDE_BY_SIDE:
        return narrow
    if math.prod(narrow.shape[1:]) <= 2 * MOST_SIDE_BY_SIDE:
        return dataclasses.replace(narrow, team_size=_count(narrow, 2))
    in_team = _shared(narrow, capacity)
    if in_team.parts == 1:
        return in_team
    return in_parts(_across_rows(grid, dtype, 2 * line), SHARE_ELEMENTS)


def _across_rows(grid: RowGrid, dtype: DType, most: int) -> RowTile:
    """Up to `most` of the rows that lie side by side, in tiles that overlap little."""
    length, stride = grid.length, grid.extents[-1]
    width = min(most, floor_power_of_two(stride))
    while width > 8 and round_up(stride, width) > 1.3 * stride:
        width //= 2
    run = min(widest_run(stride, dtype), LONGEST_SUMMED_RUN, width)
    across = min(width // run, LANES)
    if length * stride <= SHARE_ELEMENTS or stride < 8:
        # One tile takes the whole stride, so a block reads one stretch of memory.
        width = stride
        # Every row that a thread takes costs it an exchange and a square root.
        run = run if stride.bit_count() == 1 else min(run, max(1, 4 // dtype.itemsize))
        across = min(floor_power_of_two(stride // run), LANES)
        while 3 * round_up(stride, across * run) > 4 * stride:
            across //= 2
    elements = length * round_up(width, across * run)
    # Small slabs get more threads, as their time is mostly latency.
    each = 8 if elements <= 128 else 16 if elements <= 256 else 40
    threads = ceil_power_of_two(ceil_div(elements, across * each))
    threads = min(threads, THREADS // across, floor_power_of_two(length))
    room = floor_power_of_two(MOST_SIDE_BY_SIDE // elements)
    height = min(THREADS // (across * threads), room, grid.most_height)
    return RowTile(length, run, threads, height, width, across)


def tall(grid: RowGrid, dtype: DType) -> RowTile:
    """For a part of rows whose sums are known. Each thread takes the same columns of all rows."""
    run = widest_run(grid.length, dtype)
    height = min(SHARE_ELEMENTS // (THREADS * max(run, 4)), grid.most_height)
    return in_parts(RowTile(grid.length, run, THREADS, height), SHARE_ELEMENTS)
