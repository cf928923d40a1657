"""Chooses how to multiply, the tile sizes, and how many blocks share a contraction."""

import dataclasses
import math

import jax.numpy as jnp

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import LANES, THREADS, deal_matrix, deal_row, widest_run
from jaxops._core.mosaic.occupancy import fitting_teams, resident_teams
from jaxops._core.mosaic.team import LARGEST_TEAM
from jaxops._core.mosaic.tensor_core import GROUPS, TERMS_PER_LANE, TensorCoreTile
from jaxops._core.mosaic.tiling import INT32_LIMIT
from jaxops._core.shapes import ceil_div, ceil_power_of_two, floor_power_of_two
from jaxops._ops.gemv.pallas import pipelined_product
from jaxops._ops.gemv.pallas.pipelined_product import PipelinedProduct
from jaxops._ops.gemv.pallas.register_product import RegisterProduct
from jaxops._ops.gemv.pallas.scalar_product import ScalarProduct
from jaxops._ops.gemv.pallas.work import Product, in_matrix_order

# Longer float32 chains would break the error bound.
MOST_STEPS = 32
# Measured on an H100. Only their ratios matter.
BYTES_PER_MICROSECOND_EACH = 24_000
STEP_MICROSECONDS = 0.7
TEAM_MICROSECONDS = 0.35
LAUNCH_MICROSECONDS = 1.8


@dataclasses.dataclass(frozen=True)
class Problem:
    matrices: int
    vectors: int
    outputs: int
    terms: int
    transposed: bool
    a_dtype: DType
    x_dtype: DType | None
    batch_rank: int

    @property
    def size_in_bytes(self) -> int:
        return self.matrices * self.outputs * self.terms * self.a_dtype.itemsize

    @property
    def has_exact_products(self) -> bool:
        return self.a_dtype == self.x_dtype and self.a_dtype in (jnp.bfloat16, jnp.float16)


@dataclasses.dataclass(frozen=True)
class Plan:
    product: Product
    tile_outputs: int
    step_terms: int
    team_size: int = 1
    """Blocks of a cluster that share the terms of one tile."""
    splits: int = 1
    """Teams that share the terms of one tile. A second launch adds up their sums."""


def plan(problem: Problem) -> Plan:
    if problem.has_exact_products and (chosen := _pipelined(problem) or _in_registers(problem)):
        return chosen
    return _down_columns(problem) if problem.transposed else _along_rows(problem)


