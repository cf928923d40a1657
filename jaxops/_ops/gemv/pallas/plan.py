"""Chooses how to multiply, the tile sizes, and how many blocks share a contraction."""

import dataclasses
import math

import jax.numpy as jnp

from jaxops._core.chip import HOPPER, target_chip
from jaxops._core.dtypes import FP8S
from jaxops._core.mosaic.layout import (
    LANES,
    LONGEST_SUMMED_RUN,
    THREADS,
    deal_axes,
    deal_row,
    widest_run,
)
from jaxops._core.mosaic.occupancy import fitting_teams
from jaxops._core.mosaic.team import LARGEST_TEAM
from jaxops._core.mosaic.tensor_core import GROUPS, LANES_PER_GROUP, TERMS_PER_LANE, TensorCoreTile
from jaxops._core.mosaic.tiling import INT32_LIMIT
from jaxops._core.shapes import ceil_div, ceil_power_of_two, floor_power_of_two
from jaxops._ops.gemv.pallas import pipelined_product
from jaxops._ops.gemv.pallas.pipelined_product import PipelinedProduct
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.register_product import RegisterProduct
from jaxops._ops.gemv.pallas.scalar_product import ScalarProduct
from jaxops._ops.gemv.pallas.sharing import MOST_STEPS, Plan, share_terms
from jaxops._ops.gemv.pallas.work import in_matrix_order

# Up to this length, a sum across warps costs more than the loads that it saves.
SHORT_ROW = 1024
# From this length on, a vector outgrows the L1 cache, and pays to be shared by more rows.
LONG_ROW = 2**16


def plan(problem: Problem) -> Plan:
    if problem.x_dtype in (jnp.bfloat16, jnp.float16):
        # Other chips lack Hopper's warpgroup MMA.
        has_wgmma = target_chip().compute_capability == HOPPER
        if has_wgmma and problem.a_dtype == problem.x_dtype and (chosen := _pipelined(problem)):
            return chosen
        if problem.a_dtype in (problem.x_dtype, *FP8S) and (chosen := _in_registers(problem)):
            return chosen
    return _down_columns(problem) if problem.transposed else _along_rows(problem)


