"""Products of a matrix tile with up to 16 vectors by `mma.sync`, both in registers.

A sum does not depend on the order of its terms, so the elements that a thread loaded can stand
in any slots of an MMA fragment, provided that the vectors use the same slots. That keeps loads
16 bytes wide and needs no shuffles. Each warp takes its own share of the terms.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith

from jaxops._core.chip import target_chip
from jaxops._core.mosaic import parts
from jaxops._core.mosaic.fragments import as_array, as_words, from_thread_elements, thread_elements
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.threads import WARPS, WIDEST_SUMMED_VECTOR, AxisLayout
from jaxops._core.shapes import Shape

# An m16n8k16 instruction spreads a fragment over 8 groups of 4 lanes, 4 terms a lane.
GROUPS = 8
LANES_PER_GROUP = 4
TERMS_PER_INSTRUCTION = 4
# The tensor cores truncate as they add, so only this many instructions share an accumulator.
CHAINED_INSTRUCTIONS = 8

_MMA = """mma.sync.aligned.m16n8k{terms}.row.col.f32.{dtype}.{dtype}.f32
    {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"""


class WordLayouts(NamedTuple):
    """For four-bit values: layouts with one element for each register of the decoded matrix."""

    words: Layout
    entries: Layout
    """For scales and zero points. In registers of their own, equal ones are converted once."""


@dataclasses.dataclass(frozen=True)
class TensorCoreTile:
    """Layouts for `vectors[v, k] * matrix[o, k]`, or `matrix[k, o]` when `transposed`."""

    transposed: bool
    vector_lanes: int
    """The groups of lanes that hold different vectors."""
    outputs_per_lane: int
    terms_per_lane: int
    terms_per_load: int
    """The neighbouring terms that one aligned load can take."""
    matrix_is_left: bool = False
    """Whether an instruction takes 16 rows and 8 vectors, and not the other way round.

    That halves the instructions for up to eight vectors. It needs two rows in each thread.
    """

    @property
    def terms(self) -> AxisLayout:
        return AxisLayout(WARPS, LANES_PER_GROUP, self.terms_per_lane)

    @property
    def outputs(self) -> AxisLayout:
        return AxisLayout(lanes=GROUPS, vector_width=self.outputs_per_lane)

    @property
    def matrix_layout(self) -> Layout:
        if self.transposed:
            return Layout.of(self.terms, self.outputs, lane_order=(1, 0))
        return Layout.of(self.outputs, self.terms, register_width=self.terms_per_load)

    @property
    def word_layouts(self) -> WordLayouts | None:
        """If each word makes one register of the matrix."""
        rows, columns = (
            (self.terms, self.outputs) if self.transposed else (self.outputs, self.terms)
        )
        if (self.outputs_per_lane if self.transposed else self.terms_per_load) != 8:
            return None
        words = columns._replace(vector_width=columns.vector_width // 8)
        layout = functools.partial(
            Layout.of, rows, words, lane_order=(1, 0) if self.transposed else None
        )
        return WordLayouts(layout(), layout(register_width=1))

    @property
    def vectors_layout(self) -> Layout:
        # A load takes at most eight of their 16-bit elements.
        width = min(8, self.terms_per_load)
        return Layout.of(AxisLayout(lanes=self.vector_lanes), self.terms, register_width=width)

    @property
    def product_layout(self) -> Layout:
        if self.matrix_is_left:
            # Each lane of a group has the sums of two neighbouring vectors.
            own = min(2, self.vector_lanes)
            vectors = AxisLayout(lanes=self.vector_lanes // own, vector_width=own)
            return Layout.of(
                AxisLayout(warps=WARPS),
                vectors,
                self.outputs,
                lane_order=(2, None, 1),
                register_width=self._product_width,
            )
        return Layout.of(
            AxisLayout(warps=WARPS),
            AxisLayout(lanes=self.vector_lanes),
            AxisLayout(lanes=LANES_PER_GROUP, vector_width=2 * self.outputs_per_lane),
            register_width=self._product_width,
        )

    @property
    def _product_width(self) -> int:
        return min(self.outputs_per_lane, WIDEST_SUMMED_VECTOR)

    def multiply(self, matrix: jax.Array, vectors: jax.Array) -> jax.Array:
        """Each warp's share of the product, as float32 `[warp, v, o]`. Float32 counts as TF32."""
        shape = (WARPS, vectors.shape[0], matrix.shape[int(self.transposed)])
        if target_chip().interpreted:
            return self._interpret(matrix.T if self.transposed else matrix, vectors)
        # Before Hopper, the tensor cores are reported to keep one bit fewer.
        is_older = target_chip().compute_capability < (9, 0)
        dot = functools.partial(_dot, chain=CHAINED_INSTRUCTIONS // (2 if is_older else 1))
        return plgpu.inline_mgpu(
            arg_types=(self.matrix_layout.mosaic, self.vectors_layout.mosaic),
            return_type=plgpu.ShapeDtypeStruct(
                shape, np.dtype(np.float32), self.product_layout.mosaic
            ),
        )(lambda _, matrix, vectors: self._emit(dot, matrix, vectors, shape))(matrix, vectors)

    def _interpret(self, matrix: jax.Array, vectors: jax.Array) -> jax.Array:
        """The interpreter has no MMA."""
        matrix, vectors = (
            parts.truncate(tile.astype(jnp.float32), parts.TF32_BITS).reshape(
                len(tile), -1, WARPS, self.terms.span // WARPS
            )
            for tile in (matrix, vectors)
        )
        return jnp.einsum("oiwj,viwj->wvo", matrix, vectors, precision=lax.Precision.HIGHEST)

    def _emit(
        self,
        dot: Callable[..., np.ndarray],
        matrix: mgpu.FragmentedArray,
        vectors: mgpu.FragmentedArray,
        shape: Shape,
    ) -> mgpu.FragmentedArray:
        outputs = thread_elements(matrix).T if self.transposed else thread_elements(matrix)
        own_vectors = thread_elements(vectors)
        if self.matrix_is_left:
            pairs = outputs.reshape(-1, 2, outputs.shape[1])
            # The axes are the thread's vector, the neighbouring vectors, and its output.
            sums = np.array([np.vstack([dot(pair, v) for pair in pairs]).T for v in own_vectors])
            return from_thread_elements(sums[:, : self.vector_lanes], shape, self.product_layout)

        # A thread holds one vector or two. A single one fills both halves of the fragment.
        sums = np.stack([dot(own_vectors, terms) for terms in outputs], 1)[: len(own_vectors)]
        # A lane now has the sums of two neighbouring groups, each for `outputs_per_lane` outputs.
        in_order = sums.reshape(len(own_vectors), -1, self.outputs_per_lane, 2).swapaxes(2, 3)
        return from_thread_elements(in_order, shape, self.product_layout)


def _dot(left: np.ndarray, right: np.ndarray, chain: int) -> np.ndarray:
    """Multiplies a thread's one or two rows of terms by its one row, and its warp's likewise.

    A lane gets `[2, 2]` sums: of its own two rows, with the right rows of two adjacent groups.
    """
    float32, dtype = mgpu_utils.dtype_to_ir_type(jnp.float32), right[0].type
    code = _MMA.format(
        terms=256 // mgpu_utils.bitwidth(dtype), dtype="tf32" if dtype == float32 else dtype
    )
    # An instruction takes two registers of each row, and the left rows take turns.
    top, bottom, column = (as_array(as_words(row)) for row in (left[0], left[-1], right))
    operands = np.hstack([np.stack([top, bottom], 1).reshape(-1, 4), column.reshape(-1, 2)])
    chains = []
    for start in range(0, len(operands), chain):
        total: Sequence[ir.Value] = [mgpu.c(0, float32)] * 4
        for each in operands[start : start + chain]:
            total = mgpu_utils.inline_ptx(
                code, *each, *total, result_types=[float32] * 4, convergent=True
            )
        chains.append(total)
    sums = (functools.reduce(arith.addf, each) for each in zip(*chains, strict=True))
    return as_array(sums).reshape(2, 2)
