"""Split-K: several blocks share the terms of one tile of sums.

The terms are cut into steps, which the blocks take in turn. The blocks of a cluster add up their
sums in shared memory. Those of several clusters, the splits, are added up by a second launch.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.occupancy import blocks_per_multiprocessor, resident_clusters
from jaxops._core.mosaic.plans import LaunchConfig, cluster_buffer_bytes, require
from jaxops._core.mosaic.ptx import rolled_loop
from jaxops._core.mosaic.tiling import Index, Window, strided_count
from jaxops._core.shapes import ceil_div

# A block adds its steps in one float32 chain, and a longer one would break gemv's error bound.
MOST_STEPS = 32

# The model of time, measured on an H100. Only the ratios matter.
_BYTES_PER_MICROSECOND_PER_MULTIPROCESSOR = 24_000
_STEP_MICROSECONDS = 0.8
_STEP_BYTES = 2**14
_CLUSTER_MICROSECONDS = 0.5
_LAUNCH_MICROSECONDS = 1.8
# What a thread needs beside its tile, for addresses and counters.
OTHER_REGISTERS = 40
# A cluster's buffers must leave room in shared memory for this many blocks.
_FEWEST_RESIDENT_BLOCKS = 3
# Blocks this short end together, however many waves they make.
_SHORT_BLOCK_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Reduction:
    """For each of `matrices` and `vectors`, `outputs` sums of `terms` terms.

    A matrix is `[outputs, terms]`, or the other way round when `transposed`.
    """

    matrices: int
    vectors: int
    outputs: int
    terms: int
    transposed: bool
    a_dtype: DType

    @property
    def size_in_bytes(self) -> int:
        return self.bytes_of(self.matrices * self.outputs * self.terms)

    @property
    def row_bytes(self) -> int:
        return self.bytes_of(self.outputs if self.transposed else self.terms)

    def bytes_of(self, elements: int) -> int:
        return elements * jax.dtypes.itemsize_bits(self.a_dtype) // 8


class Steps(NamedTuple):
    """The steps of one block, the `worker`. The last step of all may be a short one."""

    terms: int
    size: int
    worker: Index
    workers: int
    part_size: int | None = None
    """Makes each step a loop over parts of this size, which needs fewer registers."""

    @property
    def whole_count(self) -> Index:
        return strided_count(self.terms // self.size, self.worker, self.workers)

    @property
    def total_count(self) -> Index:
        """With the short step, if it is this worker's."""
        return strided_count(ceil_div(self.terms, self.size), self.worker, self.workers)

    def whole(self, own_step: Index) -> Window:
        return Window((self.worker + own_step * self.workers) * self.size, self.size)

    @property
    def short(self) -> Window:
        return Window(self.terms - self.terms % self.size, self.terms % self.size)

    @property
    def takes_short(self) -> bool | jax.Array:
        return self.worker == self.terms // self.size % self.workers

    def add_up(self, step: Callable[[Window], jax.Array], zeros: jax.Array) -> jax.Array:
        """The sum of `step` over this worker's steps, in the layout of `zeros`."""

        def add(window: Window, sums: jax.Array) -> jax.Array:
            if (size := self.part_size) is None:
                return sums + step(window)
            whole, rest = divmod(window.size, size)

            def add_part(part: Index, total: jax.Array) -> jax.Array:
                return total + step(Window(window.start + part * size, size))

            total = rolled_loop(whole, add_part, zeros) if whole else zeros
            if rest:
                total += step(Window(window.start + whole * size, rest))
            return sums + total

        def add_whole(own_step: Index, sums: jax.Array) -> jax.Array:
            return add(self.whole(own_step), sums)

        def add_short(sums: jax.Array) -> jax.Array:
            return add(self.short, sums)

        sums = zeros
        if self.terms >= self.size:
            sums = lax.fori_loop(0, self.whole_count, add_whole, sums)
        if not self.short.size:
            return sums
        if self.workers == 1:
            return add_short(sums)
        return lax.cond(self.takes_short, add_short, lambda sums: sums, sums)


