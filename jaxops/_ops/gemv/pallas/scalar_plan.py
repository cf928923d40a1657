"""Tile sizes for the scalar product, which serves every dtype and alignment."""

import dataclasses

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import FP8S
from jaxops._core.mosaic.layout import (
    LANES,
    LONGEST_SUMMED_RUN,
    THREADS,
    deal_axes,
    deal_row,
    widest_run,
)
from jaxops._core.mosaic.tiling import INT32_LIMIT
from jaxops._core.shapes import ceil_div, ceil_power_of_two, floor_power_of_two
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.scalar_product import ScalarProduct
from jaxops._ops.gemv.pallas.sharing import Plan, share_terms

# Up to this length, a sum across warps costs more than the loads that it saves.
SHORT_ROW = 1024
# From this length on, a vector outgrows the L1 cache, and pays to be shared by more rows.
LONG_ROW = 2**16


def _thread_loads(problem: Problem) -> tuple[int, int]:
    """The loads of a row that a thread has registers for, and the most elements in each."""
    is_fp8 = problem.a_dtype in FP8S
    if problem.vectors > 1:
        if problem.has_wider_vectors:
            return 4, 4
        loads = 2 if is_fp8 else max(2, 16 // ceil_power_of_two(problem.vectors) * 2)
        return loads, 8 if problem.vectors <= 4 else 2
    if not is_fp8:
        return 16, 16
    # A byte widens to a whole register.
    longest_run = 8 if problem.has_wider_vectors else 16
    return min(8, 32 // min(longest_run, widest_run(problem.terms, problem.a_dtype))), longest_run


def _row_step(problem: Problem) -> tuple[int, int, int]:
    """The threads for a row, the run of each load, and a thread's loads in one step.

    Short blocks end together, so a block takes its rows in one step where registers allow.
    """
    terms, dtype, is_lone = problem.terms, problem.a_dtype, problem.vectors == 1
    rows, chip_threads = problem.matrices * problem.outputs, THREADS * target_chip().multiprocessors
    loads, longest_run = _thread_loads(problem)
    # On 16-bit rows of 3,000, a block for each row was 10% faster than a warp.
    each = 4 if is_lone and dtype.itemsize == 2 and terms > SHORT_ROW else loads
    row_loads = terms // min(longest_run, widest_run(terms, dtype))
    threads = max(LANES, ceil_power_of_two(ceil_div(row_loads, each)))
    if problem.has_wider_vectors and problem.vectors > 2 and 2 * rows >= chip_threads:
        # The warps of a block then read the same part of the vectors.
        threads = LANES
    while terms > SHORT_ROW and threads < THREADS and rows * threads < 2 * chip_threads:
        threads *= 2
    threads, run = deal_row(terms, dtype, threads, longest_run)

    if run * dtype.itemsize <= 4 and is_lone:
        loads *= 2
    if dtype in FP8S and not problem.has_wider_vectors and terms > 2 * loads * threads * run:
        loads //= 2
    elif terms > 2**13:
        # Few rows take short steps, so that there are enough steps to share.
        filling = floor_power_of_two(rows * terms // (2 * run * chip_threads))
        loads = min(loads // (2 if terms > LONG_ROW else 1), max(4, filling))
    return threads, run, min(loads, ceil_div(terms, threads * run))


def _wanted_rows(problem: Problem, threads: int, run: int, loads: int) -> int:
    """A thread's further rows reuse the vectors' loads, and keep 64 bytes in flight."""
    if problem.a_dtype in FP8S:
        # On rows of 4,096, two took 20.4 us and four 21.0.
        shares_more = (threads, run) != (THREADS, 16) or problem.terms > threads * run * loads
    elif problem.terms > LONG_ROW and run <= 2:
        shares_more = True
    else:
        shares_more = problem.has_wider_vectors and problem.vectors > 1
    in_flight = loads * run * problem.a_dtype.itemsize
    return min(8, max(4 if shares_more else min(2, problem.vectors), 64 // in_flight))


def along_rows(problem: Problem) -> Plan:
    threads, run, loads = _row_step(problem)
    rows = problem.matrices * problem.outputs
    is_long = problem.terms > LONG_ROW and problem.a_dtype not in FP8S
    row_threads = min(THREADS // threads, floor_power_of_two(problem.outputs))
    sums_runs = run > 1 and not (problem.scales_vary_with_terms and problem.block_terms % run)
    row_sums = problem.vectors * (1 if sums_runs else run)
    steps = problem.terms // (threads * run * loads) if is_long else 1
    spare = rows * steps // (4 * row_threads * target_chip().multiprocessors)
    most = min(spare, 64 // row_sums, problem.outputs // row_threads)
    repeats = max(1, min(_wanted_rows(problem, threads, run, loads), most))
    down, across = deal_axes(row_threads, threads, run=run)
    product = ScalarProduct(False, down, across, sums_runs)
    held = loads * ceil_div(run * problem.a_dtype.itemsize, 4) * (repeats + problem.vectors)
    alone = Plan(product, row_threads * repeats, threads * run * loads)
    shared = share_terms(problem, alone, held + repeats * row_sums)
    if is_long and shared != alone and problem.size_in_bytes > 2**23:
        # Blocks of one step each were up to 10% faster than those that the model picks.
        return dataclasses.replace(alone, splits=steps)
    return shared


def down_columns(problem: Problem) -> Plan:
    """A tile is 256 bytes wide, or narrower where that would leave the chip idle."""
    itemsize = problem.a_dtype.itemsize
    run = min(LONGEST_SUMMED_RUN, widest_run(problem.outputs, problem.a_dtype))
    width = min(128, 256 // itemsize, floor_power_of_two(problem.outputs))
    narrowest = (128 if problem.size_in_bytes > 2**20 else 32) // itemsize
    while (
        width > narrowest
        and problem.matrices * problem.outputs < target_chip().multiprocessors * width
    ):
        width //= 2
    threads = min(LANES, width // run)
    is_misaligned = problem.row_bytes % 8 and problem.size_in_bytes > 2**24
    # Several vectors leave no registers for a wide tile's sums.
    widest = THREADS * max(run, floor_power_of_two(16 // problem.vectors))
    if problem.terms < 16 and problem.outputs >= THREADS * run:
        # There are too few rows to go round.
        filling = problem.matrices * problem.outputs // (4 * target_chip().multiprocessors)
        most = min(widest, 4 * THREADS * run, floor_power_of_two(min(problem.outputs, filling)))
        threads, width = THREADS, max(THREADS * run, most)
    elif is_misaligned and problem.terms >= 256 and problem.outputs >= 16 * THREADS:
        # Wide tiles split fewer of the memory's bursts.
        threads, width = (
            THREADS,
            min(widest, THREADS * (4 if problem.size_in_bytes > 2**26 else run)),
        )
    row_threads = min(THREADS // threads, floor_power_of_two(problem.terms))
    repeats = width // (threads * run)
    loads = max(4, 32 // max(min(2, itemsize), repeats, problem.vectors))
    step_terms = row_threads * min(loads, _most_rows(problem) // row_threads)
    down, across = deal_axes(row_threads, threads, run=run)
    product = ScalarProduct(True, down, across)
    held = loads * (repeats * ceil_div(run * itemsize, 4) + problem.vectors)
    registers = held + problem.vectors * repeats * run
    return share_terms(problem, Plan(product, width, step_terms), registers)


def _most_rows(problem: Problem) -> int:
    """Offsets within a tile are 32-bit."""
    return max(2 * THREADS, (INT32_LIMIT - 1) // problem.outputs)
