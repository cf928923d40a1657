"""When to use the `mma.sync` mainloop, and its tile sizes."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.dtypes import FP8S
from jaxops._core.formats import FORMATS
from jaxops._core.mosaic.split_k import plan_split_k
from jaxops._core.mosaic.tensor_core import (
    GROUPS,
    LANES_PER_GROUP,
    TERMS_PER_INSTRUCTION,
    TensorCoreTile,
)
from jaxops._core.mosaic.threads import VECTOR_BYTES, WARPS, widest_vector
from jaxops._core.shapes import ceil_div, floor_power_of_two
from jaxops._ops.gemv.pallas import mma
from jaxops._ops.gemv.pallas.mainloop import Schedule
from jaxops._ops.gemv.pallas.problem import Problem

# Rows of odd length are loaded one element at a time, which neighbouring threads do better. The
# tensor cores make up for that only with more vectors than this.
_MOST_FMA_VECTORS_ON_ODD_ROWS = 4
# A tile of 16-bit values fills about this many of a thread's registers.
_TILE_REGISTERS = 128
# Along rows, a thread takes at most this many spans a step, over all its rows.
_MOST_THREAD_SPANS = 16
# For integers and e2m1: the registers that decoding takes, beside four for each load, and the
# blocks that each multiprocessor must still get for threads to take further rows.
_DECODING_REGISTERS = 24
_DECODED_BLOCKS = 3


class _Tiling(NamedTuple):
    fragments: TensorCoreTile
    outputs: int
    step_spans: int
    registers: int
    cluster_registers: int = 0


class _RowRule(NamedTuple):
    loads: int
    """Those of one row, that a thread makes in a step."""
    most_rows: int
    """Those of one thread."""
    wanted_blocks: int
    """Threads take further rows only while each multiprocessor still gets this many blocks."""


# By whether the matrix is fp8, and whether a thread holds two vectors. Eight whole 16-bit rows in
# one step took 40.0 us where tiles of 16 rows took 41.5. Fp8 is bound by its conversions, and gains
# more from many small resident blocks.
_ROW_RULES = {
    (False, False): _RowRule(loads=32, most_rows=4, wanted_blocks=4),
    (False, True): _RowRule(loads=16, most_rows=4, wanted_blocks=4),
    (True, False): _RowRule(loads=2, most_rows=2, wanted_blocks=1),
    (True, True): _RowRule(loads=2, most_rows=4, wanted_blocks=1),
}


def plan_mma(problem: Problem, chip: Chip) -> Schedule | None:
    has_odd_rows = not problem.transposed and problem.terms % 2 and not problem.is_narrow
    most_for_fma = _MOST_FMA_VECTORS_ON_ODD_ROWS if has_odd_rows else 1
    # Decoding two values at a time pays even for one vector.
    decodes_pairs = problem.is_narrow and problem.a_dtype not in FP8S and not problem.transposed
    if problem.vectors <= most_for_fma and not decodes_pairs:
        return None
    if not mma.has_exact_products(problem):
        return None
    lanes = min(GROUPS, floor_power_of_two(problem.vectors))
    if problem.transposed:
        tiling = _down_columns(problem, lanes)
    else:
        tiling = (_along_decoded_rows if decodes_pairs else _along_rows)(problem, chip, lanes)
    fragments, span = tiling.fragments, tiling.fragments.terms.span
    if problem.outputs < tiling.outputs or problem.terms < span:
        return None
    scales_sums = problem.scales_vary_with_terms and mma.warps_share_scales(problem, fragments)
    if problem.scales_vary_with_terms and not (scales_sums or mma.holds_scaled_values(problem)):
        return None
    split_k = plan_split_k(
        problem,
        chip,
        tiling.outputs,
        tiling.step_spans * span,
        tiling.registers,
        tiling.cluster_registers,
    )
    return Schedule(mma.MmaMainloop(fragments, scales_sums), tiling.outputs, split_k)


def _down_columns(problem: Problem, vector_lanes: int) -> _Tiling:
    # A scale is applied once a span, so longer spans apply fewer.
    terms_per_lane = TERMS_PER_INSTRUCTION * (4 if problem.scales_vary_with_terms else 1)
    fragments = TensorCoreTile(
        transposed=True,
        vector_lanes=vector_lanes,
        # More outputs than these would leave no registers for their sums.
        outputs_per_lane=min(8, widest_vector(problem.outputs, problem.a_dtype)),
        terms_per_lane=terms_per_lane,
        terms_per_load=math.gcd(problem.terms, terms_per_lane),
    )
    # With eight outputs a lane, a thread has 256 bytes in flight.
    loads = 32 // problem.a_dtype.itemsize
    return _Tiling(fragments, fragments.outputs.span, loads // terms_per_lane, _TILE_REGISTERS)


def _along_decoded_rows(problem: Problem, chip: Chip, vector_lanes: int) -> _Tiling:
    """A lane loads 16 bytes at once, or fewer if its warp's terms then share a scale."""
    widest = VECTOR_BYTES * 8 // FORMATS[problem.a_dtype].bits
    width = math.gcd(
        problem.terms, widest, floor_power_of_two(problem.terms // (WARPS * LANES_PER_GROUP))
    )
    if problem.scales_vary_with_terms and not mma.holds_scaled_values(problem):
        width = math.gcd(width, math.gcd(problem.block_terms, problem.terms) // LANES_PER_GROUP)
    lane_terms = max(width, TERMS_PER_INSTRUCTION, problem.per_word)
    register_terms = (
        problem.per_word if problem.per_word > 1 else math.gcd(lane_terms, problem.terms)
    )
    fragments = TensorCoreTile(
        False, vector_lanes, 1, lane_terms, register_terms, matrix_is_left=True
    )
    # Each row that a thread takes reuses its loads of the vectors.
    is_tall = problem.all_outputs >= 4 * GROUPS * _DECODED_BLOCKS * chip.multiprocessors
    # Decoding bounds these kernels, so short steps win: more blocks are resident to hide it.
    is_e2m1, has_two_vectors = problem.a_dtype == jnp.float4_e2m1fn, problem.vectors > GROUPS
    reuses = is_tall and problem.outputs >= 4 * GROUPS and (has_two_vectors or not is_e2m1)
    rows = 4 if reuses else 2
    wanted_spans = 1 if is_e2m1 or has_two_vectors else 2
    spans = min(wanted_spans, ceil_div(problem.terms, fragments.terms.span))
    return _Tiling(fragments, GROUPS * rows, spans, _DECODING_REGISTERS + 4 * rows * spans)


def _along_rows(problem: Problem, chip: Chip, vector_lanes: int) -> _Tiling:
    width = widest_vector(problem.terms, problem.a_dtype)
    fragments = TensorCoreTile(
        transposed=False,
        vector_lanes=vector_lanes,
        outputs_per_lane=1,
        terms_per_lane=max(width, TERMS_PER_INSTRUCTION),
        terms_per_load=width,
    )
    rule = _ROW_RULES[problem.is_narrow, problem.vectors > GROUPS]
    wanted_spans = max(1, rule.loads * width // fragments.terms_per_lane)
    spans = min(wanted_spans, ceil_div(problem.terms, fragments.terms.span))
    wanted_tiles = rule.wanted_blocks * chip.multiprocessors
    filling = floor_power_of_two(problem.all_outputs // (GROUPS * wanted_tiles))
    rows = min(rule.most_rows, filling, _MOST_THREAD_SPANS // spans, problem.outputs // GROUPS)
    outputs = GROUPS * max(1, rows)
    if not problem.is_narrow:
        return _Tiling(fragments, outputs, spans, _TILE_REGISTERS)
    # Two 16-byte loads of fp8 widen to 16 registers for each row of a thread. With two rows that
    # leaves none to spare, and in a cluster the second try after an overflow takes up to eight.
    is_tight = outputs == 2 * GROUPS and problem.unscaled_sums_can_overflow
    return _Tiling(fragments, outputs, spans, 2 * outputs, cluster_registers=8 if is_tight else 0)
