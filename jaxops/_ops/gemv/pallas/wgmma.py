"""Hopper's `wgmma` on tiles that TMA streams through shared memory.

Its loads need no registers and never pause, so one block a multiprocessor saturates the memory.
That pays where a block must walk far: down the columns of a large matrix, or along long rows.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import Chip, Instructions
from jaxops._core.mosaic import memory, versions
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.plans import ALLOCATION_BYTES, require
from jaxops._core.mosaic.ptx import sync_block
from jaxops._core.mosaic.split_k import Steps
from jaxops._core.mosaic.tensor_core import CHAINED_INSTRUCTIONS
from jaxops._core.mosaic.threads import LANES, AxisLayout
from jaxops._core.mosaic.tiling import Index, Window
from jaxops._core.shapes import round_up
from jaxops._ops.gemv.pallas.mainloop import Scaling, Tile, in_matrix_order
from jaxops._ops.gemv.pallas.problem import Problem

# An instruction takes 64 outputs and 16 terms.
TILE_OUTPUTS = 64
CHAIN_TERMS = CHAINED_INSTRUCTIONS * 16

# Shared memory holds 16-bit arrays in swizzled tiles of this shape, and only in whole ones.
_SWIZZLE_ROWS, _SWIZZLE_COLUMNS = 8, 64
_SWIZZLED = (
    plgpu.TilingTransform((_SWIZZLE_ROWS, _SWIZZLE_COLUMNS)),  # type: ignore[abstract]
    plgpu.SwizzleTransform(128),  # type: ignore[abstract]
)
_ACCUMULATOR = Layout(plgpu.Layout.WGMMA, (TILE_OUTPUTS, _SWIZZLE_ROWS))


def can_serve(problem: Problem, chip: Chip) -> bool:
    rows, columns = in_matrix_order(problem.transposed, problem.outputs, problem.terms)
    return (
        Instructions.WGMMA in chip.instructions
        and problem.a_dtype == problem.x_dtype
        and problem.x_dtype in (jnp.bfloat16, jnp.float16)
        and rows % _SWIZZLE_ROWS == 0
        and columns % _SWIZZLE_COLUMNS == problem.terms % _SWIZZLE_COLUMNS == 0
        and (problem.vectors <= _SWIZZLE_ROWS or problem.vectors % _SWIZZLE_ROWS == 0)
        and problem.outputs >= TILE_OUTPUTS
    )


def padded_vectors(vectors: int) -> int:
    return round_up(vectors, _SWIZZLE_ROWS)


@dataclasses.dataclass(frozen=True)
class WgmmaMainloop:
    """The matrix and the vectors have one 16-bit dtype, so every product is exact."""

    transposed: bool
    stages: int

    @property
    def result_layout(self) -> Layout:
        return Layout.of(AxisLayout(), AxisLayout(warps=TILE_OUTPUTS // LANES, lanes=LANES))

    @property
    def term_span(self) -> int:
        return CHAIN_TERMS

    @property
    def scaling(self) -> Scaling:
        return Scaling.VALUES

    def narrowed(self) -> "WgmmaMainloop":
        return self

    def scratch_bytes(self, problem: Problem, tile_outputs: int, step_terms: int) -> int:
        vectors = padded_vectors(problem.vectors)
        stage = (TILE_OUTPUTS + vectors) * step_terms * problem.a_dtype.itemsize
        sums, barriers = 4 * TILE_OUTPUTS * vectors, ALLOCATION_BYTES
        return self.stages * stage + sums + barriers

    def check(self, problem: Problem, chip: Chip, tile_outputs: int, step_terms: int) -> None:
        require(can_serve(problem, chip), "wgmma serves the chip, the dtypes and the alignment")
        require(tile_outputs == TILE_OUTPUTS, f"a wgmma tile has {TILE_OUTPUTS} outputs")
        require(self.stages >= 1, "its pipeline has a stage")

    def sum(self, problem: Problem, tile: Tile, steps: Steps) -> jax.Array:
        vectors = padded_vectors(tile.vectors.size)
        matrix_shape = in_matrix_order(self.transposed, TILE_OUTPUTS, steps.size)
        return pl.run_scoped(
            functools.partial(self._stream, tile, steps),
            plgpu.SMEM(
                (self.stages, *matrix_shape), tile.weights.words.dtype, transforms=_SWIZZLED
            ),
            plgpu.SMEM(
                (self.stages, vectors, steps.size), tile.weights.words.dtype, transforms=_SWIZZLED
            ),
            plgpu.SMEM((TILE_OUTPUTS, vectors), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=self.stages),
        )

    def _stream(
        self,
        tile: Tile,
        steps: Steps,
        a_stages: jax.Ref,
        x_stages: jax.Ref,
        transposed_sums: jax.Ref,
        arrived: jax.Ref,
    ) -> jax.Array:
        own_steps = steps.total_count
        outputs = pl.ds(tile.outputs.start, tile.outputs.size)
        # TMA fills in zeros past the last term and the last vector.
        copy = functools.partial(plgpu.copy_gmem_to_smem, oob_mode=plgpu.OOBFillMode.ZEROS)
        vectors = pl.ds(jnp.int32(0), x_stages.shape[1])

        def fetch(step: Index, _: None = None) -> None:
            stage = lax.rem(step, self.stages)
            terms = pl.ds(jnp.int32(steps.whole(step).start), steps.size)
            window = in_matrix_order(self.transposed, outputs, terms)
            copy(tile.weights.words.at[window], a_stages.at[stage], arrived.at[stage])
            copy(tile.x.at[vectors, terms], x_stages.at[stage], arrived.at[stage])

        def add_step(step: Index, sums: jax.Array) -> jax.Array:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(arrived.at[stage])
            starts = range(0, steps.size, CHAIN_TERMS)
            chains = [self._multiply(a_stages.at[stage], x_stages.at[stage], at) for at in starts]
            sync_block()
            pl.when(step + self.stages < own_steps)(lambda: fetch(step + self.stages))
            return sums + functools.reduce(jnp.add, chains)

        lax.fori_loop(0, jnp.minimum(self.stages, own_steps), fetch, None)
        sums = lax.fori_loop(0, own_steps, add_step, _ACCUMULATOR.zeros(transposed_sums.shape))
        # The accumulator is `[output, vector]`, and shared memory turns it round.
        versions.store(transposed_sums, sums)
        sync_block()
        selection = [tile.vectors, Window(0, TILE_OUTPUTS)]
        return memory.load(self.result_layout, transposed_sums.at[...].transpose((1, 0)), selection)

    def _multiply(self, a: jax.Ref, x: jax.Ref, start: int) -> jax.Array:
        terms = pl.ds(start, CHAIN_TERMS)
        left = a.at[terms, :].transpose((1, 0)) if self.transposed else a.at[:, terms]

        def chain(accumulator: Any) -> jax.Array:
            plgpu.wgmma(accumulator, left, x.at[:, terms].transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(chain, plgpu.ACC((left.shape[0], x.shape[0]), jnp.float32))
