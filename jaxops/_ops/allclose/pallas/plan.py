"""The plan of the allclose kernel."""

import dataclasses

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.occupancy import resident_clusters
from jaxops._core.mosaic.plans import LaunchConfig, require
from jaxops._core.mosaic.threads import THREADS, AxisLayout, row_major, widest_vector
from jaxops._core.mosaic.tiling import Tiles
from jaxops._core.shapes import ceil_div, floor_power_of_two

# Looking for another block's mismatch at every step cost 5%; at every sixteenth, nothing.
POLL_STEPS = 16
# This many blocks on each multiprocessor, whose threads have this much in flight, fill the memory.
_RESIDENT_BLOCKS = 4
_BYTES_IN_FLIGHT = 128
# To save the launch that joins the parts of a verdict, tiles may be this many times the usual size.
# With four times, a lone block took 4.0 us where two launches took 2.7.
_MOST_GROWTH = 2


@dataclasses.dataclass(frozen=True)
class Problem:
    verdicts: int
    length: int
    """The elements that one verdict covers."""
    stream_dtypes: tuple[DType, ...]
    """Those of the operands that are not scalars."""


@dataclasses.dataclass(frozen=True)
class AllclosePlan:
    problem: Problem
    chip: Chip
    threads: AxisLayout
    tile_size: int
    clusters: int
    """Each writes a part of the verdict. If there are several, XLA joins them."""
    cluster_size: int

    def __post_init__(self) -> None:
        is_aligned = self.problem.length % self.threads.vector_width == 0
        require(is_aligned or self.problem.verdicts == 1, "its loads are aligned")
        require(self.threads.span <= self.tile_size <= self.tiles.extent, "a tile fits the arrays")
        is_whole = self.tile_size % self.threads.span == 0
        require(is_whole or self.tiles.count == 1, "tiles that have neighbours are whole spans")
        require(self.workers <= self.tiles.count, "every block has a tile")
        self.launch.check(self.chip)

    @property
    def tiles(self) -> Tiles:
        """They cover the whole vectors. The few elements after those are checked singly."""
        length = self.problem.length
        return Tiles(length - length % self.threads.vector_width, self.tile_size)

    @property
    def workers(self) -> int:
        return self.clusters * self.cluster_size

    @property
    def stops_other_blocks(self) -> bool:
        """This only saves time, so the interpreter gives the same verdict without atomics."""
        return self.tiles.count >= 2 * POLL_STEPS * self.workers and not self.chip.interpreted

    @property
    def launch(self) -> LaunchConfig:
        return LaunchConfig((self.problem.verdicts, self.clusters), self.cluster_size, (1,))


def plan(problem: Problem, chip: Chip) -> AllclosePlan:
    verdicts, length = problem.verdicts, problem.length
    dtype = max(problem.stream_dtypes, key=lambda each: each.itemsize)
    # A lone array is aligned whatever its length.
    width = widest_vector(floor_power_of_two(length) if verdicts == 1 else length, dtype)
    (threads,) = row_major(min(THREADS, floor_power_of_two(length // width)), vector_width=width)
    spans = length // threads.span
    wanted_spans = max(1, _BYTES_IN_FLIGHT // (width * dtype.itemsize * len(problem.stream_dtypes)))

    extent, resident = length - length % width, resident_clusters(chip, 1, _RESIDENT_BLOCKS)

    def tiles_of(tile_spans: int) -> Tiles:
        return Tiles(extent, threads.span * min(tile_spans, spans))

    cluster = chip.largest_cluster
    if spans < cluster * _MOST_GROWTH * wanted_spans and verdicts <= max(1, resident // cluster):
        # One cluster gives each verdict. A lone block takes a single tile, however ragged.
        if cluster == 1:
            return AllclosePlan(problem, chip, threads, extent, 1, 1)
        tiles = tiles_of(max(2, ceil_div(ceil_div(length, threads.span), cluster)))
        return AllclosePlan(problem, chip, threads, tiles.size, 1, tiles.count)

    tiles = tiles_of(min(wanted_spans, ceil_div(verdicts * spans, resident)))
    # Few verdicts share the resident blocks. Many get short blocks, which end together.
    blocks = resident // verdicts if 2 * verdicts <= resident else ceil_div(tiles.count, POLL_STEPS)
    return AllclosePlan(problem, chip, threads, tiles.size, min(tiles.count, blocks), 1)
