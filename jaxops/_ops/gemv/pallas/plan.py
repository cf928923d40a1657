"""Chooses how to multiply, and the tile sizes for the tensor cores."""

import math

import jax.numpy as jnp

from jaxops._core.chip import Instructions, target_chip
from jaxops._core.dtypes import FP8S
from jaxops._core.mosaic.layout import widest_run
from jaxops._core.mosaic.occupancy import SHARED_BYTES, fitting_teams
from jaxops._core.mosaic.team import LARGEST_TEAM, mailbox_bytes
from jaxops._core.mosaic.tensor_core import GROUPS, LANES_PER_GROUP, TERMS_PER_LANE, TensorCoreTile
from jaxops._core.shapes import ceil_div, floor_power_of_two, round_up
from jaxops._ops.gemv.pallas import pipelined_product
from jaxops._ops.gemv.pallas.pipelined_product import PipelinedProduct
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.register_product import RegisterProduct
from jaxops._ops.gemv.pallas.scalar_plan import along_rows, down_columns
from jaxops._ops.gemv.pallas.sharing import MOST_STEPS, Plan, share_terms
from jaxops._ops.gemv.pallas.work import in_matrix_order


def plan(problem: Problem) -> Plan:
    if problem.x_dtype in (jnp.bfloat16, jnp.float16):
        # Other chips lack Hopper's warpgroup MMA.
        has_wgmma = Instructions.WGMMA in target_chip().instructions
        if has_wgmma and problem.a_dtype == problem.x_dtype and (chosen := _pipelined(problem)):
            return chosen
        if problem.a_dtype in (problem.x_dtype, *FP8S) and (chosen := _in_registers(problem)):
            return chosen
    return down_columns(problem) if problem.transposed else along_rows(problem)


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
    vectors = round_up(problem.vectors, tile_rows)
    free = SHARED_BYTES - mailbox_bytes(team_size, (vectors, tile_outputs))
    stage_bytes = (tile_outputs + vectors) * step_terms * problem.a_dtype.itemsize
    # Half a stage is left for the sums and the barriers.
    is_deep = tiles <= fitting_teams(team_size) and 4.5 * stage_bytes <= free
    stages = min(4 if is_deep else 2, ceil_div(steps, team_size))
    return Plan(PipelinedProduct(problem.transposed, stages), tile_outputs, step_terms, team_size)
