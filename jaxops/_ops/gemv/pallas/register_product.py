"""Tensor-core products of tiles in registers: for several vectors or fp8, at any alignment."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.blocks import Along, gather_scales, window_scales
from jaxops._core.mosaic.layout import WARPS, Layout, convert, pieces, slice_axis
from jaxops._core.mosaic.tensor_core import TensorCoreTile
from jaxops._core.mosaic.tiling import Window
from jaxops._ops.gemv.pallas.work import Block, Steps, in_matrix_order


@dataclasses.dataclass(frozen=True)
class RegisterProduct:
    """The vectors' 16-bit dtype holds the matrix's values, so every product is exact."""

    tile: TensorCoreTile
    scales_sums: bool = False
    """Whether scales go on each warp's sums. The others are powers of two and go on values."""

    @property
    def result_layout(self) -> Layout:
        return self.tile.product_layout.without(0)

    def sum(self, block: Block, steps: Steps) -> jax.Array:
        layout = self.tile.product_layout
        zeros = layout.zeros(layout.held_shape([WARPS, block.vectors.size, block.outputs.size]))
        return jnp.sum(steps.add_up(functools.partial(self._step, block), zeros), axis=0)

    def _step(self, block: Block, terms: Window) -> jax.Array:
        tile, layout, term_axis = self.tile, self.tile.matrix_layout, int(not self.tile.transposed)
        windows = in_matrix_order(tile.transposed, block.outputs, terms)
        if block.scale is None or self.scales_sums:
            matrix = layout.load(block.a, windows, block.x.dtype, block.code_type)
        else:
            scales = window_scales(block.scale, layout, windows, block.block_sizes)
            matrix = layout.load(block.a, windows, jnp.float32, block.code_type) * scales
        matrix = layout.zero_repeats(convert(matrix, block.x.dtype), terms, term_axis)
        vectors = tile.vectors_layout.load(block.x, [block.vectors, terms])
        vectors = tile.vectors_layout.zero_repeats(vectors, terms, 1)
        if not self.scales_sums:
            return tile.multiply(matrix, vectors)

        granule, sums = tile.terms.granule, []
        starts = [p.start + at for p in pieces(terms, granule) for at in range(0, p.size, granule)]
        output_block, term_block = in_matrix_order(tile.transposed, *block.block_sizes)
        for number, start in enumerate(starts):
            held = (number * granule, (number + 1) * granule)
            product = tile.multiply(
                slice_axis(matrix, *held, term_axis), slice_axis(vectors, *held, 1)
            )
            grid = in_matrix_order(
                tile.transposed,
                Along(2, block.outputs.start, output_block),
                Along(0, start, term_block, stride=granule // WARPS),
            )
            sums.append(
                product * gather_scales(block.scale, tile.product_layout, product.shape, grid)
            )
        return functools.reduce(jnp.add, sums)
