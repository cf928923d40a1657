"""`mma.sync` on tiles in registers: for several vectors or narrow weights, at any alignment."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._core.chip import Chip
from jaxops._core.mosaic import memory, parts
from jaxops._core.mosaic.layout import Layout, slice_axis
from jaxops._core.mosaic.parts import TF32_BITS
from jaxops._core.mosaic.plans import require
from jaxops._core.mosaic.scales import ScaleAxis
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.tensor_core import GROUPS, TERMS_PER_INSTRUCTION, TensorCoreTile
from jaxops._core.mosaic.threads import VECTOR_BYTES, WARPS, row_major
from jaxops._core.mosaic.tiling import Window, pieces
from jaxops._core.mosaic.warp_sum import sum_over_warps, warp_sum_bytes
from jaxops._ops.gemv.pallas.mainloop import Scaling, Tile, in_matrix_order
from jaxops._ops.gemv.pallas.pipeline import Pipeline
from jaxops._ops.gemv.pallas.problem import Problem


@dataclasses.dataclass(frozen=True)
class MmaMainloop:
    """It multiplies in the vectors' 16-bit dtype where that is exact, and else in TF32 parts."""

    fragments: TensorCoreTile
    scaling: Scaling = Scaling.VALUES
    stages: int = 0
    """Those of its pipeline. With none, it loads from global memory straight into registers."""
    spare_bytes: int = 0
    unroll: int = 1

    @property
    def result_layout(self) -> Layout:
        if self.fragments.matrix_is_left:
            return Layout.of(*row_major(self.fragments.vector_lanes, 2 * GROUPS, vector_width=1))
        return self.fragments.product_layout.without(0)

    @property
    def term_span(self) -> int:
        return self.fragments.terms.span

    def narrowed(self) -> "MmaMainloop":
        fragments = dataclasses.replace(
            self.fragments,
            terms_per_lane=TERMS_PER_INSTRUCTION,
            terms_per_load=min(TERMS_PER_INSTRUCTION, self.fragments.terms_per_load),
        )
        return MmaMainloop(fragments, self.scaling)

    def scratch_bytes(self, problem: Problem, tile_outputs: int, step_terms: int) -> int:
        if not self.fragments.matrix_is_left:
            return 0
        pipeline = self._pipeline(problem, tile_outputs, step_terms)
        sums = warp_sum_bytes(self.result_layout.padded_shape([problem.vectors, tile_outputs]))
        return max(sums, pipeline.shared_memory_bytes if self.stages else 0)

    def check(self, problem: Problem, chip: Chip, tile_outputs: int, step_terms: int) -> None:
        aligned = problem.terms % self.fragments.terms_per_load == 0
        if problem.per_word > 1 and not problem.transposed:
            aligned &= problem.terms % self.fragments.terms_per_lane == 0
        if problem.transposed:
            aligned &= problem.outputs % self.fragments.outputs_per_lane == 0
        require(aligned, "its loads are aligned")
        require(tile_outputs % self.fragments.outputs.span == 0, "its threads share the outputs")
        if self.stages:
            require(self.fragments.matrix_is_left, "only a left operand is staged")
            self._pipeline(problem, tile_outputs, step_terms).check()
        if self.scaling is Scaling.SUMS:
            require(warps_share_scales(problem, self.fragments), "a warp's terms share a scale")
        if self.scaling is Scaling.VECTORS:
            require(outputs_share_scales(problem, tile_outputs), "a tile's outputs share scales")

    def sum(self, problem: Problem, tile: Tile, steps: Steps) -> jax.Array:
        layout, step = self.fragments.product_layout, functools.partial(self._step, problem)
        zeros = layout.zeros(layout.padded_shape([WARPS, tile.vectors.size, tile.outputs.size]))
        if self.stages:
            pipeline = self._pipeline(problem, tile.outputs.size, steps.size)
            sums = pipeline.add_up(tile, steps, step, zeros)
        else:
            sums = steps.add_up(functools.partial(step, tile), zeros)
        if self.fragments.matrix_is_left:
            return sum_over_warps(sums, self.result_layout)
        return jnp.sum(sums, axis=0)

    def _pipeline(self, problem: Problem, tile_outputs: int, step_terms: int) -> Pipeline:
        # The rows that a warp reads at once then follow each other in the banks.
        along_rows = 0 if problem.transposed else problem.bytes_of(self.term_span // WARPS)
        padding = max(VECTOR_BYTES, along_rows)
        return Pipeline(
            problem,
            self.stages,
            tile_outputs,
            step_terms,
            padding,
            spare_bytes=self.spare_bytes,
            unroll=self.unroll,
        )

    @property
    def _term_axis(self) -> int:
        return 0 if self.fragments.transposed else 1

    def _scales(self, tile: Tile, what: Scaling) -> bool:
        return tile.weights.scale is not None and self.scaling is what

    def _step(self, problem: Problem, tile: Tile, terms: Window) -> jax.Array:
        scales_sums = self._scales(tile, Scaling.SUMS)
        scales = self._load_sum_scales(tile, terms) if scales_sums else []
        if self.fragments.matrix_is_left and not tile.weights.is_staged:
            # Few blocks of this kind are resident, so none may wait for its scales at its end.
            scales = list(scales)
        dtype = jnp.float32 if needs_tf32(problem, self.scaling) else problem.x_dtype
        matrix = self._load_matrix(tile, terms, dtype)
        vectors = self._load_vectors(tile, terms, dtype)
        scales_values = self._scales(tile, Scaling.VALUES) and not problem.has_short_scaled_values
        splits_matrix = scales_values or problem.a_dtype == jnp.float32
        splits_vectors = self._scales(tile, Scaling.VECTORS) or problem.x_dtype == jnp.float32

        def multiply(matrix: jax.Array, vectors: jax.Array) -> jax.Array:
            high_matrix, *low_matrix = parts.split(matrix, TF32_BITS, 1 + splits_matrix)
            high_vectors, *low_vectors = parts.split(vectors, TF32_BITS, 1 + splits_vectors)
            high = self.fragments.multiply(high_matrix, high_vectors)
            # The product of two low parts is too small to matter.
            lows = [self.fragments.multiply(each, high_vectors) for each in low_matrix]
            lows += [self.fragments.multiply(high_matrix, each) for each in low_vectors]
            return parts.join([high, functools.reduce(jnp.add, lows)], TF32_BITS) if lows else high

        if not scales_sums:
            return multiply(matrix, vectors)

        span, sums, remaining = self.term_span, [], iter(scales)
        for start in range(0, vectors.shape[1], span):
            product = multiply(
                slice_axis(matrix, start, start + span, self._term_axis),
                slice_axis(vectors, start, start + span, 1),
            )
            sums.append(product * next(remaining))
        return functools.reduce(jnp.add, sums)

    def _load_sum_scales(self, tile: Tile, terms: Window) -> Iterable[jax.Array]:
        """Within each span of the terms, a warp has one scale for each output."""
        span, transposed = self.term_span, self.fragments.transposed
        layout = self.fragments.product_layout
        shape = layout.padded_shape([WARPS, tile.vectors.size, tile.outputs.size])
        for part in pieces(terms, span):
            for offset in range(0, part.size, span):
                # Whole scales are skipped by a constant, so the loads share address registers.
                skip, rest = divmod(offset, tile.weights.block[self._term_axis])
                axes = in_matrix_order(
                    transposed,
                    ScaleAxis(2, tile.outputs.start),
                    ScaleAxis(0, part.start + rest, stride=span // WARPS, skip=skip),
                )
                yield tile.weights.gather_scales(layout, shape, axes)

    def _load_matrix(self, tile: Tile, terms: Window, dtype: DTypeLike) -> jax.Array:
        layout, weights = self.fragments.matrix_layout, tile.weights
        windows = in_matrix_order(self.fragments.transposed, tile.outputs, terms)
        load = weights.load_scaled if self._scales(tile, Scaling.VALUES) else weights.load
        matrix = load(layout, windows, dtype, self.fragments.word_layouts)
        return memory.zero_repeats(layout, matrix, terms, self._term_axis)

    def _load_vectors(self, tile: Tile, terms: Window, dtype: DTypeLike) -> jax.Array:
        layout = self.fragments.vectors_layout
        vectors = tile.load_vectors(layout, terms, dtype)
        if self._scales(tile, Scaling.VECTORS):
            scales = []
            for part in pieces(terms, self.term_span):
                axes = ScaleAxis(0, tile.outputs.start, stride=0), ScaleAxis(1, part.start)
                in_order = in_matrix_order(self.fragments.transposed, *axes)
                scales.append(
                    tile.weights.gather_scales(layout, (len(vectors), part.size), in_order)
                )
            vectors *= lax.concatenate(scales, 1)
        return memory.zero_repeats(layout, vectors, terms, 1)


def needs_tf32(problem: Problem, scaling: Scaling) -> bool:
    scales_operand = problem.scales_vary_with_terms and scaling is not Scaling.SUMS
    stays_exact = scaling is Scaling.VALUES and problem.has_exact_scaled_values
    return not problem.has_exact_products or (scales_operand and not stays_exact)


def warps_share_scales(problem: Problem, fragments: TensorCoreTile) -> bool:
    """Whether a warp's part of every span, also of one that steps back, lies under one scale."""
    return math.gcd(problem.block_terms, problem.terms) % (fragments.terms.span // WARPS) == 0


def outputs_share_scales(problem: Problem, tile_outputs: int) -> bool:
    """Whether every tile, also one that steps back, lies within one block along the outputs."""
    block, outputs = problem.block_outputs, problem.outputs
    return block >= outputs or math.gcd(block, outputs) % tile_outputs == 0
