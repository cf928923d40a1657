"""The steps and the stages of the `mma.sync` mainloop's pipeline, for a given tile."""

import dataclasses
import math

from jaxops._core.chip import Chip
from jaxops._core.mosaic.occupancy import blocks_per_multiprocessor
from jaxops._core.mosaic.plans import ALLOCATION_BYTES, LaunchConfig
from jaxops._core.mosaic.split_k import OTHER_REGISTERS
from jaxops._core.mosaic.tensor_core import GROUPS
from jaxops._core.shapes import floor_power_of_two, round_up
from jaxops._ops.gemv.pallas import mma
from jaxops._ops.gemv.pallas.mainloop import Scaling
from jaxops._ops.gemv.pallas.mma import MmaMainloop
from jaxops._ops.gemv.pallas.pipeline import Pipeline
from jaxops._ops.gemv.pallas.problem import Problem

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
# The spans of all rows that one trip of an unrolled loop may take. More would spill registers.
_MOST_UNROLLED_ROW_SPANS = 128


@dataclasses.dataclass(frozen=True)
class Tiling:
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
        own = self.mainloop.scratch_bytes(self.problem, self.outputs, self.step_terms)
        return own + self.problem.resident_bytes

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


def plan_steps(problem: Problem, chip: Chip, mainloop: MmaMainloop, outputs: int) -> Tiling:
    is_staged, span = Pipeline.can_stream(problem), mainloop.term_span
    mainloop = dataclasses.replace(mainloop, stages=2)
    step = _COLUMN_STEP if problem.transposed else _ROW_STEP // problem.a_dtype.itemsize
    step = max(span, min(step, floor_power_of_two(problem.terms)))
    tiling = Tiling(problem, chip, mainloop, outputs, step)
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


def with_even_waves(tiling: Tiling) -> Tiling:
    """Fewer resident blocks can fill the last wave better. Spare shared memory enforces that."""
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


def unrolled(tiling: Tiling) -> Tiling:
    """For a block that takes all the steps. Two blocks have registers to spare for unrolling.

    That pays where decoding bounds the kernel: 16 vectors on int4 took 14.9 us in place of 16.2.
    """
    problem, mainloop, steps = tiling.problem, tiling.mainloop, math.ceil(tiling.steps)
    is_light = not problem.transposed and not mma.needs_tf32(problem, mainloop.scaling)
    if not (problem.per_word > 1 and is_light and tiling.blocks <= 2):
        return tiling
    row_spans = tiling.outputs * tiling.step_terms // mainloop.term_span
    unroll = math.gcd(steps, max(1, _MOST_UNROLLED_ROW_SPANS // row_spans))
    return dataclasses.replace(tiling, mainloop=dataclasses.replace(mainloop, unroll=unroll))
