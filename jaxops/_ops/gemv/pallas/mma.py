"""`mma.sync` on tiles in registers: for several vectors, fp8 too, at any alignment."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout, slice_axis
from jaxops._core.mosaic.plans import require
from jaxops._core.mosaic.scales import ScaleAxis, gather_scales, window_scales
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.tensor_core import TERMS_PER_INSTRUCTION, TensorCoreTile
from jaxops._core.mosaic.threads import WARPS
from jaxops._core.mosaic.tiling import Window, pieces
from jaxops._ops.gemv.pallas.mainloop import Tile, in_matrix_order
from jaxops._ops.gemv.pallas.problem import Problem


@dataclasses.dataclass(frozen=True)
class MmaMainloop:
    """The vectors' 16-bit dtype holds the matrix's values, so every product is exact."""

    fragments: TensorCoreTile
    scales_sums: bool = False
    """Whether scales go on each warp's sums. The others are powers of two and go on values."""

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
        if problem.transposed:
            aligned &= problem.outputs % self.fragments.outputs_per_lane == 0
        require(aligned, "its loads are aligned")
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
        matrix, layout = self._load_matrix(tile, terms), self.fragments.vectors_layout
        vectors = tile.load_vectors(layout, terms, tile.x.dtype)
        vectors = memory.zero_repeats(layout, vectors, terms, 1)
        if tile.scale is None or not self.scales_sums:
            return self.fragments.multiply(matrix, vectors)

        # Within one span of the terms, each warp has one scale for each output.
        span, transposed, sums = self.term_span, self.fragments.transposed, []
        starts = [(p.start, at) for p in pieces(terms, span) for at in range(0, p.size, span)]
        output_block, term_block = in_matrix_order(transposed, *tile.scale_block)
        for number, (start, offset) in enumerate(starts):
            # Whole scales are skipped by a constant, so the loads share their address registers.
            skip, rest = divmod(offset, term_block)
            bounds = (number * span, (number + 1) * span)
            product = self.fragments.multiply(
                slice_axis(matrix, *bounds, self._term_axis), slice_axis(vectors, *bounds, 1)
            )
            axes = in_matrix_order(
                transposed,
                ScaleAxis(2, tile.outputs.start, output_block),
                ScaleAxis(0, start + rest, term_block, span // WARPS, skip),
            )
            scales = gather_scales(tile.scale, self.fragments.product_layout, product.shape, axes)
            sums.append(product * scales)
        return functools.reduce(jnp.add, sums)

    def _load_matrix(self, tile: Tile, terms: Window) -> jax.Array:
        layout, dtype = self.fragments.matrix_layout, tile.x.dtype
        windows = in_matrix_order(self.fragments.transposed, tile.outputs, terms)
        if tile.scale is None or self.scales_sums:
            matrix = memory.load(layout, tile.a, windows, dtype, tile.code_type)
        else:
            scales = window_scales(tile.scale, layout, windows, tile.scale_block)
            wide = memory.load(layout, tile.a, windows, jnp.float32, tile.code_type)
            matrix = memory.convert(wide * scales, dtype)
        return memory.zero_repeats(layout, matrix, terms, self._term_axis)


def has_exact_products(problem: Problem) -> bool:
    is_16_bit = problem.x_dtype in (jnp.bfloat16, jnp.float16)
    return is_16_bit and (problem.is_fp8 or problem.a_dtype == problem.x_dtype)


def warps_share_scales(problem: Problem, fragments: TensorCoreTile) -> bool:
    """Whether a warp's part of every span, also of one that steps back, lies under one scale."""
    return math.gcd(problem.block_terms, problem.terms) % (fragments.terms.span // WARPS) == 0


def holds_scaled_values(problem: Problem) -> bool:
    """Bfloat16 holds an fp8 value times a power of two, and e8m0 scales come as bytes."""
    return problem.scale_dtype == jnp.uint8 and problem.x_dtype == jnp.bfloat16
