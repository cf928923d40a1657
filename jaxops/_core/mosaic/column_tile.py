"""Tile sizes for sums down the columns of a matrix, in registers."""

from typing import NamedTuple

from jaxops._core.chip import Chip
from jaxops._core.mosaic.plans import INT32_LIMIT
from jaxops._core.mosaic.split_k import Reduction, SplitK, plan_split_k
from jaxops._core.mosaic.threads import (
    LANES,
    LINE_BYTES,
    THREADS,
    WIDEST_SUMMED_VECTOR,
    AxisLayout,
    row_major,
    widest_vector,
)
from jaxops._core.shapes import ceil_div, floor_power_of_two

# Offsets within a tile are 32-bit. Taller tiles shrink to fit, and a caller must refuse a matrix
# of which even this many rows are too many.
TALLEST_USUAL_TILE = 2 * THREADS

# Up to this size a matrix is read in about the time of a launch, and tiles may be one sector wide.
_SMALL_BYTES = 2**20
_SECTOR_BYTES = 32
# Fewer rows than this do not go round the threads of a usual tile.
_FEW_ROWS = 16
# From this size, and more so from the next, rows that straddle the memory's bursts cost bandwidth.
_LARGE_BYTES = 2**24
_HUGE_BYTES = 2**26
# A thread has registers for this many sums, over all vectors.
_THREAD_SUMS = 16
# A thread loads this many rows a step, or fewer in proportion to what it keeps for each.
_THREAD_LOADS = 32
_FEWEST_LOADS = 4
# The blocks that each multiprocessor needs to hide the latency of short ones.
_WANTED_BLOCKS = 4


class ColumnTile(NamedTuple):
    rows: AxisLayout
    columns: AxisLayout
    width: int
    split_k: SplitK


def plan_column_tile(problem: Reduction, chip: Chip) -> ColumnTile:
    itemsize = problem.a_dtype.itemsize
    vector_width = min(WIDEST_SUMMED_VECTOR, widest_vector(problem.outputs, problem.a_dtype))
    if width := _block_wide_tile(problem, chip, vector_width):
        threads_across = THREADS
    else:
        width = _warp_wide_tile(problem, chip)
        threads_across = min(LANES, width // vector_width)
    threads_down = min(THREADS // threads_across, floor_power_of_two(problem.terms))
    loads_across = width // (threads_across * vector_width)
    kept_per_load = max(min(2, itemsize), loads_across, problem.vectors)
    loads_down = max(_FEWEST_LOADS, _THREAD_LOADS // kept_per_load)
    most_rows = max(TALLEST_USUAL_TILE, (INT32_LIMIT - 1) // problem.outputs)
    step_terms = threads_down * min(loads_down, most_rows // threads_down)

    loaded = loads_down * (loads_across * ceil_div(vector_width * itemsize, 4) + problem.vectors)
    sums = problem.vectors * loads_across * vector_width
    rows, columns = row_major(threads_down, threads_across, vector_width=vector_width)
    split_k = plan_split_k(problem, chip, width, step_terms, loaded + sums)
    return ColumnTile(rows, columns, width, split_k)


def _warp_wide_tile(problem: Reduction, chip: Chip) -> int:
    """The usual width: two cache lines, or less where that would leave multiprocessors idle."""
    itemsize = problem.a_dtype.itemsize
    one_warp = LANES * WIDEST_SUMMED_VECTOR
    width = min(one_warp, 2 * LINE_BYTES // itemsize, floor_power_of_two(problem.outputs))
    narrowest = (LINE_BYTES if problem.size_in_bytes > _SMALL_BYTES else _SECTOR_BYTES) // itemsize
    while width > narrowest and problem.matrices * problem.outputs < chip.multiprocessors * width:
        width //= 2
    return width


def _block_wide_tile(problem: Reduction, chip: Chip, vector_width: int) -> int | None:
    """The width of a tile whose threads all lie side by side, where that is better."""
    span = THREADS * vector_width
    widest = THREADS * max(vector_width, floor_power_of_two(_THREAD_SUMS // problem.vectors))
    if problem.terms < _FEW_ROWS and problem.outputs >= span:
        filling = problem.matrices * problem.outputs // (_WANTED_BLOCKS * chip.multiprocessors)
        wanted = floor_power_of_two(min(problem.outputs, filling))
        return max(span, min(widest, _FEWEST_LOADS * span, wanted))

    is_misaligned = problem.row_bytes % 8 and problem.size_in_bytes > _LARGE_BYTES
    has_many_tiles = problem.terms >= 2 * THREADS and problem.outputs >= _THREAD_SUMS * THREADS
    if is_misaligned and has_many_tiles:
        # A wide tile has fewer edges, at which a burst is split between two blocks.
        is_huge = problem.size_in_bytes > _HUGE_BYTES
        return min(widest, THREADS * WIDEST_SUMMED_VECTOR if is_huge else span)
    return None