@dataclasses.dataclass(frozen=True)
class SplitK:
    step_terms: int
    cluster_size: int = 1
    splits: int = 1

    @property
    def workers(self) -> int:
        return self.cluster_size * self.splits

    def steps(self, terms: int, split: Index, rank: Index) -> Steps:
        return Steps(terms, self.step_terms, split * self.cluster_size + rank, self.workers)

    def check(self, terms: int, span: int) -> None:
        """`span` is the fewest terms that a block can load."""
        require(span <= terms and self.step_terms % span == 0, f"steps are whole spans of {span}")
        require(self.workers <= ceil_div(terms, self.step_terms), "every block has a step")
        require(
            terms // self.step_terms <= self.workers * MOST_STEPS,
            f"no block takes more than {MOST_STEPS} whole steps",
        )


def plan_split_k(
    problem: Reduction,
    chip: Chip,
    tile_outputs: int,
    step_terms: int,
    tile_registers: int,
    scratch_bytes: int = 0,
    stages: int = 0,
) -> SplitK:
    """Picks the cluster size and the splits by a model of waves of blocks.

    A wave that is too thin to saturate the memory is bound by latency, so blocks should either
    all be resident at once, or be short.
    """
    tiles = problem.matrices * ceil_div(problem.outputs, tile_outputs)
    steps = max(1, problem.terms // step_terms)
    bandwidth = _BYTES_PER_MICROSECOND_PER_MULTIPROCESSOR * chip.multiprocessors
    step_bytes = problem.bytes_of(tile_outputs * step_terms)
    # Large steps take longer, and so do those made of two-byte loads.
    step_latency = _STEP_MICROSECONDS * max(1, step_bytes / _STEP_BYTES)
    step_latency *= 2 if problem.row_bytes % 4 else 1
    # A pipeline hides some of that, but each wave must fill it and drain it.
    filling = 2 * step_latency if stages else 0
    step_latency /= max(1, stages - 1)

    def shared_memory_bytes(cluster_size: int) -> int:
        sums = (problem.vectors, tile_outputs)
        return LaunchConfig((tiles,), cluster_size, sums, scratch_bytes).shared_memory_bytes

    def most_resident(cluster_size: int) -> int:
        # The buffers of a cluster alone leave room for enough blocks.
        size = shared_memory_bytes(cluster_size) if scratch_bytes else 0
        blocks = blocks_per_multiprocessor(chip, tile_registers + OTHER_REGISTERS, size)
        return resident_clusters(chip, cluster_size, blocks)

    def microseconds(each: SplitK) -> float:
        def wave(clusters: int) -> float:
            streaming = clusters * steps / each.splits * step_bytes / bandwidth
            waiting = ceil_div(steps, each.workers) * step_latency
            exchange = _CLUSTER_MICROSECONDS if each.cluster_size > 1 else 0
            # The two limits overlap, but not fully when they are close.
            return (streaming**3 + waiting**3) ** (1 / 3) + exchange + filling

        resident = most_resident(each.cluster_size)
        waves, rest = divmod(tiles * each.splits, resident)
        total = waves * wave(resident) + (wave(rest) if rest else 0)
        if each.splits == 1:
            return total
        # Each float32 partial sum is written and read again.
        partials = math.prod((each.splits, problem.matrices, problem.vectors, problem.outputs))
        return total + (_LAUNCH_MICROSECONDS + 8 * partials / bandwidth)

    def leaves_room(cluster_size: int) -> bool:
        buffers = cluster_buffer_bytes(cluster_size, (problem.vectors, tile_outputs))
        # Whole spans of the vectors can make the buffers twice as large.
        most = shared_memory_bytes(cluster_size) + buffers
        return max(most, _FEWEST_RESIDENT_BLOCKS * buffers) <= chip.shared_memory_bytes

    cluster_sizes = filter(leaves_room, range(1, chip.largest_cluster + 1))
    one_wave = most_resident(1) // tiles
    splits = sorted({one_wave, ceil_div(steps, MOST_STEPS), ceil_div(steps, _SHORT_BLOCK_STEPS)})
    candidates = [
        *(SplitK(step_terms, cluster_size=size) for size in cluster_sizes),
        *(SplitK(step_terms, splits=min(count, steps)) for count in splits if count > 1),
    ]
    valid = (each for each in candidates if each.workers <= steps <= each.workers * MOST_STEPS)
    return min(valid, key=microseconds)
