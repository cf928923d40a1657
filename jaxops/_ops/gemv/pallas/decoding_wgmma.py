"""Hopper's `wgmma` on weights that are decoded in registers: for more than 16 vectors."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip, Instructions
from jaxops._core.mosaic.async_copy import SWIZZLE_ROWS
from jaxops._core.mosaic.layout import Layout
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
        and problem.vectors >= SWIZZLE_ROWS
        and problem.outputs >= INSTRUCTION_OUTPUTS
        and problem.terms >= PANEL_TERMS
        and problem.terms * problem.x_dtype.itemsize % VECTOR_BYTES == 0
        and Pipeline.can_stream(problem)
    )


@dataclasses.dataclass(frozen=True)
class DecodingWgmmaMainloop:
    """The vectors' 16-bit dtype holds the matrix's values, so every product is exact."""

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
        require(tile_outputs == INSTRUCTION_OUTPUTS, "a tile has the outputs of an instruction")
        is_whole = self.chain_terms % INSTRUCTION_TERMS == 0
        require(is_whole and self.chain_terms <= LONGEST_CHAIN, "a chain is short and whole")
        self._pipeline(problem, tile_outputs, step_terms).check()
        if problem.scales_vary_with_terms:
            is_shared = self.scaling is Scaling.SUMS and problem.block_terms % self.chain_terms == 0
            is_exact = self.scaling is Scaling.VALUES and problem.has_exact_scaled_values
            require(is_shared or is_exact, "a chain shares a scale, or scaled values are exact")

    def sum(self, problem: Problem, tile: Tile, steps: Steps) -> jax.Array:
        layout = self.result_layout
        zeros = layout.zeros(layout.padded_shape([tile.vectors.size, tile.outputs.size]))
        pipeline = self._pipeline(problem, tile.outputs.size, steps.size)
        return pipeline.add_up(tile, steps, self._step, zeros)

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

    def _step(self, tile: Tile, terms: Window) -> jax.Array:
        products = []
        for start in range(0, terms.size, self.chain_terms):
            chain = Window(start, self.chain_terms)
            product = self._fragments.multiply(self._load_matrix(tile, chain), tile.x, start)
            if tile.weights.scale is not None and self.scaling is Scaling.SUMS:
                axes = ScaleAxis(1, 0), ScaleAxis(0, start, stride=0)
                in_order = in_matrix_order(self.transposed, *axes)
                product *= tile.weights.gather_scales(self.result_layout, product.shape, in_order)
            products.append(product)
        return functools.reduce(jnp.add, products)

    def _load_matrix(self, tile: Tile, terms: Window) -> jax.Array:
        weights, fragments = tile.weights, self._fragments
        scales_values = weights.scale is not None and self.scaling is Scaling.VALUES
        matrix = (weights.load_scaled if scales_values else weights.load)(
            fragments.matrix_layout,
            in_matrix_order(self.transposed, tile.outputs, terms),
            tile.x.dtype,
            fragments.word_layouts,
        )
        # The vectors never pass through registers, and a power of two can as well go on the matrix.
        return matrix if tile.x_factor == 1 else matrix * tile.x_factor
