"""Float32 multiply-adds on tiles in registers: for any dtypes, and the fastest for one vector."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout, slice_axis
from jaxops._core.mosaic.plans import require
from jaxops._core.mosaic.registers import sum_over_lanes, sum_vectors
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.threads import LANES, AxisLayout
from jaxops._core.mosaic.tiling import Window
from jaxops._ops.gemv.pallas.mainloop import Scaling, Tile, in_matrix_order
from jaxops._ops.gemv.pallas.problem import Problem


@dataclasses.dataclass(frozen=True)
class FmaMainloop:
    """Works on `[vector, matrix row, matrix column]` arrays."""

    transposed: bool
    rows: AxisLayout
    columns: AxisLayout
    sums_each_load: bool = False
    """Whether a thread first adds up the terms of each load, which must then share a scale."""

    @property
    def result_layout(self) -> Layout:
        return self._sums_layout.without(self._term_axis)

    @property
    def term_span(self) -> int:
        return self._layout.spans[self._term_axis]

    @property
    def scaling(self) -> Scaling:
        return Scaling.SUMS if self.sums_each_load else Scaling.VALUES

    def narrowed(self) -> "FmaMainloop":
        if not self.sums_each_load:
            return self
        return FmaMainloop(self.transposed, self.rows, self.columns._replace(vector_width=1))

    def scratch_bytes(self, problem: Problem, tile_outputs: int, step_terms: int) -> int:
        return 0

    def check(self, problem: Problem, chip: Chip, tile_outputs: int, step_terms: int) -> None:
        width = self.columns.vector_width
        _, columns = in_matrix_order(self.transposed, problem.outputs, problem.terms)
        require(columns % width == 0, "its loads are aligned")
        if self.sums_each_load:
            shares_scale = not problem.scales_vary_with_terms or problem.block_terms % width == 0
            require(shares_scale and not self.transposed, "a load's terms share a sum and a scale")

    def sum(self, problem: Problem, tile: Tile, steps: Steps) -> jax.Array:
        span = self._sums_layout.spans[self._term_axis]
        sizes = in_matrix_order(self.transposed, tile.outputs.size, span)
        zeros = self._sums_layout.zeros((tile.vectors.size, *sizes))
        sums = steps.add_up(functools.partial(self._step, tile), zeros)
        has_warp_per_row = (
            not self.transposed and self._sums_layout.spans[2] == self.columns.lanes == LANES
        )
        thread_sums = tile.vectors.size * tile.outputs.size // self.rows.span
        if has_warp_per_row and thread_sums % LANES == 0:
            return sum_over_lanes(sums, self._sums_layout)
        return jnp.sum(sums, self._term_axis)

    @property
    def _layout(self) -> Layout:
        return Layout.of(AxisLayout(), self.rows, self.columns)

    @property
    def _sums_layout(self) -> Layout:
        columns = self.columns._replace(vector_width=1) if self.sums_each_load else self.columns
        return Layout.of(AxisLayout(), self.rows, columns)

    @property
    def _term_axis(self) -> int:
        return 1 if self.transposed else 2

    def _step(self, tile: Tile, terms: Window) -> jax.Array:
        layout, term_axis, output_axis = self._layout, self._term_axis, 3 - self._term_axis
        windows = in_matrix_order(self.transposed, tile.outputs, terms)
        shape = layout.padded_shape([window.size for window in (tile.vectors, *windows)])

        def spread(value: jax.Array, missing_axis: int) -> jax.Array:
            axes = [axis for axis in range(3) if axis != missing_axis]
            own_layout = layout.without(missing_axis)
            value = memory.zero_repeats(own_layout, value, terms, axes.index(term_axis))
            return layout.broadcast(value, shape, axes)

        weights = tile.weights
        matrix = weights.load(layout.without(0), windows, jnp.float32)
        if weights.scale is not None and not self.sums_each_load:
            matrix *= weights.scales(layout.without(0), windows)
        vectors = tile.load_vectors(layout.without(output_axis), terms, jnp.float32)
        products = spread(matrix, 0) * spread(vectors, output_axis)
        summed = self._sums_layout
        if self.sums_each_load:
            products = sum_vectors(products, layout, summed)
            if weights.scale is not None:
                scales = weights.scales(summed.without(0), windows, self.columns.vector_width)
                products *= summed.broadcast(scales, products.shape, [1, 2])
        # Added in a chain, each product fuses into a multiply-add.
        span = summed.spans[term_axis]
        starts = range(0, products.shape[term_axis], span)
        parts = (slice_axis(products, start, start + span, term_axis) for start in starts)
        return functools.reduce(jnp.add, parts)
