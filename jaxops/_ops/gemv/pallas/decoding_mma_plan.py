"""Tile sizes for the `mma.sync` mainloop with the matrix as its left operand."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.mosaic.occupancy import blocks_per_multiprocessor
from jaxops._core.mosaic.plans import ALLOCATION_BYTES, LaunchConfig
from jaxops._core.mosaic.split_k import MOST_STEPS, OTHER_REGISTERS, SplitK, plan_split_k
from jaxops._core.mosaic.tensor_core import (
    GROUPS,
    LANES_PER_GROUP,
    TERMS_PER_INSTRUCTION,
    TensorCoreTile,
)
from jaxops._core.mosaic.threads import VECTOR_BYTES, WARPS, widest_vector
from jaxops._core.shapes import floor_power_of_two, round_up
from jaxops._ops.gemv.pallas import mma
from jaxops._ops.gemv.pallas.mainloop import Scaling, Schedule
from jaxops._ops.gemv.pallas.mma import MmaMainloop
from jaxops._ops.gemv.pallas.pipeline import Pipeline
from jaxops._ops.gemv.pallas.problem import Problem

_FEWEST_OUTPUTS, _MOST_OUTPUTS = 2 * GROUPS, 8 * GROUPS
# Low tiles spread the decoding evenly, and tall ones copy the vectors less often. They balance at
# about this many outputs for each byte that the vectors have in a term.
_OUTPUTS_PER_VECTOR_BYTE = 3
# With fewer blocks than this, a multiprocessor idles while one waits.
_FEWEST_BLOCKS_PER_MULTIPROCESSOR = 1.5
# Less than this on its way to a multiprocessor leaves the memory idle. Much more arrives all at
# once, and is then still to be decoded: int4 took 12.5 us with 28 KB, and 13.9 with 56.
_BYTES_IN_FLIGHT = 24 * 2**10
# A step along rows has this many terms, or as many bytes.
_ROW_STEP = 512
# Each step costs a barrier, so beyond this many they are made twice as long.
_MANY_STEPS = 12
_COLUMN_STEP = 128
_MOST_STAGES = 3
# Among more waves than this, the last one hardly counts.
_MANY_WAVES = 4


def plan_decoding_mma(problem: Problem, chip: Chip, vector_lanes: int) -> Schedule | None:
    if problem.transposed:
        fragments = _down_columns(problem, vector_lanes)
        # A row of the tile should fill the 64 bytes that the memory reads at once.
        wide = fragments.outputs.span * (2 if problem.per_word > 1 else 1)
        outputs = max(_FEWEST_OUTPUTS, min(wide, floor_power_of_two(problem.outputs)))
    else:
        fragments = _along_rows(problem, vector_lanes)
        outputs = _tile_rows(problem, chip, fragments)
    if (
        not fragments.outputs.span <= outputs <= problem.outputs
        or problem.terms < fragments.terms.span
    ):
        return None
    tiling = _tiling(problem, chip, fragments, outputs)
    can_grow = not problem.transposed and 2 * outputs <= min(_MOST_OUTPUTS, problem.outputs)
    if tiling.mainloop.stages and tiling.has_thin_last_wave and can_grow:
        taller = _tiling(problem, chip, fragments, 2 * outputs)
        tiling = tiling if taller.has_thin_last_wave else taller
    mainloop, outputs, step_terms = tiling.mainloop, tiling.outputs, tiling.step_terms
    is_spread = tiling.blocks >= _FEWEST_BLOCKS_PER_MULTIPROCESSOR
    if mainloop.stages and is_spread and tiling.steps <= MOST_STEPS:
        return Schedule(_with_even_waves(tiling).mainloop, outputs, SplitK(step_terms))
    resources = tiling.tile_registers, tiling.scratch_bytes, mainloop.stages
    return Schedule(mainloop, outputs, plan_split_k(problem, chip, outputs, step_terms, *resources))


@dataclasses.dataclass(frozen=True)
class _Tiling:
    problem: Problem
    chip: Chip
    mainloop: MmaMainloop
    outputs: int
    step_terms: int

    @property
    def blocks(self) -> float:
        """For each multiprocessor."""
        return self.problem.all_outputs / self.outputs / self.chip.multiprocessors

    @property
    def steps(self) -> float:
        return self.problem.terms / self.step_terms

    @property
    def step_bytes_per_multiprocessor(self) -> float:
        return self.blocks * self.problem.bytes_of(self.outputs * self.step_terms)

    @property
    def scratch_bytes(self) -> int:
        return self.mainloop.scratch_bytes(self.problem, self.outputs, self.step_terms)

    @property
    def tile_registers(self) -> int:
        """By a fit to the compiler's reports."""
        mainloop = self.mainloop
        has_many_scales = mainloop.scaling is Scaling.SUMS and self.step_terms > mainloop.term_span
        is_heavy = self.problem.vectors > GROUPS or mma.needs_tf32(self.problem, mainloop.scaling)
        return self.outputs * 7 // 4 + 16 * has_many_scales + 32 * (is_heavy or not mainloop.stages)

    @property
    def resident_blocks(self) -> int:
        size = LaunchConfig((1,), scratch_bytes=self.scratch_bytes).shared_memory_bytes
        return blocks_per_multiprocessor(self.chip, self.tile_registers + OTHER_REGISTERS, size)

    @property
    def has_thin_last_wave(self) -> bool:
        """Its few blocks wait for each step in turn, which cost up to 30%."""
        return 1 < self.blocks / self.resident_blocks < 1.5


