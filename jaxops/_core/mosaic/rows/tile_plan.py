"""Chooses a tile of rows.

The order of a row's sum follows from the tile's threads and vectors. Those never depend on the
number of rows, so a row's bits do not depend on the batch around it.
"""

import dataclasses
import math
from fractions import Fraction
from typing import NamedTuple

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.threads import (
    LANES,
    LINE_BYTES,
    THREADS,
    WIDEST_SUMMED_VECTOR,
    divide_row,
    widest_vector,
)
from jaxops._core.shapes import ceil_div, ceil_power_of_two, floor_power_of_two, round_up

# Blocks that share a row take about this many elements each.
SEGMENT_ELEMENTS = 4096

# More hides no more latency, and costs registers: 18 a thread beat 36 by 10% on rows of 576.
_THREAD_ELEMENTS = 16
# Loads of single elements each need an address, so a thread takes fewer of them.
_THREAD_ELEMENTS_UNALIGNED = 12
# On rows of 24,576, the backward pass took 43 us in clusters of six and 33 us in clusters of eight.
_LARGEST_UNEVEN_CLUSTER = 4

# The elements of strided rows that one block holds.
_STRIDED_BLOCK_ELEMENTS = 8192
# A tile of strided rows is halved, down to this width, while its overlap would add more than 30%.
_NARROWEST_STRIDED_TILE = 8
_TOLERATED_OVERLAP = 1.3
# Where a tile takes the whole stride, its threads may pad that by a third.
_TOLERATED_STRIDE_PADDING = Fraction(4, 3)
# (a slab's most elements, a thread's elements). Small slabs get more threads, as their time is
# mostly latency. A slab is the strided rows that a tile holds at one step of its height.
_STRIDED_THREAD_ELEMENTS = ((128, 8), (256, 16), (math.inf, 40))


class Capacity(NamedTuple):
    """What a block of one kernel has registers for."""

    alone: int
    """The longest row for which a lone block is best."""
    in_cluster: int
    """The longest segment of a row."""
    without_clusters: int
    """The longest row for which a lone block, though short of registers, beats chunks."""
    in_strided_cluster: int
    """The elements of strided rows. Those have more sums to exchange, so segments are full."""
    widest_vector: int
    wanted_blocks: int
    """Tiles stay short until there are this many, so that few rows still spread over the chip."""


# For a kernel that holds one float32 array. On 256 rows of 16,384, lone blocks took 7.8 us and
# chunks 10.0.
ONE_ARRAY = Capacity(
    alone=64 * THREADS,
    in_cluster=64 * THREADS,
    without_clusters=128 * THREADS,
    in_strided_cluster=64 * THREADS,
    widest_vector=8,
    wanted_blocks=1024,
)


def longest_whole_row(capacity: Capacity, chip: Chip) -> int:
    """Longer contiguous rows are cut into chunks."""
    if chip.largest_cluster == 1:
        return capacity.without_clusters
    return chip.largest_cluster * capacity.in_cluster


def plan_tile(
    grid: RowGrid, dtype: DType, capacity: Capacity, chip: Chip, group: int | None = None
) -> RowTile:
    if grid.strided:
        return _strided_rows(grid, dtype, capacity, chip)
    if grid.length > capacity.alone:
        return _long_rows(grid, dtype, capacity, chip, group)
    return _short_rows(grid, dtype, capacity, group)


def in_chunks(tile: RowTile, elements: int) -> RowTile:
    """Cuts the rows so that a block takes about this many elements."""
    whole = dataclasses.replace(tile, cluster_size=1, chunks=1)
    return dataclasses.replace(whole, chunks=_segment_count(whole, whole.elements / elements))


def _in_cluster(whole: RowTile, wanted_size: float, chip: Chip) -> RowTile:
    size = _segment_count(whole, min(wanted_size, chip.largest_cluster))
    return dataclasses.replace(whole, cluster_size=size)


def _segment_count(whole: RowTile, wanted: float) -> int:
    """Segments are whole spans, so fewer blocks than wanted may cover a row.

    A block too many would step back onto the last segment, and count it a second time.
    """
    return dataclasses.replace(whole, chunks=math.ceil(wanted)).segments.count