def _row_step(problem: Problem) -> tuple[int, int, int]:
    """The threads for a row, the run of each load, and a thread's loads in one step.

    Short blocks end together, so a block takes its rows in one step where registers allow.
    """
    terms, dtype, is_lone = problem.terms, problem.a_dtype, problem.vectors == 1
    loads = 16 if is_lone else max(2, 16 // ceil_power_of_two(problem.vectors) * 2)
    longest_run = (16 if is_lone else 8) if problem.vectors <= 4 else 2
    if dtype in FP8S:
        # A byte widens to a whole register.
        loads = 2
    # On 16-bit rows of 3,000, a block for each row was 10% faster than a warp.
    each = 4 if is_lone and dtype.itemsize == 2 and terms > SHORT_ROW else loads
    row_loads = terms // min(longest_run, widest_run(terms, dtype))
    threads = max(LANES, ceil_power_of_two(ceil_div(row_loads, each)))
    rows, chip_threads = problem.matrices * problem.outputs, THREADS * target_chip().multiprocessors
    while terms > SHORT_ROW and threads < THREADS and rows * threads < 2 * chip_threads:
        threads *= 2
    threads, run = deal_row(terms, dtype, threads, longest_run)

    if run * dtype.itemsize <= 4 and is_lone:
        loads *= 2
    if dtype in FP8S and terms > 2 * loads * threads * run:
        loads = 1
    elif terms > 2**13:
        # Few rows take short steps, so that there are enough steps to share.
        filling = floor_power_of_two(rows * terms // (2 * run * chip_threads))
        loads = min(loads // (2 if terms > LONG_ROW else 1), max(4, filling))
    return threads, run, min(loads, ceil_div(terms, threads * run))


def _along_rows(problem: Problem) -> Plan:
    threads, run, loads = _row_step(problem)
    rows = problem.matrices * problem.outputs
    is_long = problem.terms > LONG_ROW and problem.a_dtype not in FP8S
    row_threads = min(THREADS // threads, floor_power_of_two(problem.outputs))
    # Further rows reuse the vectors' loads, and keep 64 bytes a thread in flight.
    wanted = max(
        4 if problem.a_dtype in FP8S or (is_long and run <= 2) else min(2, problem.vectors),
        64 // (loads * run * problem.a_dtype.itemsize),
    )
    steps = problem.terms // (threads * run * loads) if is_long else 1
    spare = rows * steps // (4 * row_threads * target_chip().multiprocessors)
    room = 64 // (problem.vectors * run)
    repeats = max(1, min(wanted, spare, room, 8, problem.outputs // row_threads))
    product = ScalarProduct(False, *deal_axes(row_threads, threads, run=run))
    held = loads * ceil_div(run * problem.a_dtype.itemsize, 4) * (repeats + problem.vectors)
    registers = held + problem.vectors * repeats * run
    alone = Plan(product, row_threads * repeats, threads * run * loads)
    shared = share_terms(problem, alone, registers)
    if is_long and shared != alone and problem.size_in_bytes > 2**23:
        # Blocks of one step each were up to 10% faster than those that the model picks.
        return dataclasses.replace(alone, splits=steps)
    return shared


def _down_columns(problem: Problem) -> Plan:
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
    product = ScalarProduct(True, *deal_axes(row_threads, threads, run=run))
    held = loads * (repeats * ceil_div(run * itemsize, 4) + problem.vectors)
    registers = held + problem.vectors * repeats * run
    return share_terms(problem, Plan(product, width, step_terms), registers)


def _in_registers(problem: Problem) -> Plan | None:
    is_fp8 = problem.a_dtype in FP8S
    # Loads of one element are better made by neighbouring threads.
    is_odd = not problem.transposed and problem.terms % 2 and not is_fp8
    if problem.vectors <= (4 if is_odd else 1):
        return None
    lanes = min(GROUPS, floor_power_of_two(problem.vectors))
    if problem.transposed:
        term_run = 16 if problem.scales_vary_with_terms else TERMS_PER_LANE
        run = min(8, widest_run(problem.outputs, problem.a_dtype))
        tile = TensorCoreTile(True, lanes, run, term_run, math.gcd(problem.terms, term_run))
        tile_outputs, granules = tile.outputs.granule, (32 if is_fp8 else 16) // term_run
    else:
        run = widest_run(problem.terms, problem.a_dtype)
        tile = TensorCoreTile(False, lanes, 1, max(run, TERMS_PER_LANE), run)
        # Eight whole 16-bit rows in one step took 40.0 us where tiles of 16 rows took 41.5. Fp8
        # is bound by its conversions, and gains more from many small resident blocks.
        passes = ceil_div(problem.vectors, GROUPS)
        loads, repeats = (2, 2 * passes) if is_fp8 else (32 // passes, 4)
        granules = min(
            max(1, loads * run // tile.term_run), ceil_div(problem.terms, tile.terms.granule)
        )
        wanted_blocks = target_chip().multiprocessors * (1 if is_fp8 else 4)
        spare = floor_power_of_two(problem.matrices * problem.outputs // (GROUPS * wanted_blocks))
        tile_outputs = GROUPS * max(
            1, min(16 // granules, spare, repeats, problem.outputs // GROUPS)
        )

    warp_terms = LANES_PER_GROUP * tile.term_run
    scales_sums = (
        problem.scales_vary_with_terms
        and math.gcd(problem.block_terms, problem.terms) % warp_terms == 0
    )
    # Bfloat16 holds an fp8 value times a power of two.
    scales_values = problem.scale_dtype == jnp.uint8 and problem.x_dtype == jnp.bfloat16
    if problem.scales_vary_with_terms and not (scales_sums or scales_values):
        return None
    if problem.outputs < tile_outputs or problem.terms < tile.terms.granule:
        return None
    product = RegisterProduct(tile, scales_sums)
    return share_terms(
        problem,
        Plan(product, tile_outputs, granules * tile.terms.granule),
        2 * tile_outputs if is_fp8 and not problem.transposed else 128,
    )


def _pipelined(problem: Problem) -> Plan | None:
    rows, columns = in_matrix_order(problem.transposed, problem.outputs, problem.terms)
    tile_rows, tile_columns = pipelined_product.SHARED_TILE
    tile_outputs, multiprocessors = pipelined_product.TILE_OUTPUTS, target_chip().multiprocessors
    fits = (
        rows % tile_rows == columns % tile_columns == problem.terms % tile_columns == 0
        and (problem.vectors <= tile_rows or problem.vectors % tile_rows == 0)
        and problem.outputs >= tile_outputs
    )
    is_large = problem.size_in_bytes >= 2**16 * multiprocessors
    if problem.transposed:
        walks_far = (
            problem.terms >= 1024 and is_large if problem.vectors == 1 else problem.terms >= 256
        )
    else:
        walks_far = problem.terms > 4096 and is_large and problem.vectors > 1
    if not (fits and walks_far):
        return None

    step_terms = 256 if is_large else pipelined_product.CHAIN_TERMS
    tiles = problem.matrices * ceil_div(problem.outputs, tile_outputs)
    steps = ceil_div(problem.terms, step_terms)
    sizes = range(1, min(LARGEST_TEAM, steps) + 1)
    team_size = max((size for size in sizes if tiles <= fitting_teams(size)), default=1)
    team_size = max(team_size, min(LARGEST_TEAM, ceil_div(steps, MOST_STEPS)))
    if steps > team_size * MOST_STEPS or (is_large and 2 * tiles * team_size < multiprocessors):
        return None
    # Four stages for 16 vectors leave no room for a team's mailboxes.
    is_deep = tiles <= fitting_teams(team_size) and (problem.vectors <= 8 or team_size <= 4)
    stages = min(4 if is_deep else 2, ceil_div(steps, team_size))
    return Plan(PipelinedProduct(problem.transposed, stages), tile_outputs, step_terms, team_size)


def _most_rows(problem: Problem) -> int:
    """Offsets within a tile are 32-bit."""
    return max(2 * THREADS, (INT32_LIMIT - 1) // problem.outputs)