def _tiling(problem: Problem, chip: Chip, fragments: TensorCoreTile, outputs: int) -> _Tiling:
    is_staged, span = Pipeline.can_stream(problem), fragments.terms.span
    mainloop = MmaMainloop(fragments, _scaling(problem, fragments, outputs), 2 * is_staged)
    step = _COLUMN_STEP if problem.transposed else _ROW_STEP // problem.a_dtype.itemsize
    step = max(span, min(step, floor_power_of_two(problem.terms)))
    tiling = _Tiling(problem, chip, mainloop, outputs, step)
    if not is_staged or problem.terms == step:
        return dataclasses.replace(tiling, mainloop=dataclasses.replace(mainloop, stages=0))

    is_starved = 2 * tiling.step_bytes_per_multiprocessor < _BYTES_IN_FLIGHT
    has_short_rows = problem.per_word > 1 and not problem.transposed
    if has_short_rows and tiling.steps > (_MOST_STAGES if is_starved else _MANY_STEPS):
        tiling = dataclasses.replace(tiling, step_terms=2 * step)
    # The tiles should all be resident, or else enough of them to cover for one another.
    wanted = min(4, max(2, math.ceil(tiling.blocks)))
    while tiling.step_terms > span and wanted * tiling.scratch_bytes > chip.shared_memory_bytes:
        tiling = dataclasses.replace(tiling, step_terms=tiling.step_terms // 2)
    deeper = dataclasses.replace(
        tiling, mainloop=dataclasses.replace(mainloop, stages=_MOST_STAGES)
    )
    is_starved = tiling.step_bytes_per_multiprocessor < _BYTES_IN_FLIGHT
    return deeper if is_starved and deeper.resident_blocks >= tiling.blocks else tiling


def _with_even_waves(tiling: _Tiling) -> _Tiling:
    """Fewer resident blocks can fill the last wave better. Spare shared memory holds them to that."""
    most = tiling.resident_blocks
    if not (tiling.mainloop.stages and 1 < tiling.blocks / most < _MANY_WAVES):
        return tiling
    counts = range(most, max(2, most * 2 // 3 - 1), -1)
    count = min(counts, key=lambda each: each * math.ceil(tiling.blocks / each), default=most)
    too_much = tiling.chip.shared_memory_bytes // (count + 1) - tiling.scratch_bytes
    spare = max(0, round_up(too_much + 1, ALLOCATION_BYTES))
    return dataclasses.replace(
        tiling, mainloop=dataclasses.replace(tiling.mainloop, spare_bytes=spare)
    )


def _along_rows(problem: Problem, vector_lanes: int) -> TensorCoreTile:
    """A lane loads 16 bytes at once, or fewer if its warp's terms then share a scale."""
    widest = VECTOR_BYTES * 8 // jax.dtypes.itemsize_bits(problem.a_dtype)
    filling = floor_power_of_two(problem.terms // (WARPS * LANES_PER_GROUP))
    width, fewest = (
        math.gcd(problem.terms, widest, filling),
        max(TERMS_PER_INSTRUCTION, problem.per_word),
    )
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
