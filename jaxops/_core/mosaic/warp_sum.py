"""Adds up the warps' partial sums through shared memory.

Mosaic's own sum takes two barriers for every four registers, and leaves all totals in every warp.
This takes two in all, and shares the totals out among the threads.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.mosaic import versions
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.ptx import sync_block
from jaxops._core.mosaic.threads import WARPS
from jaxops._core.shapes import Shape

# Keeps the rows that a warp writes at once in different banks.
_PADDING = 4


def warp_sum_bytes(shape: Shape) -> int:
    rows, columns = shape
    return 4 * WARPS * rows * (columns + _PADDING)


def sum_over_warps(partials: jax.Array, result_layout: Layout) -> jax.Array:
    """From float32 `[warp, row, column]`."""
    _, rows, columns = partials.shape

    def exchange(buffer: jax.Ref) -> jax.Array:
        versions.store(buffer.at[:, :, :columns], partials)
        sync_block()
        load = functools.partial(plgpu.load, layout=result_layout.mosaic, optimized=False)
        parts = [load(buffer.at[warp, :, :columns]) for warp in range(WARPS)]
        # The buffer may be used again.
        sync_block()
        return functools.reduce(jnp.add, parts)

    return pl.run_scoped(exchange, plgpu.SMEM((WARPS, rows, columns + _PADDING), jnp.float32))
