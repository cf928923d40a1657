"""Tile sizes for the FMA mainloop, which serves every dtype and alignment."""

import dataclasses
from typing import NamedTuple

from jaxops._core.chip import Chip
from jaxops._core.mosaic.column_tile import plan_column_tile
from jaxops._core.mosaic.split_k import plan_split_k
from jaxops._core.mosaic.threads import LANES, THREADS, divide_row, row_major, widest_vector
from jaxops._core.shapes import ceil_div, ceil_power_of_two, floor_power_of_two
from jaxops._ops.gemv.pallas.fma import FmaMainloop
from jaxops._ops.gemv.pallas.mainloop import Schedule
from jaxops._ops.gemv.pallas.problem import Problem

# Up to this length, a sum across warps costs more than the loads that it saves.
_SHORT_ROW = 2**10
# Above this length, a block may need several steps for a row.
_MEDIUM_ROW = 2**13
# Above this length, a vector outgrows the L1 cache, and pays to be shared by more rows.
_LONG_ROW = 2**16
# Above this size, long rows are bound by bandwidth, and no longer by the launches.
_LARGE_BYTES = 2**23
# With fewer loads than this in flight, a thread cannot hide the memory's latency.
_FEWEST_LOADS = 4
_BYTES_IN_FLIGHT = 64
# What a thread has registers for: rows, sums over all rows and vectors, and widened narrow values.
_MOST_THREAD_ROWS = 8
_MOST_THREAD_SUMS = 64
_MOST_NARROW_ELEMENTS = 32
# The rows that share a thread's loads of the vectors, where those loads are what limits it.
_ROWS_SHARING_VECTORS = 4
# Threads take further rows only while each multiprocessor still gets this many blocks.
_WANTED_BLOCKS = 4


class _Budget(NamedTuple):
    """The loads of one row that a thread has registers for, and the most elements in each."""

    loads: int
    widest: int


class _RowStep(NamedTuple):
    """How a block reads one step of a row."""

    threads: int
    vector_width: int
    loads: int

    @property
    def terms(self) -> int:
        return self.threads * self.vector_width * self.loads


def plan_fma(problem: Problem, chip: Chip) -> Schedule:
    if not problem.transposed:
        return _along_rows(problem, chip)
    rows, columns, width, split_k = plan_column_tile(problem, chip)
    return Schedule(FmaMainloop(True, rows, columns), width, split_k)


