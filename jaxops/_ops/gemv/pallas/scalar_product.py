"""Float32 multiply-adds on tiles in registers: for any dtypes, and the fastest for one vector."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.blocks import window_scales
from jaxops._core.mosaic.layout import Deal, Layout, slice_axis
from jaxops._core.mosaic.tiling import Window
from jaxops._ops.gemv.pallas.work import Block, Steps, in_matrix_order


@dataclasses.dataclass(frozen=True)
class ScalarProduct:
    """Works on `[vector, matrix row, matrix column]` tiles."""

    transposed: bool
    rows: Deal
    columns: Deal
    sums_runs: bool = False
    """Whether a thread first adds up each run of a row, which must lie in one block of scales."""

    @property
    def _layout(self) -> Layout:
        return Layout.of(Deal(), self.rows, self.columns)

    @property
    def _sums_layout(self) -> Layout:
        columns = self.columns._replace(run=1) if self.sums_runs else self.columns
        return Layout.of(Deal(), self.rows, columns)

    @property
    def _term_axis(self) -> int:
        return 1 if self.transposed else 2

    @property
    def result_layout(self) -> Layout:
        return self._sums_layout.without(self._term_axis)

    def sum(self, block: Block, steps: Steps) -> jax.Array:
        granule = self._sums_layout.granules[self._term_axis]
        sizes = in_matrix_order(self.transposed, block.outputs.size, granule)
        zeros = self._sums_layout.zeros((block.vectors.size, *sizes))
        return jnp.sum(steps.add_up(functools.partial(self._step, block), zeros), self._term_axis)

    def _step(self, block: Block, terms: Window) -> jax.Array:
        layout, axis = self._layout, self._term_axis
        windows = in_matrix_order(self.transposed, block.outputs, terms)
        shape = layout.held_shape([window.size for window in (block.vectors, *windows)])

        def spread(value: jax.Array, axes: list[int]) -> jax.Array:
            own = layout.without(*{0, 1, 2} - set(axes))
            return layout.broadcast(own.zero_repeats(value, terms, axes.index(axis)), shape, axes)

        tile = layout.without(0).load(block.a, windows, jnp.float32, block.code_type)
        if block.scale is not None and not self.sums_runs:
            tile *= window_scales(block.scale, layout.without(0), windows, block.block_sizes)
        if block.x is None:
            return layout.fold(spread(tile, [1, 2]), axis)
        factors = layout.without(3 - axis).load(block.x, [block.vectors, terms], jnp.float32)
        products = spread(tile, [1, 2]) * spread(factors, [0, axis])
        if self.sums_runs:
            run, summed = self.columns.run, self._sums_layout
            products, layout = layout.sum_runs(products, summed), summed
            if block.scale is not None:
                scales = window_scales(
                    block.scale, layout.without(0), windows, block.block_sizes, run
                )
                products *= layout.broadcast(scales, products.shape, [1, 2])
        # Added in a chain, each product fuses into a multiply-add.
        granule = layout.granules[axis]
        starts = range(0, products.shape[axis], granule)
        return functools.reduce(
            jnp.add, (slice_axis(products, s, s + granule, axis) for s in starts)
        )
