"""The plan of the backward kernel: its tile, its workers, and how they fetch ahead."""

import dataclasses
import math

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.occupancy import (
    MOST_REGISTERS,
    blocks_per_multiprocessor,
    resident_clusters,
)
from jaxops._core.mosaic.plans import LaunchConfig, require
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.tile_plan import SEGMENT_ELEMENTS, Capacity, in_chunks, plan_tile
from jaxops._core.mosaic.threads import THREADS, VECTOR_BYTES, WIDEST_SUMMED_VECTOR, widest_vector
from jaxops._core.mosaic.tiling import Index, Selection, unravel
from jaxops._core.shapes import Shape, ceil_div
from jaxops._ops.rms_norm.pallas.parameter_sums import ParameterSums
from jaxops._ops.rms_norm.pallas.statistics_plan import check_passes, plan_passes

# A worker adds its steps in one float32 chain, and a longer one would break the gradients' bound.
MOST_STEPS = 64

_CAPACITY = Capacity(
    alone=40 * THREADS,
    in_cluster=64 * THREADS,
    without_clusters=64 * THREADS,
    in_strided_cluster=36 * THREADS,
    widest_vector=WIDEST_SUMMED_VECTOR,
    wanted_blocks=64,
)
# The model of a thread's registers: x, dy and the weight are live together with some of their
# products, beside addresses and counters.
_LIVE_ARRAYS = 3.5
_OTHER_REGISTERS = 20
# More resident blocks would add more partial sums, and hide no more latency.
_MOST_BLOCKS_PER_MULTIPROCESSOR = 4
# A second step costs less than the launch that would add up two workers' sums.
_MOST_STEPS_FOR_LONE_WORKER = 2


@dataclasses.dataclass(frozen=True)
class Problem:
    grid: RowGrid
    kept: Shape
    """The grid's extents, with 1 for each axis over which the parameter gradients are summed."""
    stream_dtypes: tuple[DType, ...]
    """Those of x, of dy, and of any other array of their size."""
    parameters: int
    """How many sums over the rows it keeps, such as the weight's gradient."""

    def summed_tile_counts(self, tile: RowTile) -> Shape:
        """The tiles that add to one parameter gradient, along each axis."""
        counts = zip(self.kept, self.grid.tile_counts(tile), strict=True)
        return tuple(1 if kept > 1 else count for kept, count in counts)


@dataclasses.dataclass(frozen=True)
class BackwardPlan:
    problem: Problem
    chip: Chip
    tile: RowTile
    workers: int
    """The clusters that take the tiles of one parameter gradient in turn."""
    loads_ahead: bool
    """Whether a worker loads its next tile into registers before it works on the current one."""
    prefetch_steps: tuple[int, ...]
    """How many steps ahead x, and then dy, are fetched into the L2 cache, if they are."""
    passes: tuple[RowTile, ...]
    """The launches that find the statistics of rows in chunks."""

    def __post_init__(self) -> None:
        grid, tile = self.problem.grid, self.tile
        grid.check(tile, self.chip)
        require(tile.chunks == 1 or self.passes, "rows in chunks have statistics")
        check_passes(self.passes, grid, self.chip)
        require(1 <= self.workers <= self.steps, "every worker has a step")
        require(
            self.steps <= self.workers * MOST_STEPS, f"no worker takes more than {MOST_STEPS} steps"
        )
        is_one_row = tile.height == 1 and not tile.width
        require(is_one_row or not self.prefetch_steps, "only a tile of one row is prefetched")
        self.launch.check(self.chip)

    @property
    def steps(self) -> int:
        """The tiles that the workers share."""
        return math.prod(self.problem.summed_tile_counts(self.tile))

    @property
    def launch(self) -> LaunchConfig:
        grid = (math.prod(self.problem.kept), self.workers, self.tile.chunks)
        return LaunchConfig(grid, self.tile.cluster_size, self.tile.reduced_shape)

    def rows(self, gradient: Index, worker: Index, own_step: Index) -> Selection:
        problem = self.problem
        fixed = unravel(gradient, problem.kept)
        moving = unravel(worker + own_step * self.workers, problem.summed_tile_counts(self.tile))
        return problem.grid.rows(self.tile, [a + b for a, b in zip(fixed, moving, strict=True)])


def plan(problem: Problem, chip: Chip) -> BackwardPlan:
    grid, dtype = problem.grid, problem.stream_dtypes[0]
    tile = plan_tile(grid, dtype, _CAPACITY, chip)
    passes = plan_passes(tile, with_products=True) if tile.chunks > 1 else ()
    if passes and not grid.strided:
        tile = _tall_chunks(grid, dtype)

    registers, next_tile = _working_registers(problem, tile), _loaded_registers(problem, tile)
    # In a pair, a third resident block hides the exchanges better than loading ahead does.
    loads_ahead = registers + next_tile <= MOST_REGISTERS and tile.cluster_size != 2
    workers = _workers(problem, chip, tile, registers + (next_tile if loads_ahead else 0))
    prefetch_steps = _prefetch_steps(problem, tile, loads_ahead)
    return BackwardPlan(problem, chip, tile, workers, loads_ahead, prefetch_steps, passes)


def _tall_chunks(grid: RowGrid, dtype: DType) -> RowTile:
    """With the rows' sums known, a thread takes the same few columns of several rows."""
    vector_width = widest_vector(grid.length, dtype)
    columns = THREADS * max(vector_width, WIDEST_SUMMED_VECTOR)
    height = min(SEGMENT_ELEMENTS // columns, grid.most_height)
    return in_chunks(RowTile(grid.length, vector_width, THREADS, height), SEGMENT_ELEMENTS)


def _working_registers(problem: Problem, tile: RowTile) -> int:
    sums = problem.parameters / (tile.vector_width if ParameterSums(tile).meets_every_step else 1)
    # Further streams, such as the sum's gradient, stay packed until they are used.
    packed = len(problem.stream_dtypes[2:]) / 2
    return _OTHER_REGISTERS + int(tile.thread_elements * (_LIVE_ARRAYS + packed + sums))


def _loaded_registers(problem: Problem, tile: RowTile) -> int:
    """A tile of each stream, as it is stored. No load takes less than a register."""
    element_bytes = (max(each.itemsize, 4 // tile.vector_width) for each in problem.stream_dtypes)
    return tile.thread_elements * sum(element_bytes) // 4


def _workers(problem: Problem, chip: Chip, tile: RowTile, registers: int) -> int:
    """Whole waves of resident workers, as few as the limit on chains allows."""
    steps = math.prod(problem.summed_tile_counts(tile))
    if not problem.parameters:
        return steps
    if steps <= _MOST_STEPS_FOR_LONE_WORKER:
        return 1
    occupancy = min(blocks_per_multiprocessor(chip, registers), _MOST_BLOCKS_PER_MULTIPROCESSOR)
    resident = resident_clusters(chip, tile.cluster_size, occupancy)
    wave = max(1, resident // (math.prod(problem.kept) * tile.chunks))
    return min(steps, wave * ceil_div(steps, wave * MOST_STEPS))


def _prefetch_steps(problem: Problem, tile: RowTile, loads_ahead: bool) -> tuple[int, ...]:
    aligned = all(tile.length * each.itemsize % VECTOR_BYTES == 0 for each in problem.stream_dtypes)
    if not aligned or tile.width or tile.height > 1:
        return ()
    if not loads_ahead:
        # Fetching dy as well was 6% slower.
        return (1,)
    # A cluster's exchanges leave less time in which the next tile can arrive.
    return (2, 2) if tile.cluster_size > 1 else ()