def _along_rows(problem: Problem, chip: Chip) -> Schedule:
    step = _row_step(problem, chip)
    width = step.vector_width
    sums_each_load = width > 1 and not (
        problem.scales_vary_with_terms and problem.block_terms % width
    )
    sums_per_row = problem.vectors * (1 if sums_each_load else width)
    threads_down = min(THREADS // step.threads, floor_power_of_two(problem.outputs))

    # Long rows may get a block for each step, so their steps count towards filling the chip.
    is_long = problem.terms > _LONG_ROW and not problem.is_narrow
    steps = problem.terms // step.terms if is_long else 1
    filling = problem.all_outputs * steps // (_WANTED_BLOCKS * threads_down * chip.multiprocessors)
    most_rows = min(filling, _MOST_THREAD_SUMS // sums_per_row, problem.outputs // threads_down)
    thread_rows = max(1, min(_wanted_rows(problem, step), most_rows))

    load_registers = ceil_div(width * problem.a_dtype.itemsize, 4)
    loaded = step.loads * load_registers * (thread_rows + problem.vectors)
    tile_outputs = threads_down * thread_rows
    registers = loaded + thread_rows * sums_per_row
    split_k = plan_split_k(problem, chip, tile_outputs, step.terms, registers)
    if is_long and split_k.workers > 1 and problem.size_in_bytes > _LARGE_BYTES:
        # Blocks of one step each were up to 10% faster than those that the model picks.
        split_k = dataclasses.replace(split_k, cluster_size=1, splits=steps)
    rows, columns = row_major(threads_down, step.threads, vector_width=width)
    return Schedule(FmaMainloop(False, rows, columns, sums_each_load), tile_outputs, split_k)


def _budget(problem: Problem) -> _Budget:
    vectors = problem.vectors
    if vectors == 1 and not problem.is_narrow:
        return _Budget(loads=16, widest=16)
    if vectors == 1:
        widest = 8 if problem.has_wider_vectors or problem.per_word > 1 else 16
        width = min(widest, widest_vector(problem.terms, problem.a_dtype))
        return _Budget(loads=min(8, _MOST_NARROW_ELEMENTS // width), widest=widest)
    # Each load of the matrix comes with one of every vector.
    if problem.has_wider_vectors:
        return _Budget(loads=4, widest=4)
    loads = 2 if problem.is_narrow else 32 // ceil_power_of_two(vectors)
    return _Budget(loads, widest=8 if vectors <= 4 else 2)


def _row_step(problem: Problem, chip: Chip) -> _RowStep:
    """Short blocks end together, so a block takes its rows in one step where registers allow."""
    budget = _budget(problem)
    wanted_threads = _threads_per_row(problem, chip, budget)
    threads, width = divide_row(problem.terms, problem.a_dtype, wanted_threads, budget.widest)
    loads = _loads_per_step(problem, chip, _RowStep(threads, width, budget.loads))
    return _RowStep(threads, width, min(loads, ceil_div(problem.terms, threads * width)))


def _threads_per_row(problem: Problem, chip: Chip, budget: _Budget) -> int:
    terms, rows, chip_threads = problem.terms, problem.all_outputs, THREADS * chip.multiprocessors
    loads = budget.loads
    if problem.vectors == 1 and problem.a_dtype.itemsize == 2 and terms > _SHORT_ROW:
        # On 16-bit rows of 3,000, a block for each row was 10% faster than a warp.
        loads = _FEWEST_LOADS
    row_loads = terms // min(budget.widest, widest_vector(terms, problem.a_dtype))
    threads = max(LANES, ceil_power_of_two(ceil_div(row_loads, loads)))
    if problem.has_wider_vectors and problem.vectors > 2 and 2 * rows >= chip_threads:
        # The warps of a block then read the same part of the vectors.
        threads = LANES
    # Few rows get more threads each, until every multiprocessor has two blocks.
    while terms > _SHORT_ROW and threads < THREADS and rows * threads < 2 * chip_threads:
        threads *= 2
    return threads


def _loads_per_step(problem: Problem, chip: Chip, step: _RowStep) -> int:
    if problem.vectors == 1 and step.vector_width * problem.a_dtype.itemsize <= 4:
        # A load of one register leaves room for twice as many.
        step = step._replace(loads=2 * step.loads)
    if problem.is_narrow and not problem.has_wider_vectors and problem.terms > 2 * step.terms:
        # The block loops in any case, so its registers are better spent on further rows.
        return step.loads // 2
    if problem.terms <= _MEDIUM_ROW:
        return step.loads
    # Few rows take short steps, so that there are enough steps to share.
    all_loads = problem.all_outputs * problem.terms // step.vector_width
    filling = floor_power_of_two(all_loads // (2 * THREADS * chip.multiprocessors))
    most = step.loads // 2 if problem.terms > _LONG_ROW else step.loads
    return min(most, max(_FEWEST_LOADS, filling))


def _wanted_rows(problem: Problem, step: _RowStep) -> int:
    """A thread's further rows reuse its loads of the vectors, and keep more bytes in flight."""
    row_bytes = step.loads * step.vector_width * problem.a_dtype.itemsize
    sharing = (
        _ROWS_SHARING_VECTORS if _is_bound_by_vectors(problem, step) else min(2, problem.vectors)
    )
    return min(_MOST_THREAD_ROWS, max(sharing, _BYTES_IN_FLIGHT // row_bytes))


def _is_bound_by_vectors(problem: Problem, step: _RowStep) -> bool:
    if problem.is_narrow:
        # The exception is a whole row in full-width loads: on rows of 4,096, two rows a thread took
        # 20.4 us and four 21.0.
        return (step.threads, step.vector_width) != (THREADS, 16) or problem.terms > step.terms
    has_narrow_uncached_loads = problem.terms > _LONG_ROW and step.vector_width <= 2
    return has_narrow_uncached_loads or (problem.has_wider_vectors and problem.vectors > 1)
