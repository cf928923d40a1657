"""Hopper's `wgmma` on weights that are decoded in registers: for more than 16 vectors."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip, Instructions
from jaxops._core.mosaic import parts
from jaxops._core.mosaic.async_copy import SWIZZLE_ROWS
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.parts import BFLOAT16_BITS
from jaxops._core.mosaic.plans import require
from jaxops._core.mosaic.scales import ScaleAxis
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.tensor_core import CHAINED_INSTRUCTIONS
from jaxops._core.mosaic.threads import VECTOR_BYTES
from jaxops._core.mosaic.tiling import Window
from jaxops._core.mosaic.warpgroup_mma import (
    INSTRUCTION_OUTPUTS,
    INSTRUCTION_TERMS,
    PANEL_TERMS,
    WarpgroupTile,
)
from jaxops._ops.gemv.pallas.mainloop import Scaling, Tile, in_matrix_order
from jaxops._ops.gemv.pallas.pipeline import Pipeline
from jaxops._ops.gemv.pallas.problem import Problem

LONGEST_CHAIN = CHAINED_INSTRUCTIONS * INSTRUCTION_TERMS


def can_serve(problem: Problem, chip: Chip) -> bool:
    return (
        Instructions.WGMMA in chip.instructions
        and problem.has_exact_products
        and problem.outputs >= INSTRUCTION_OUTPUTS
        and problem.terms >= PANEL_TERMS
        and problem.terms * problem.x_dtype.itemsize % VECTOR_BYTES == 0
        and Pipeline.can_stream(problem)
    )


@dataclasses.dataclass(frozen=True)
class DecodingWgmmaMainloop:
    """Every product is exact: a value that the vectors' dtype cannot hold is cut into parts."""

    transposed: bool
    stages: int
    chain_terms: int
    """The terms that share an accumulator, and so a scale."""
    scaling: Scaling = Scaling.VALUES
    caches_vectors: bool = False

    @property
    def result_layout(self) -> Layout:
        return self._fragments.product_layout

    @property
    def term_span(self) -> int:
        return max(PANEL_TERMS, self.chain_terms)

    def narrowed(self) -> "DecodingWgmmaMainloop":
        return self

    def scratch_bytes(self, problem: Problem, tile_outputs: int, step_terms: int) -> int:
        return self._pipeline(problem, tile_outputs, step_terms).shared_memory_bytes

    def check(self, problem: Problem, chip: Chip, tile_outputs: int, step_terms: int) -> None:
        require(can_serve(problem, chip), "wgmma serves the chip, the dtypes and the alignment")
        require(problem.vectors >= SWIZZLE_ROWS, "the vectors fill an instruction")
        require(tile_outputs == INSTRUCTION_OUTPUTS, "a tile has the outputs of an instruction")
        is_whole = self.chain_terms % INSTRUCTION_TERMS == 0
        require(is_whole and self.chain_terms <= LONGEST_CHAIN, "a chain is short and whole")
        self._pipeline(problem, tile_outputs, step_terms).check()
        if self.scaling is Scaling.SUMS:
            require(problem.block_terms % self.chain_terms == 0, "a chain's terms share a scale")
        elif problem.scales_vary_with_terms:
            is_bfloat16 = self.scaling is Scaling.VALUES and problem.x_dtype == jnp.bfloat16
            require(is_bfloat16, "scaled values have the range of bfloat16")

    def sum(self, problem: Problem, tile: Tile, steps: Steps) -> jax.Array:
        layout = self.result_layout
        zeros = layout.zeros(layout.padded_shape([tile.vectors.size, tile.outputs.size]))
        pipeline = self._pipeline(problem, tile.outputs.size, steps.size)
        return pipeline.add_up(tile, steps, functools.partial(self._step, problem), zeros)

    @property
    def _fragments(self) -> WarpgroupTile:
        return WarpgroupTile(self.transposed)

    def _pipeline(self, problem: Problem, tile_outputs: int, step_terms: int) -> Pipeline:
        return Pipeline(
            problem,
            self.stages,
            tile_outputs,
            step_terms,
            VECTOR_BYTES,
            feeds_wgmma=True,
            caches_vectors=self.caches_vectors,
        )

    def _step(self, problem: Problem, tile: Tile, terms: Window) -> jax.Array:
        products = []
        for start in range(0, terms.size, self.chain_terms):
            matrices = self._load_parts(problem, tile, Window(start, self.chain_terms))
            own = (self._fragments.multiply(each, tile.x, start) for each in matrices)
            product = parts.join(own, BFLOAT16_BITS)
            if tile.weights.scale is not None and self.scaling is Scaling.SUMS:
                axes = ScaleAxis(1, 0), ScaleAxis(0, start, stride=0)
                in_order = in_matrix_order(self.transposed, *axes)
                product *= tile.weights.gather_scales(self.result_layout, product.shape, in_order)
            products.append(product)
        return functools.reduce(jnp.add, products)

    def _load_parts(self, problem: Problem, tile: Tile, terms: Window) -> Iterator[jax.Array]:
        weights, fragments, count = tile.weights, self._fragments, part_count(problem, self.scaling)
        scales_values = weights.scale is not None and self.scaling is Scaling.VALUES
        matrix = (weights.load_scaled if scales_values else weights.load)(
            fragments.matrix_layout,
            in_matrix_order(self.transposed, tile.outputs, terms),
            problem.x_dtype if count == 1 else jnp.float32,
            fragments.word_layouts,
        )
        # The vectors never pass through registers, and a power of two can as well go on the matrix.
        matrix = matrix if tile.x_factor == 1 else matrix * tile.x_factor
        return (each.astype(problem.x_dtype) for each in parts.split(matrix, BFLOAT16_BITS, count))


def part_count(problem: Problem, scaling: Scaling) -> int:
    """The 16-bit parts that hold a value exactly, with its scale if it takes that."""
    scales_values = problem.scales_vary_with_terms and scaling is Scaling.VALUES
    if not scales_values or problem.has_exact_scaled_values:
        return 1
    return 2 if problem.scale_dtype == jnp.bfloat16 else 3
