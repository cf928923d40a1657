"""The plan of the forward kernel."""

import dataclasses

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.plans import LaunchConfig, require
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.tile_plan import ONE_ARRAY, SEGMENT_ELEMENTS, in_chunks, plan_tile
from jaxops._ops.rms_norm.pallas.statistics_plan import check_passes, plan_passes

# In a look-back, every block reads the statistics of all the chunks of its row.
_MOST_LOOK_BACK_CHUNKS = 512
# How long before its use data may come into the L2 cache. With 1 MB the blocks of a look-back had
# to wait for statistics, and with 8 MB most chunks had left the cache again.
_L2_WINDOW_BYTES = 3 * 2**20
# A scale and a sum of squares.
WORDS_PER_CHUNK = 2


@dataclasses.dataclass(frozen=True)
class Problem:
    grid: RowGrid
    dtype: DType
    """That of what is normalised."""
    group: int | None = None
    """The elements of a quantised result that share a scale, if fewer than a row."""
    has_second_stream: bool = False
    """Whether it reads another array of that size, such as a residual."""


@dataclasses.dataclass(frozen=True)
class ForwardPlan:
    """Rows in chunks get their statistics from a look-back, or else from passes of their own."""

    problem: Problem
    chip: Chip
    tile: RowTile
    look_back: int = 0
    """How many tickets lie between the block that reads a chunk and the one that normalises it."""
    passes: tuple[RowTile, ...] = ()
    prefetch_rows: int = 0
    """How far ahead lies the row that a block fetches into the L2 cache, for a later block."""

    def __post_init__(self) -> None:
        grid, tile = self.problem.grid, self.tile
        grid.check(tile, self.chip)
        sources = bool(self.look_back) + bool(self.passes)
        require(sources == (tile.chunks > 1), "rows in chunks, and only those, have statistics")
        check_passes(self.passes, grid, self.chip)
        if self.look_back or self.prefetch_rows:
            is_one_row = tile.height == 1 and not tile.width and not tile.group
            require(is_one_row, "a look-back and a prefetch take one plain row at a time")
        if self.look_back:
            require(self.look_back >= tile.chunks, "a block waits only for lower tickets")
            self.launch.check(self.chip)

    @property
    def launch(self) -> LaunchConfig:
        grid, chunks = self.problem.grid, self.tile.chunks
        if not self.look_back:
            return grid.launch(self.tile)
        blocks = grid.row_count * chunks + self.look_back
        return LaunchConfig((blocks,), scratch_bytes=4 * WORDS_PER_CHUNK * chunks)


def plan(problem: Problem, chip: Chip) -> ForwardPlan:
    grid = problem.grid
    tile = plan_tile(grid, problem.dtype, ONE_ARRAY, chip, problem.group)
    if tile.chunks == 1:
        return ForwardPlan(problem, chip, tile, prefetch_rows=_prefetch_rows(problem, tile))
    # A tile of strided rows would have too many statistics to wait for.
    if not grid.strided and not chip.interpreted:
        for each in (tile, in_chunks(tile, 2 * SEGMENT_ELEMENTS)):
            if each.chunks <= _MOST_LOOK_BACK_CHUNKS:
                distance = each.chunks + _L2_WINDOW_BYTES // (
                    each.elements * problem.dtype.itemsize
                )
                return ForwardPlan(problem, chip, each, min(distance, grid.row_count * each.chunks))
    return ForwardPlan(problem, chip, tile, passes=plan_passes(tile, with_products=False))


def _prefetch_rows(problem: Problem, tile: RowTile) -> int:
    """Only two blocks of oversized tiles fit a multiprocessor, and 16-bit ones load too little.

    On 4,096 rows of 12,288, fetching ahead took 68 us where not doing so took 82.
    """
    grid = problem.grid
    is_oversized = tile.elements > ONE_ARRAY.alone and not grid.strided and not tile.group
    if not is_oversized or problem.dtype.itemsize > 2 or problem.has_second_stream:
        return 0
    distance = _L2_WINDOW_BYTES // (grid.length * problem.dtype.itemsize)
    return distance if distance < grid.extents[grid.axis] else 0
