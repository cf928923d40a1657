"""The allclose kernel: resident blocks stream tiles until one of them meets a mismatch."""

import functools
from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.threads import AxisLayout
from jaxops._core.mosaic.tiling import Index, Tiles, Window, strided_count, unravel
from jaxops._core.shapes import full_shape
from jaxops._ops.allclose import batches, math
from jaxops._ops.allclose.pallas.plan import POLL_STEPS, Problem, plan
from jaxops._ops.allclose.signature import Operands, Options

_EVERY_THREAD = Layout.of(AxisLayout())


def run(operands: Operands, options: Options) -> list[jax.Array]:
    flat = batches.flatten(operands, options)
    *batch, length = full_shape(flat)
    dtypes = tuple(each.dtype for each in jax.tree.leaves(flat) if each.shape[-1] == length)
    chosen = choose_plan(plan, Problem(prod(batch), length, dtypes))
    tiles, workers, layout = chosen.tiles, chosen.workers, Layout.of(chosen.threads)
    is_close = functools.partial(math.is_close, equal_nan=options.equal_nan)

    def body(at: list[Index], cluster: Cluster, refs: Operands, parts: jax.Ref) -> None:
        verdict, cluster_number = at
        example, worker = unravel(verdict, batch), cluster_number * cluster.size + cluster.rank
        if chosen.stops_other_blocks:
            stop = pl.get_global(plgpu.SemaphoreType.REGULAR((prod(batch),))).at[verdict]

        def failures(
            test: Callable[[Operands], jax.Array], layout: Layout, window: Window
        ) -> jax.Array:
            """Not zero in the threads that hold an element that fails the test."""
            values = jax.tree.map(
                lambda ref: memory.load(layout, ref, [*example, window], jnp.float32), refs
            )
            return layout.fold(jnp.where(test(values), 0, 1), 0, jnp.bitwise_or)

        def check(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, _ = carry
            window = tiles[worker + step * workers]
            doubts, stopped = failures(math.is_surely_close, layout, window), jnp.int32(0)
            if chosen.stops_other_blocks:
                polls = lax.rem(step, POLL_STEPS) == POLL_STEPS - 1
                stopped = lax.cond(polls, lambda: pl.semaphore_read(stop), lambda: stopped)
            failed = lax.cond(
                jnp.max(doubts | stopped) > 0,
                lambda: jnp.max(failures(is_close, layout, window) | stopped),
                lambda: jnp.int32(0),
            )
            return step + 1, failed

        own_steps = strided_count(tiles.count, worker, workers)
        start = (jnp.int32(0), jnp.int32(0))
        _, failed = lax.while_loop(lambda c: (c[0] < own_steps) & (c[1] == 0), check, start)
        if leftover := length - tiles.extent:
            # A traced number gives the window a 64-bit start where the arrays need one.
            singles = Tiles(length, leftover)
            last = singles[jnp.int32(singles.count - 1)]
            failed |= jnp.max(failures(is_close, _EVERY_THREAD, last))
        if chosen.stops_other_blocks:
            pl.when(failed > 0)(lambda: plgpu.semaphore_signal(stop, memory_scope="gpu"))

        def finish(total: jax.Array) -> None:
            parts[verdict, cluster_number] = jnp.sum(total) == 0

        flag = _EVERY_THREAD.broadcast(failed.astype(jnp.float32), (1,))
        cluster.reduce_to_first(flag, _EVERY_THREAD, finish)

    part_type = jax.ShapeDtypeStruct(chosen.launch.grid, bool)
    parts = launch("allclose", body, flat, part_type, chosen.launch)
    return [parts.all(axis=-1).reshape(batches.verdict_shape(operands, options))]
