"""Products by Hopper's `wgmma` of a matrix tile in registers with vectors in shared memory.

Pallas's own `wgmma` fixes which thread holds which row, and takes no fewer terms than a swizzled
row has. Here a thread's rows suit its loads, and a product can be as short as a scale's block.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.async_copy import SWIZZLE_BYTES, SWIZZLE_ROWS
from jaxops._core.mosaic.fragments import as_array, as_words, from_thread_elements, thread_elements
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.tensor_core import GROUPS, LANES_PER_GROUP, WordLayouts
from jaxops._core.mosaic.threads import WARPS, AxisLayout
from jaxops._core.mosaic.versions import input_ref_type

INSTRUCTION_OUTPUTS = 64
INSTRUCTION_TERMS = 16
PANEL_TERMS = SWIZZLE_BYTES // 2

# A descriptor's high word: the distance between groups of rows, and the swizzle of 128 bytes.
_DESCRIPTOR = SWIZZLE_ROWS * SWIZZLE_BYTES // 16 | 1 << 30
_OPEN = """
    .reg .u32 base, address;
    .reg .u64 descriptor;
    bfe.u32 base, {vectors}, 4, 14;
    wgmma.fence.sync.aligned;
"""
_MULTIPLY = """
    add.u32 address, base, {offset};
    mov.b64 descriptor, {{address, {high}}};
    wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{dtype}.{dtype}
        {sums}, {matrix}, descriptor, {adds}, 1, 1, 0;
"""
_PAIRS = AxisLayout(lanes=LANES_PER_GROUP, vector_width=2)


@dataclasses.dataclass(frozen=True)
class WarpgroupTile:
    """Layouts for `vectors[v, k] * matrix[o, k]`, or `matrix[k, o]` when `transposed`."""

    transposed: bool

    @property
    def outputs(self) -> AxisLayout:
        return AxisLayout(WARPS, GROUPS, 2 if self.transposed else 1)

    @property
    def matrix_layout(self) -> Layout:
        if self.transposed:
            return Layout.of(_PAIRS, self.outputs, lane_order=(1, 0))
        return Layout.of(self.outputs, _PAIRS)

    @property
    def word_layouts(self) -> WordLayouts:
        """A thread takes one pair from each word."""
        if self.transposed:
            pairs = Layout.of(_PAIRS, self.outputs._replace(vector_width=1), lane_order=(1, 0))
        else:
            pairs = Layout.of(self.outputs, _PAIRS._replace(vector_width=1))
        return WordLayouts(pairs, pairs)

    @property
    def product_layout(self) -> Layout:
        return Layout.of(_PAIRS, self.outputs, lane_order=(1, 0))

    def multiply(self, matrix: jax.Array, panels: jax.Ref, first_term: int) -> jax.Array:
        """The float32 `[v, o]` sums for 64 outputs.

        `panels` holds the vectors as `[panel, v, k]`, swizzled as `async_copy` does.
        """
        shape, terms = (panels.shape[1], INSTRUCTION_OUTPUTS), matrix.shape[not self.transposed]
        if target_chip().interpreted:
            vectors = jnp.hstack(panels[...])[:, first_term : first_term + terms]
            factors = vectors, matrix if self.transposed else matrix.T
            return jnp.dot(*(each.astype(jnp.float32) for each in factors), precision="highest")
        layout = self.product_layout
        sums_type = plgpu.ShapeDtypeStruct(shape, np.dtype(np.float32), layout.mosaic)

        @plgpu.inline_mgpu(
            arg_types=(self.matrix_layout.mosaic, input_ref_type()), return_type=sums_type
        )
        def emit(
            _: mgpu.LaunchContext, matrix: mgpu.FragmentedArray, panels: ir.Value
        ) -> mgpu.FragmentedArray:
            rows = thread_elements(matrix).T if self.transposed else thread_elements(matrix)
            return from_thread_elements(_multiply(rows, panels, first_term), shape, layout)

        return emit(matrix, panels)


def _multiply(rows: np.ndarray, panels: ir.Value, first_term: int) -> np.ndarray:
    """`rows` are a thread's two. The result has its sums as `[v, o]`."""
    vectors = ir.MemRefType(panels.type).shape[1]
    sums = vectors // 2
    # An instruction takes two pairs from each row, and the rows take turns.
    words = as_words(rows.reshape(2, -1, 2).swapaxes(0, 1))

    def registers(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + at}" for at in range(count)) + "}"

    code = _OPEN.format(vectors=f"${sums + len(words)}")
    for number in range(len(words) // 4):
        panel, term = divmod(first_term + number * INSTRUCTION_TERMS, PANEL_TERMS)
        code += _MULTIPLY.format(
            offset=(panel * vectors * SWIZZLE_BYTES + 2 * term) // 16,
            high=_DESCRIPTOR,
            n=vectors,
            dtype=rows.flat[0].type,
            sums=registers(0, sums),
            matrix=registers(sums + 4 * number, 4),
            adds=int(number > 0),
        )
    results = mgpu_utils.inline_ptx(
        f"{{{code} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}}",
        *words,
        mgpu_utils.memref_ptr(panels),
        result_types=[mgpu_utils.dtype_to_ir_type(jnp.float32)] * sums,
        has_side_effects=True,
        convergent=True,
    )
    # For every eight vectors, a thread gets two neighbouring ones for each of its rows.
    return as_array(results).reshape(-1, 2, 2).swapaxes(1, 2)
