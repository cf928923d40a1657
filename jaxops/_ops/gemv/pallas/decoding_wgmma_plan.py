"""When to use the `wgmma` mainloop that decodes its weights, and its pipeline."""

import dataclasses
import math

import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.mosaic.occupancy import blocks_per_multiprocessor
from jaxops._core.mosaic.plans import LaunchConfig
from jaxops._core.mosaic.split_k import MOST_STEPS, SplitK
from jaxops._core.mosaic.warpgroup_mma import INSTRUCTION_OUTPUTS, INSTRUCTION_TERMS, PANEL_TERMS
from jaxops._core.shapes import ceil_div, floor_power_of_two
from jaxops._ops.gemv.pallas import decoding_wgmma
from jaxops._ops.gemv.pallas.decoding_wgmma import LONGEST_CHAIN, DecodingWgmmaMainloop
from jaxops._ops.gemv.pallas.mainloop import Scaling, Schedule
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.signature import MOST_VECTORS

# A thread has no registers for the sums of more.
MOST_WGMMA_VECTORS = 128
# One block decodes while the other's products run. One block of twice the outputs was 20% slower.
_RESIDENT_BLOCKS = 2
_MOST_STAGES = 3
_LONGEST_STEP = 512
# A split of fewer steps than this does not pay for the second launch.
_FEWEST_STEPS = 4


def most_wgmma_vectors(problem: Problem, chip: Chip) -> int:
    """Those of one pass, or none if the mainloop cannot serve the matrix."""
    _, scaling = _chains(problem)
    if not decoding_wgmma.can_serve(problem, chip):
        return 0
    if decoding_wgmma.part_count(problem, scaling) == 1:
        return MOST_WGMMA_VECTORS
    # Each part has sums of its own, and needs the range of bfloat16.
    return MOST_WGMMA_VECTORS // 2 if problem.x_dtype == jnp.bfloat16 else 0


def _chains(problem: Problem) -> tuple[int, Scaling]:
    """The terms of a chain, and what takes the scales."""
    longest = min(floor_power_of_two(problem.terms), LONGEST_CHAIN)
    if not problem.scales_vary_with_terms or problem.has_exact_scaled_values:
        return longest, Scaling.VALUES
    if (sharing := math.gcd(longest, problem.block_terms)) >= INSTRUCTION_TERMS:
        return sharing, Scaling.SUMS
    # Longer chains would leave no registers for the parts.
    return min(longest, PANEL_TERMS), Scaling.VALUES


def plan_decoding_wgmma(problem: Problem, chip: Chip) -> Schedule | None:
    if not MOST_VECTORS < problem.vectors <= most_wgmma_vectors(problem, chip):
        return None
    chain_terms, scaling = _chains(problem)
    # Then the L2 cache limits it, and the resident blocks should share their copies of the vectors.
    # That took fp8 from 48 to 44 us, but int4 from 36 to 43.
    is_bound_by_l2 = 2 * problem.vectors > MOST_WGMMA_VECTORS and problem.per_word == 1
    mainloop = DecodingWgmmaMainloop(problem.transposed, 2, chain_terms, scaling, is_bound_by_l2)

    def fits(stages: int, step_terms: int) -> bool:
        staged = dataclasses.replace(mainloop, stages=stages)
        scratch = staged.scratch_bytes(problem, INSTRUCTION_OUTPUTS, step_terms)
        size = LaunchConfig((1,), scratch_bytes=scratch).shared_memory_bytes
        return blocks_per_multiprocessor(chip, 1, size) >= _RESIDENT_BLOCKS

    step_terms = mainloop.term_span
    longest = max(LONGEST_CHAIN, min(_LONGEST_STEP, problem.terms // _FEWEST_STEPS))
    if decoding_wgmma.part_count(problem, scaling) > 1:
        longest = LONGEST_CHAIN
    while 2 * step_terms <= min(longest, problem.terms) and fits(2, 2 * step_terms):
        step_terms *= 2
    if fits(_MOST_STAGES, step_terms):
        mainloop = dataclasses.replace(mainloop, stages=_MOST_STAGES)
    steps = ceil_div(problem.terms, step_terms)
    tiles = problem.matrices * ceil_div(problem.outputs, INSTRUCTION_OUTPUTS)
    filling = min(_RESIDENT_BLOCKS * chip.multiprocessors // tiles, steps // _FEWEST_STEPS)
    splits = max(filling, ceil_div(steps, MOST_STEPS))
    return Schedule(mainloop, INSTRUCTION_OUTPUTS, SplitK(step_terms, splits=splits))
