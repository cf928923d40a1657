"""When to use the `mma.sync` mainloop, and its tile sizes."""

import math

from jaxops._core.chip import Chip
from jaxops._core.mosaic.split_k import plan_split_k
from jaxops._core.mosaic.tensor_core import GROUPS, TERMS_PER_INSTRUCTION, TensorCoreTile
from jaxops._core.mosaic.threads import widest_vector
from jaxops._core.shapes import ceil_div, floor_power_of_two
from jaxops._ops.gemv.pallas.decoding_mma_plan import plan_decoding_mma
from jaxops._ops.gemv.pallas.mainloop import Schedule
from jaxops._ops.gemv.pallas.mma import MmaMainloop
from jaxops._ops.gemv.pallas.pipeline import Pipeline
from jaxops._ops.gemv.pallas.problem import Problem

# Rows of odd length are loaded one element at a time, which neighbouring threads do better, and
# plain matrices without exact products must be split. The tensor cores make up for either only with
# more vectors than this.
_MOST_FMA_VECTORS_ON_AWKWARD_MATRICES = 4
# A tile of 16-bit values fills about this many of a thread's registers.
_TILE_REGISTERS = 128
# Along rows, a thread takes at most this many spans a step, over at most this many rows.
_MOST_THREAD_SPANS = 16
_MOST_THREAD_ROWS = 4
# The loads of one row that a thread makes in a step, if it holds one vector. Eight whole
# rows in one step took 40.0 us where tiles of 16 rows took 41.5.
_ROW_LOADS = 32
# Threads take further rows only while each multiprocessor still gets this many blocks.
_WANTED_BLOCKS = 4
# Down columns, with eight outputs a lane, a thread then has 256 bytes in flight.
_COLUMN_SPANS = 4


def plan_mma(problem: Problem, chip: Chip) -> Schedule | None:
    if problem.vectors <= _most_vectors_for_fma(problem):
        return None
    lanes = min(GROUPS, floor_power_of_two(problem.vectors))
    # Through the L1 cache, so many vectors would cost more than the matrix does.
    streams = problem.vectors > GROUPS and problem.is_large(chip) and Pipeline.can_stream(problem)
    streams &= not problem.transposed
    if problem.is_narrow or not problem.has_exact_products or streams:
        return plan_decoding_mma(problem, chip, lanes)
    tiling = _down_columns if problem.transposed else _along_rows
    fragments, outputs, spans = tiling(problem, chip, lanes)
    if problem.outputs < outputs or problem.terms < fragments.terms.span:
        return None
    split_k = plan_split_k(problem, chip, outputs, spans * fragments.terms.span, _TILE_REGISTERS)
    return Schedule(MmaMainloop(fragments), outputs, split_k)


def _most_vectors_for_fma(problem: Problem) -> int:
    if problem.is_narrow:
        # Along rows, decoding four-bit values two at a time pays even for one vector.
        decodes_pairs = problem.per_word > 1 and problem.has_exact_products
        return 0 if decodes_pairs and not problem.transposed else 1
    has_odd_rows = not problem.transposed and problem.terms % 2
    is_awkward = has_odd_rows or not problem.has_exact_products
    return _MOST_FMA_VECTORS_ON_AWKWARD_MATRICES if is_awkward else 1


def _down_columns(problem: Problem, _: Chip, vector_lanes: int) -> tuple[TensorCoreTile, int, int]:
    """The fragments, the outputs of a tile, and the spans of a step."""
    fragments = TensorCoreTile(
        transposed=True,
        vector_lanes=vector_lanes,
        outputs_per_lane=widest_vector(problem.outputs, problem.a_dtype),
        terms_per_lane=TERMS_PER_INSTRUCTION,
        terms_per_load=math.gcd(problem.terms, TERMS_PER_INSTRUCTION),
    )
    return fragments, fragments.outputs.span, _COLUMN_SPANS


def _along_rows(problem: Problem, chip: Chip, vector_lanes: int) -> tuple[TensorCoreTile, int, int]:
    width = widest_vector(problem.terms, problem.a_dtype)
    fragments = TensorCoreTile(
        transposed=False,
        vector_lanes=vector_lanes,
        outputs_per_lane=1,
        terms_per_lane=max(width, TERMS_PER_INSTRUCTION),
        terms_per_load=width,
    )
    loads = _ROW_LOADS // ceil_div(problem.vectors, GROUPS)
    wanted_spans = max(1, loads * width // fragments.terms_per_lane)
    spans = min(wanted_spans, ceil_div(problem.terms, fragments.terms.span))
    wanted_tiles = _WANTED_BLOCKS * chip.multiprocessors
    filling = floor_power_of_two(problem.all_outputs // (GROUPS * wanted_tiles))
    rows = min(_MOST_THREAD_ROWS, filling, _MOST_THREAD_SPANS // spans, problem.outputs // GROUPS)
    return fragments, GROUPS * max(1, rows), spans
