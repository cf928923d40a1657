"""Tensor-core products of tiles that the copy engine streams through shared memory.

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

from jaxops._core.mosaic import versions
from jaxops._core.mosaic.layout import Deal, Layout
from jaxops._core.mosaic.ptx import sync_block
from jaxops._core.mosaic.tiling import Index, Window, share
from jaxops._core.shapes import ceil_div, round_up
from jaxops._ops.gemv.pallas.work import Block, Steps, in_matrix_order

# Shared memory holds 16-bit tiles of this shape, and arrays must be made of whole ones.
SHARED_TILE = (8, 64)
TILE_OUTPUTS = 64
# The tensor cores truncate as they add, so only eight instructions share an accumulator.
CHAIN_TERMS = 128

_SWIZZLED = (plgpu.TilingTransform(SHARED_TILE), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_ACCUMULATOR = Layout(plgpu.Layout.WGMMA, (TILE_OUTPUTS, 8))


@dataclasses.dataclass(frozen=True)
class PipelinedProduct:
    """The matrix and the vectors have one 16-bit dtype, so every product is exact."""

    transposed: bool
    stages: int

    @property
    def result_layout(self) -> Layout:
        return Layout.of(Deal(), Deal(warps=2, lanes=32))

    def sum(self, block: Block, steps: Steps) -> jax.Array:
        vectors = round_up(block.vectors.size, SHARED_TILE[0])
        tile_shape = in_matrix_order(self.transposed, block.outputs.size, steps.size)
        return pl.run_scoped(
            functools.partial(self._stream, block, steps),
            plgpu.SMEM((self.stages, *tile_shape), block.a.dtype, transforms=_SWIZZLED),
            plgpu.SMEM((self.stages, vectors, steps.size), block.a.dtype, transforms=_SWIZZLED),
            plgpu.SMEM((block.outputs.size, vectors), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=self.stages),
        )

    def _stream(
        self, block: Block, steps: Steps, tiles: Any, factors: Any, turned: Any, arrived: Any
    ) -> jax.Array:
        own_steps = share(ceil_div(steps.terms, steps.size), steps.worker, steps.workers)
        outputs = pl.ds(block.outputs.start, block.outputs.size)
        # The copy engine fills in zeros past the last term and the last vector.
        copy = functools.partial(plgpu.copy_gmem_to_smem, oob_mode=plgpu.OOBFillMode.ZEROS)
        vectors = pl.ds(jnp.int32(0), factors.shape[1])

        def fetch(step: Index, _: None = None) -> None:
            stage, terms = (
                lax.rem(step, self.stages),
                pl.ds(jnp.int32(steps.start(step)), steps.size),
            )
            window = in_matrix_order(self.transposed, outputs, terms)
            copy(block.a.at[window], tiles.at[stage], arrived.at[stage])
            copy(block.x.at[vectors, terms], factors.at[stage], arrived.at[stage])

        def add_step(step: Index, sums: jax.Array) -> jax.Array:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(arrived.at[stage])
            starts = range(0, steps.size, CHAIN_TERMS)
            chains = [self._multiply(tiles.at[stage], factors.at[stage], start) for start in starts]
            sync_block()
            pl.when(step + self.stages < own_steps)(lambda: fetch(step + self.stages))
            return sums + functools.reduce(jnp.add, chains)

        lax.fori_loop(0, jnp.minimum(self.stages, own_steps), fetch, None)
        versions.store(
            turned, lax.fori_loop(0, own_steps, add_step, _ACCUMULATOR.zeros(turned.shape))
        )
        sync_block()
        selection = [block.vectors, Window(0, block.outputs.size)]
        return self.result_layout.load(turned.transpose((1, 0)), selection)

    def _multiply(self, tile: Any, factors: Any, start: int) -> jax.Array:
        terms = pl.ds(start, CHAIN_TERMS)
        left = tile.at[terms, :].transpose((1, 0)) if self.transposed else tile.at[:, terms]

        def chain(accumulator: Any) -> jax.Array:
            plgpu.wgmma(accumulator, left, factors.at[:, terms].transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(chain, plgpu.ACC((left.shape[0], factors.shape[0]), jnp.float32))