def _short_rows(grid: RowGrid, dtype: DType, capacity: Capacity, group: int | None) -> RowTile:
    """One block takes several whole rows."""
    length = grid.length
    widest = min(widest_vector(length, dtype), capacity.widest_vector)
    each = _THREAD_ELEMENTS if widest > 1 else _THREAD_ELEMENTS_UNALIGNED
    wanted_threads = max(LANES, floor_power_of_two(length // each))
    threads, vector_width = divide_row(length, dtype, wanted_threads, widest)
    if group and group // vector_width > min(LANES, threads):
        # A group must lie within one warp, which finds its largest element without shared memory.
        vector_width = widest
    to_fill_threads = ceil_power_of_two(ceil_div(_THREAD_ELEMENTS, ceil_div(length, threads)))
    to_fill_chip = floor_power_of_two(
        grid.row_count * threads // (THREADS * capacity.wanted_blocks)
    )
    height = THREADS // threads * min(to_fill_threads, to_fill_chip)
    return RowTile(length, vector_width, threads, min(height, grid.most_height), group=group)


def _long_rows(
    grid: RowGrid, dtype: DType, capacity: Capacity, chip: Chip, group: int | None
) -> RowTile:
    """A cluster takes one row, or each block one chunk of it."""
    vector_width = min(widest_vector(grid.length, dtype), capacity.widest_vector)
    whole = RowTile(grid.length, vector_width, THREADS, 1, group=group)
    if whole.elements > longest_whole_row(capacity, chip):
        return in_chunks(whole, SEGMENT_ELEMENTS)
    size = whole.elements / SEGMENT_ELEMENTS
    return _in_cluster(whole, size if size <= _LARGEST_UNEVEN_CLUSTER else math.inf, chip)


def _strided_rows(grid: RowGrid, dtype: DType, capacity: Capacity, chip: Chip) -> RowTile:
    """A tile is a cache line wide, or half of one if a block or a cluster then holds whole rows."""
    line = LINE_BYTES // dtype.itemsize
    wide = _strided_tile(
        grid, dtype, max(line, floor_power_of_two(SEGMENT_ELEMENTS // grid.length))
    )
    narrow = _strided_tile(grid, dtype, line // 2)
    for tile in (wide, narrow):
        if tile.elements // tile.height <= _STRIDED_BLOCK_ELEMENTS:
            return tile
    if narrow.elements <= 2 * _STRIDED_BLOCK_ELEMENTS and chip.largest_cluster >= 2:
        return _in_cluster(narrow, 2, chip)
    if narrow.elements <= chip.largest_cluster * capacity.in_strided_cluster:
        return _in_cluster(narrow, narrow.elements / capacity.in_strided_cluster, chip)
    return in_chunks(_strided_tile(grid, dtype, 2 * line), SEGMENT_ELEMENTS)


def _strided_tile(grid: RowGrid, dtype: DType, most_width: int) -> RowTile:
    """A tile of whole strided rows, however long."""
    length, stride = grid.length, grid.extents[-1]
    width = min(most_width, floor_power_of_two(stride))
    while width > _NARROWEST_STRIDED_TILE and round_up(stride, width) > _TOLERATED_OVERLAP * stride:
        width //= 2
    vector_width = min(widest_vector(stride, dtype), WIDEST_SUMMED_VECTOR, width)
    across = min(width // vector_width, LANES)
    if length * stride <= SEGMENT_ELEMENTS or stride < _NARROWEST_STRIDED_TILE:
        # One tile takes the whole stride, so a block reads one stretch of memory.
        width = stride
        vector_width, across = _across_whole_stride(stride, dtype, vector_width)

    slab = length * round_up(width, across * vector_width)
    each = next(count for most, count in _STRIDED_THREAD_ELEMENTS if slab <= most)
    wanted_threads = ceil_power_of_two(ceil_div(slab, across * each))
    threads = min(wanted_threads, THREADS // across, floor_power_of_two(length))
    room = floor_power_of_two(_STRIDED_BLOCK_ELEMENTS // slab)
    height = min(THREADS // (across * threads), room, grid.most_height)
    return RowTile(length, vector_width, threads, height, width, across)


def _across_whole_stride(stride: int, dtype: DType, vector_width: int) -> tuple[int, int]:
    """The vector width and the threads across."""
    if stride.bit_count() > 1:
        # Every row that a thread takes costs it an exchange and a square root, the repeated ones
        # of a ragged stride too. So it loads only four bytes.
        vector_width = min(vector_width, max(1, 4 // dtype.itemsize))
    across = min(floor_power_of_two(stride // vector_width), LANES)
    while round_up(stride, across * vector_width) > _TOLERATED_STRIDE_PADDING * stride:
        across //= 2
    return vector_width, across
