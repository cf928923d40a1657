"""Products of a matrix tile with up to 16 vectors by `mma.sync`, straight from registers.

A sum does not depend on the order of its terms, so the elements that a thread loaded can stand
in any slots of an MMA fragment, provided that the vectors use the same slots. That keeps loads
16 bytes wide and needs no shared memory. Each warp takes its own share of the terms.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.registers import from_registers
from jaxops._core.mosaic.threads import WARPS, WIDEST_SUMMED_VECTOR, AxisLayout
from jaxops._core.shapes import Shape

# An m16n8k16 instruction spreads a fragment over 8 groups of 4 lanes, 4 terms a lane.
GROUPS = 8
LANES_PER_GROUP = 4
TERMS_PER_INSTRUCTION = 4
# The tensor cores truncate as they add, so only this many instructions share an accumulator.
CHAINED_INSTRUCTIONS = 8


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
    def word_layout(self) -> Layout | None:
        """For four-bit values, eight to a word, if each word makes one register of the matrix."""
        if self.transposed or self.terms_per_load != 8:
            return None
        return Layout.of(self.outputs, self.terms._replace(vector_width=self.terms_per_lane // 8))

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
                AxisLayout(warps=WARPS), vectors, self.outputs, lane_order=(2, None, 1)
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
        """Each warp's share of the product, as float32 `[warp, v, o]`."""
        shape = (WARPS, vectors.shape[0], matrix.shape[int(self.transposed)])
        if target_chip().interpreted:
            return self._interpret(matrix.T if self.transposed else matrix, vectors)
        return plgpu.inline_mgpu(
            arg_types=(self.matrix_layout.mosaic, self.vectors_layout.mosaic),
            return_type=plgpu.ShapeDtypeStruct(
                shape, np.dtype(np.float32), self.product_layout.mosaic
            ),
        )(lambda _, matrix, vectors: self._emit(matrix, vectors, shape))(matrix, vectors)

    def _interpret(self, matrix: jax.Array, vectors: jax.Array) -> jax.Array:
        """The interpreter has no MMA."""
        matrix, vectors = (
            tile.astype(jnp.float32).reshape(len(tile), -1, WARPS, self.terms.span // WARPS)
            for tile in (matrix, vectors)
        )
        return jnp.einsum("oiwj,viwj->wvo", matrix, vectors, precision=lax.Precision.HIGHEST)

    def _emit(
        self, matrix: mgpu.FragmentedArray, vectors: mgpu.FragmentedArray, shape: Shape
    ) -> mgpu.FragmentedArray:
        outputs = _thread_elements(matrix).T if self.transposed else _thread_elements(matrix)
        own_vectors, layout = _thread_elements(vectors), self.product_layout.mosaic.to_mgpu()
        if self.matrix_is_left:
            pairs = outputs.reshape(-1, 2, outputs.shape[1])
            # The axes are the thread's vector, its output, and the neighbouring vectors.
            sums = np.array(
                [
                    np.concatenate([_dot(pair, vector, matrix.mlir_dtype) for pair in pairs])
                    for vector in own_vectors
                ]
            )
            return _from_elements(sums[..., : self.vector_lanes].reshape(-1, 1), shape, layout)

        # A thread holds one vector or two. A single one fills both halves of the fragment.
        products = [_dot(own_vectors, terms, matrix.mlir_dtype) for terms in outputs]
        sums = np.stack(products, 1)[: len(own_vectors)]
        # A lane now has the sums of two neighbouring groups, each for `outputs_per_lane` outputs.
        in_order = sums.reshape(len(own_vectors), -1, self.outputs_per_lane, 2).swapaxes(2, 3)
        return _from_elements(in_order.reshape(-1, self._product_width), shape, layout)


def _dot(left: np.ndarray, right: np.ndarray, dtype: ir.Type) -> np.ndarray:
    """Multiplies a thread's one or two rows of terms by its one row, and its warp's likewise.

    A lane gets `[2, 2]` sums: of its own two rows, with the right rows of two adjacent groups.
    """
    fragments, float32 = mgpu.MMALayouts(dtype), mgpu_utils.dtype_to_ir_type(jnp.float32)
    chain_terms, chains = CHAINED_INSTRUCTIONS * TERMS_PER_INSTRUCTION, []
    for start in range(0, len(right), chain_terms):
        total = mgpu.FragmentedArray.splat(mgpu.c(0, float32), (64, 8), fragments.acc)
        for first in range(start, min(start + chain_terms, len(right)), TERMS_PER_INSTRUCTION):
            pairs = (slice(first, first + 2), slice(first + 2, first + 4))
            halves = [left[half, pair] for pair in pairs for half in (0, -1)]
            total = mgpu.mma(
                total,
                _from_elements(halves, (64, 16), fragments.lhs),
                _from_elements([right[pair] for pair in pairs], (16, 8), fragments.rhs),
            )
        chains.append(total)
    total = functools.reduce(operator.add, chains)
    return np.array([_elements(register) for register in total.registers.flat])


def _elements(register: ir.Value) -> np.ndarray:
    """A register's elements, each as a vector of one."""
    elements = np.empty(ir.VectorType(register.type).shape, object)
    for at in range(len(elements)):
        elements[at] = mgpu_utils.vector_slice(register, slice(at, at + 1))
    return elements


def _thread_elements(tile: mgpu.FragmentedArray) -> np.ndarray:
    """The elements of a 2-D tile that one thread holds, as a 2-D array in the tile's order."""
    layout = tile.layout
    assert isinstance(layout, mgpu.TiledLayout)
    tiled_shape = (*tile.registers.shape[:-1], layout.vector_length)
    elements = np.concatenate([_elements(register) for register in tile.registers.flat])
    along_rows = np.array(layout.tiling.tile_dimension(0))
    order = np.argsort(~along_rows, kind="stable")
    rows = np.prod(tiled_shape, where=along_rows)
    return elements.reshape(tiled_shape).transpose(order).reshape(rows, -1)


def _from_elements(
    registers: Iterable[np.ndarray], shape: Shape, layout: mgpu.TiledLayout
) -> mgpu.FragmentedArray:
    packed = [mgpu_utils.vector_concat(list(elements)) for elements in registers]
    return from_registers(packed, shape, layout)
