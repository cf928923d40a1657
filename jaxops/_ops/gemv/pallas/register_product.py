"""Tensor-core products of tiles in registers: for several vectors, at any alignment."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.layout import WARPS, Layout
from jaxops._core.mosaic.tensor_core import TensorCoreTile
from jaxops._core.mosaic.tiling import Window
from jaxops._ops.gemv.pallas.work import Block, Steps, in_matrix_order


@dataclasses.dataclass(frozen=True)
class RegisterProduct:
    """The matrix and the vectors have one 16-bit dtype, so every product is exact."""

    tile: TensorCoreTile

    @property
    def result_layout(self) -> Layout:
        return self.tile.product_layout.without(0)

    def sum(self, block: Block, steps: Steps) -> jax.Array:
        tile, layout = self.tile, self.tile.product_layout

        def step(terms: Window) -> jax.Array:
            windows = in_matrix_order(tile.transposed, block.outputs, terms)
            matrix = tile.matrix_layout.load(block.a, [*block.matrix, *windows])
            vectors = tile.vectors_layout.load(block.x, [*block.matrix, block.vectors, terms])
            return tile.multiply(
                tile.matrix_layout.zero_repeats(matrix, terms, int(not tile.transposed)),
                tile.vectors_layout.zero_repeats(vectors, terms, 1),
            )

        zeros = layout.zeros(layout.held_shape([WARPS, block.vectors.size, block.outputs.size]))
        return jnp.sum(steps.add_up(step, zeros), axis=0)
