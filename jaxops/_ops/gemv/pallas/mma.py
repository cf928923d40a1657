"""`mma.sync` on tiles in registers: for several vectors or narrow weights, at any alignment."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.dtypes import E8M0
from jaxops._core.formats import E4M3
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout, slice_axis
from jaxops._core.mosaic.plans import require
from jaxops._core.mosaic.scales import ScaleAxis, gather_scales
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.tensor_core import GROUPS, TERMS_PER_INSTRUCTION, TensorCoreTile
from jaxops._core.mosaic.threads import WARPS
from jaxops._core.mosaic.tiling import Window, pieces
from jaxops._ops.gemv.pallas.mainloop import Tile, in_matrix_order
from jaxops._ops.gemv.pallas.problem import Problem


@dataclasses.dataclass(frozen=True)
class MmaMainloop:
    """The vectors' 16-bit dtype holds the matrix's values, so every product is exact."""

    fragments: TensorCoreTile
    scales_sums: bool = False
    """Whether scales go on each warp's sums. The others go on values, which stay exact."""

    @property
    def result_layout(self) -> Layout:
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
        return MmaMainloop(fragments, self.scales_sums)

    def scratch_bytes(self, problem: Problem, step_terms: int) -> int:
        return 0

    def check(self, problem: Problem, chip: Chip, tile_outputs: int) -> None:
        require(has_exact_products(problem), "the vectors' 16-bit dtype holds the matrix's values")
        aligned = problem.terms % self.fragments.terms_per_load == 0
        if problem.per_word > 1 and not problem.transposed:
            aligned &= problem.terms % self.fragments.terms_per_lane == 0
        if problem.transposed:
            aligned &= problem.outputs % self.fragments.outputs_per_lane == 0
        require(aligned, "its loads are aligned")
        if self.fragments.matrix_is_left:
            require(tile_outputs % (2 * GROUPS) == 0, "a thread has an even number of rows")
        if self.scales_sums:
            require(warps_share_scales(problem, self.fragments), "a warp's terms share a scale")
        elif problem.scales_vary_with_terms:
            require(holds_scaled_values(problem), "the vectors' dtype holds the scaled values")

    def sum(self, tile: Tile, steps: Steps) -> jax.Array:
        layout = self.fragments.product_layout
        zeros = layout.zeros(layout.padded_shape([WARPS, tile.vectors.size, tile.outputs.size]))
        return jnp.sum(steps.add_up(functools.partial(self._step, tile), zeros), axis=0)

    @property
    def _term_axis(self) -> int:
        return 0 if self.fragments.transposed else 1

    def _step(self, tile: Tile, terms: Window) -> jax.Array:
        has_scales = tile.weights.scale is not None and self.scales_sums
        scales = self._load_sum_scales(tile, terms) if has_scales else []
        if self.fragments.matrix_is_left:
            # Few blocks of this kind are resident, so none may wait for its scales at its end.
            scales = list(scales)
        matrix, layout = self._load_matrix(tile, terms), self.fragments.vectors_layout
        vectors = tile.load_vectors(layout, terms, tile.x.dtype)
        vectors = memory.zero_repeats(layout, vectors, terms, 1)
        if not has_scales:
            return self.fragments.multiply(matrix, vectors)

        span, sums, remaining = self.term_span, [], iter(scales)
        for start in range(0, vectors.shape[1], span):
            product = self.fragments.multiply(
                slice_axis(matrix, start, start + span, self._term_axis),
                slice_axis(vectors, start, start + span, 1),
            )
            sums.append(product * next(remaining))
        return functools.reduce(jnp.add, sums)

    def _load_sum_scales(self, tile: Tile, terms: Window) -> Iterable[jax.Array]:
        """Within each span of the terms, a warp has one scale for each output."""
        span, transposed, weights = self.term_span, self.fragments.transposed, tile.weights
        layout = self.fragments.product_layout
        shape = layout.padded_shape([WARPS, tile.vectors.size, tile.outputs.size])
        output_block, term_block = in_matrix_order(transposed, *weights.block)

        assert weights.scale is not None
        for part in pieces(terms, span):
            for offset in range(0, part.size, span):
                # Whole scales are skipped by a constant, so the loads share address registers.
                skip, rest = divmod(offset, term_block)
                axes = in_matrix_order(
                    transposed,
                    ScaleAxis(2, tile.outputs.start, output_block),
                    ScaleAxis(0, part.start + rest, term_block, span // WARPS, skip),
                )
                yield gather_scales(weights.scale, layout, shape, axes, weights.scale_type)

    def _load_matrix(self, tile: Tile, terms: Window) -> jax.Array:
        layout, dtype = self.fragments.matrix_layout, tile.x.dtype
        windows = in_matrix_order(self.fragments.transposed, tile.outputs, terms)
        weights, word_layout = tile.weights, self.fragments.word_layout
        load = weights.load if weights.scale is None or self.scales_sums else weights.load_scaled
        matrix = load(layout, windows, dtype, word_layout)
        return memory.zero_repeats(layout, matrix, terms, self._term_axis)


def has_exact_products(problem: Problem) -> bool:
    if problem.a_dtype == jnp.float4_e2m1fn:
        # It is decoded to bfloat16 only.
        return problem.x_dtype == jnp.bfloat16
    is_16_bit = problem.x_dtype in (jnp.bfloat16, jnp.float16)
    return is_16_bit and (problem.is_narrow or problem.a_dtype == problem.x_dtype)


def warps_share_scales(problem: Problem, fragments: TensorCoreTile) -> bool:
    """Whether a warp's part of every span, also of one that steps back, lies under one scale."""
    return math.gcd(problem.block_terms, problem.terms) % (fragments.terms.span // WARPS) == 0


def holds_scaled_values(problem: Problem) -> bool:
    """Bfloat16 holds any narrow value times a power of two, and an e2m1 times an e4m3."""
    return problem.scale_dtype in (E8M0, E4M3) and problem.x_dtype == jnp.bfloat16