def _along_rows(problem: Problem) -> Plan:
    """Short blocks end together, so a block takes its rows in one step where registers allow."""
    loads = 16 if problem.vectors == 1 else max(2, 16 // ceil_power_of_two(problem.vectors) * 2)
    longest_run = 16 if problem.vectors <= 4 else 2
    row_loads = problem.terms // min(longest_run, widest_run(problem.terms, problem.a_dtype))
    threads = max(LANES, ceil_power_of_two(ceil_div(row_loads, loads)))
    rows = problem.matrices * problem.outputs
    while threads < THREADS and rows * threads < 2 * THREADS * target_chip().multiprocessors:
        threads *= 2
    threads, run = deal_row(problem.terms, problem.a_dtype, threads, longest_run)
    if run * problem.a_dtype.itemsize <= 4 and problem.vectors == 1:
        loads *= 2
    loads = min(loads, ceil_div(problem.terms, threads * run))

    row_threads = min(THREADS // threads, floor_power_of_two(problem.outputs))
    # Further rows reuse the vectors' loads, and keep 64 bytes a thread in flight.
    wanted = max(min(2, problem.vectors), 64 // (loads * run * problem.a_dtype.itemsize))
    spare = rows // (4 * row_threads * target_chip().multiprocessors)
    room = 64 // (problem.vectors * run)
    repeats = max(1, min(wanted, spare, room, 8, problem.outputs // row_threads))
    product = ScalarProduct(False, *deal_matrix(row_threads, threads, run))
    held = loads * ceil_div(run * problem.a_dtype.itemsize, 4) * (repeats + problem.vectors)
    registers = held + problem.vectors * repeats * run
    return _share_terms(
        problem, Plan(product, row_threads * repeats, threads * run * loads), registers
    )


def _down_columns(problem: Problem) -> Plan:
    """A tile is 256 bytes wide, or narrower where that would leave the chip idle."""
    itemsize = problem.a_dtype.itemsize
    # Mosaic sums across warps at most four float32 at a time.
    run = min(4, widest_run(problem.outputs, problem.a_dtype))
    width = min(256 // itemsize, floor_power_of_two(problem.outputs))
    narrowest = (128 if problem.size_in_bytes > 2**20 else 32) // itemsize
    while (
        width > narrowest
        and problem.matrices * problem.outputs < target_chip().multiprocessors * width
    ):
        width //= 2
    threads = min(LANES, width // run)
    row_threads = min(THREADS // threads, floor_power_of_two(problem.terms))
    repeats = width // (threads * run)
    loads = max(4, 32 // max(2, repeats, problem.vectors))
    step_terms = row_threads * min(loads, _most_rows(problem) // row_threads)
    product = ScalarProduct(True, *deal_matrix(row_threads, threads, run))
    held = loads * (repeats * ceil_div(run * itemsize, 4) + problem.vectors)
    registers = held + problem.vectors * repeats * run
    return _share_terms(problem, Plan(product, width, step_terms), registers)


def _in_registers(problem: Problem) -> Plan | None:
    lanes = min(GROUPS, floor_power_of_two(problem.vectors))
    if problem.transposed:
        run = widest_run(problem.outputs, problem.a_dtype)
        tile = TensorCoreTile(
            True, lanes, run, TERMS_PER_LANE, math.gcd(problem.terms, TERMS_PER_LANE)
        )
        tile_outputs, granules = (
            tile.outputs.granule,
            min(4, _most_rows(problem) // tile.terms.granule),
        )
    else:
        run = widest_run(problem.terms, problem.a_dtype)
        tile = TensorCoreTile(False, lanes, 1, max(run, TERMS_PER_LANE), run)
        # Eight whole rows in one step took 40.0 us where tiles of 16 rows took 41.5.
        granules = min(
            32 * run // tile.term_run // ceil_div(problem.vectors, GROUPS),
            ceil_div(problem.terms, tile.terms.granule),
        )
        spare = problem.matrices * problem.outputs // (4 * GROUPS * target_chip().multiprocessors)
        tile_outputs = GROUPS * max(1, min(16 // granules, spare, 4, problem.outputs // GROUPS))
    if problem.vectors == 1 or problem.outputs < tile_outputs or problem.terms < tile.terms.granule:
        return None
    return _share_terms(
        problem, Plan(RegisterProduct(tile), tile_outputs, granules * tile.terms.granule), 128
    )


def _pipelined(problem: Problem) -> Plan | None:
    rows, columns = in_matrix_order(problem.transposed, problem.outputs, problem.terms)
    tile_rows, tile_columns = pipelined_product.SHARED_TILE
    tile_outputs, multiprocessors = pipelined_product.TILE_OUTPUTS, target_chip().multiprocessors
    fits = (
        rows % tile_rows == columns % tile_columns == problem.terms % tile_columns == 0
        and (problem.vectors <= tile_rows or problem.vectors % tile_rows == 0)
        and problem.outputs >= tile_outputs
        and problem.batch_rank <= 1
    )
    walks_far = (
        problem.terms >= 1024
        if problem.transposed
        else problem.terms > 4096 and problem.vectors > 1
    )
    if not (fits and walks_far and problem.size_in_bytes >= 2**16 * multiprocessors):
        return None

    step_terms = 256
    tiles, steps = (
        problem.matrices * ceil_div(problem.outputs, tile_outputs),
        ceil_div(problem.terms, step_terms),
    )
    sizes = range(1, min(LARGEST_TEAM, steps) + 1)
    team_size = max((size for size in sizes if tiles <= fitting_teams(size)), default=1)
    team_size = max(team_size, min(LARGEST_TEAM, ceil_div(steps, MOST_STEPS)))
    if steps > team_size * MOST_STEPS or 2 * tiles * team_size < multiprocessors:
        return None
    stages = 4 if tiles * team_size <= multiprocessors else 2
    return Plan(PipelinedProduct(problem.transposed, stages), tile_outputs, step_terms, team_size)


def _most_rows(problem: Problem) -> int:
    """Offsets within a tile are 32-bit."""
    return max(THREADS, (INT32_LIMIT - 1) // problem.outputs)


def _share_terms(problem: Problem, alone: Plan, tile_registers: int) -> Plan:
    """Picks the team size and the splits by a model of waves of blocks.

    A wave that is too thin to saturate the memory is bound by latency, so blocks should either
    all be resident at once, or be short.
    """
    tiles = problem.matrices * ceil_div(problem.outputs, alone.tile_outputs)
    steps = max(1, problem.terms // alone.step_terms)
    registers = tile_registers + 40
    bytes_per_microsecond = BYTES_PER_MICROSECOND_EACH * target_chip().multiprocessors
    step_bytes = alone.tile_outputs * alone.step_terms * problem.a_dtype.itemsize

    def microseconds(sharing: tuple[int, int]) -> float:
        team_size, splits = sharing
        own_steps = ceil_div(steps, team_size * splits)
        resident = resident_teams(registers, team_size)
        waves, rest = divmod(tiles * splits, resident)

        def wave(teams: int) -> float:
            streaming = teams * steps / splits * step_bytes / bytes_per_microsecond
            return (
                max(streaming, own_steps * STEP_MICROSECONDS) + (team_size > 1) * TEAM_MICROSECONDS
            )

        partial_bytes = 8 * splits * problem.matrices * problem.vectors * problem.outputs
        second_launch = LAUNCH_MICROSECONDS + partial_bytes / bytes_per_microsecond
        return waves * wave(resident) + (rest > 0) * wave(rest) + (splits > 1) * second_launch

    splits = {resident_teams(registers) // tiles, ceil_div(steps, MOST_STEPS), ceil_div(steps, 4)}
    candidates = [(size, 1) for size in range(1, LARGEST_TEAM + 1)]
    candidates += [(1, min(count, steps)) for count in sorted(splits) if count > 1]
    team_size, chosen_splits = min(
        (each for each in candidates if math.prod(each) <= steps <= math.prod(each) * MOST_STEPS),
        key=microseconds,
    )
    return dataclasses.replace(alone, team_size=team_size, splits=chosen_splits)
