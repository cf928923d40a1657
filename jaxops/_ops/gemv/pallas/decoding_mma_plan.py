"""Tile sizes for the `mma.sync` mainloop with the matrix as its left operand."""

import math

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.mosaic.split_k import MOST_STEPS, SplitK, plan_split_k
from jaxops._core.mosaic.tensor_core import (
    GROUPS,
    LANES_PER_GROUP,
    TERMS_PER_INSTRUCTION,
    TensorCoreTile,
)
from jaxops._core.mosaic.threads import VECTOR_BYTES, WARPS, widest_vector
from jaxops._core.shapes import floor_power_of_two
from jaxops._ops.gemv.pallas import mma
from jaxops._ops.gemv.pallas.mainloop import Scaling, Schedule
from jaxops._ops.gemv.pallas.mma import MmaMainloop
from jaxops._ops.gemv.pallas.mma_pipeline_plan import Tiling, plan_steps, unrolled, with_even_waves
from jaxops._ops.gemv.pallas.pipeline import Pipeline
from jaxops._ops.gemv.pallas.problem import Problem

_FEWEST_OUTPUTS, _MOST_OUTPUTS = 2 * GROUPS, 8 * GROUPS
# Low tiles spread the decoding evenly, and tall ones copy the vectors less often. They balance at
# about this many outputs for each byte that the vectors have in a term.
_OUTPUTS_PER_VECTOR_BYTE = 3
# With fewer blocks than this, a multiprocessor idles while one waits.
_FEWEST_BLOCKS_PER_MULTIPROCESSOR = 1.5


def plan_decoding_mma(problem: Problem, chip: Chip, vector_lanes: int) -> Schedule | None:
    if problem.transposed:
        fragments = _down_columns(problem, vector_lanes)
        # A row of the tile should fill the 64 bytes that the memory reads at once.
        wide = fragments.outputs.span * (2 if problem.per_word > 1 else 1)
        outputs = max(_FEWEST_OUTPUTS, min(wide, floor_power_of_two(problem.outputs)))
    else:
        fragments = _along_rows(problem, vector_lanes)
        outputs = _tile_rows(problem, chip, fragments)
    has_tile = fragments.outputs.span <= outputs <= problem.outputs
    if not has_tile or problem.terms < fragments.terms.span:
        return None

    def tiling_of(outputs: int) -> Tiling:
        mainloop = MmaMainloop(fragments, _scaling(problem, fragments, outputs))
        return plan_steps(problem, chip, mainloop, outputs)

    tiling = tiling_of(outputs)
    can_grow = not problem.transposed and 2 * outputs <= min(_MOST_OUTPUTS, problem.outputs)
    if tiling.mainloop.stages and tiling.has_thin_last_wave and can_grow:
        taller = tiling_of(2 * outputs)
        tiling = tiling if taller.has_thin_last_wave else taller
    mainloop, outputs, step_terms = tiling.mainloop, tiling.outputs, tiling.step_terms
    is_spread = tiling.blocks >= _FEWEST_BLOCKS_PER_MULTIPROCESSOR
    if mainloop.stages and is_spread and tiling.steps <= MOST_STEPS:
        return Schedule(unrolled(with_even_waves(tiling)).mainloop, outputs, SplitK(step_terms))
    resources = tiling.tile_registers, tiling.scratch_bytes, mainloop.stages
    return Schedule(mainloop, outputs, plan_split_k(problem, chip, outputs, step_terms, *resources))


def _along_rows(problem: Problem, vector_lanes: int) -> TensorCoreTile:
    """A lane loads 16 bytes at once, or fewer if its warp's terms then share a scale."""
    widest = VECTOR_BYTES * 8 // jax.dtypes.itemsize_bits(problem.a_dtype)
    filling = floor_power_of_two(problem.terms // (WARPS * LANES_PER_GROUP))
    width = math.gcd(problem.terms, widest, filling)
    fewest = max(TERMS_PER_INSTRUCTION, problem.per_word)
    if problem.scales_vary_with_terms and not problem.has_exact_scaled_values:
        sharing = math.gcd(problem.block_terms, problem.terms, width * LANES_PER_GROUP)
        width = sharing // LANES_PER_GROUP if sharing >= fewest * LANES_PER_GROUP else width
    lane_terms = max(width, fewest)
    load = problem.per_word if problem.per_word > 1 else math.gcd(lane_terms, problem.terms)
    return TensorCoreTile(False, vector_lanes, 1, lane_terms, load, matrix_is_left=True)


def _down_columns(problem: Problem, vector_lanes: int) -> TensorCoreTile:
    # More outputs than these would leave no registers for their sums.
    width = min(8, widest_vector(problem.outputs, problem.a_dtype))
    load = math.gcd(problem.terms, TERMS_PER_INSTRUCTION)
    return TensorCoreTile(
        True, vector_lanes, width, TERMS_PER_INSTRUCTION, load, matrix_is_left=True
    )


def _tile_rows(problem: Problem, chip: Chip, fragments: TensorCoreTile) -> int:
    wanted = _OUTPUTS_PER_VECTOR_BYTE * problem.vectors * problem.x_dtype.itemsize
    filling = problem.all_outputs / (_FEWEST_BLOCKS_PER_MULTIPROCESSOR * chip.multiprocessors)
    if mma.needs_tf32(problem, _scaling(problem, fragments, _FEWEST_OUTPUTS)):
        # Further rows also share the widening and splitting of the vectors.
        wanted, filling = max(wanted, 2 * _FEWEST_OUTPUTS), max(filling, 2 * _FEWEST_OUTPUTS)
    elif problem.a_dtype == jnp.float4_e2m1fn:
        # Its decoding takes half as long again as that of integers.
        wanted //= 2
    # Taller tiles of wide values, or in registers, would need short steps.
    is_compact = problem.is_narrow and Pipeline.can_stream(problem)
    most = _MOST_OUTPUTS if is_compact else 2 * _FEWEST_OUTPUTS
    rows = min(most, wanted, int(filling), problem.outputs)
    return max(_FEWEST_OUTPUTS, floor_power_of_two(rows))


def _scaling(problem: Problem, fragments: TensorCoreTile, tile_outputs: int) -> Scaling:
    """The one with the fewest multiplications."""
    if not problem.scales_vary_with_terms:
        return Scaling.VALUES
    if mma.warps_share_scales(problem, fragments):
        return Scaling.SUMS
    if mma.needs_tf32(problem, Scaling.VALUES) and mma.outputs_share_scales(problem, tile_outputs):
        return Scaling.VECTORS
    return Scaling.VALUES
