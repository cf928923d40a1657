"""The allclose kernel: resident blocks stream tiles until one of them meets a mismatch."""

import dataclasses
import functools
from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import THREADS, VECTOR_BYTES, Deal, Layout, deal_axes, widest_run
from jaxops._core.mosaic.occupancy import fitting_teams
from jaxops._core.mosaic.team import LARGEST_TEAM, Team
from jaxops._core.mosaic.tiling import Index, Tiles, Window, share
from jaxops._core.shapes import ceil_div, floor_power_of_two, full_shape
from jaxops._ops.allclose import batches, math
from jaxops._ops.allclose.signature import Operands, Options

# Looking for another block's mismatch at every step cost 5%; at every sixteenth, nothing.
POLL_STEPS = 16
RESIDENT_BLOCKS = 4
_EVERY_THREAD = Layout.of(Deal())


@dataclasses.dataclass(frozen=True)
class Plan:
    layout: Layout
    tiles: Tiles
    teams: int
    """Each writes a verdict of its own. If there are several, XLA joins them."""
    team_size: int


refusal = batches.refusal


def drawback(operands: Operands, options: Options) -> str | None:
    return None


def plan(verdicts: int, length: int, streams: list[jax.Array]) -> Plan:
    widest = max((each.dtype for each in streams), key=lambda dtype: dtype.itemsize)
    # A lone array is aligned whatever its length. Its last few elements are checked singly.
    run = widest_run(floor_power_of_two(length) if verdicts == 1 else length, widest)
    (deal,) = deal_axes(min(THREADS, floor_power_of_two(length // run)), run=run)
    granules = length // deal.granule
    wanted = max(1, 8 * VECTOR_BYTES // (run * widest.itemsize * len(streams)))

    def tiles_of(size: int) -> Tiles:
        return Tiles(length - length % run, deal.granule * min(size, granules))

    resident = fitting_teams(1, RESIDENT_BLOCKS)
    if granules < LARGEST_TEAM * 2 * wanted and verdicts * LARGEST_TEAM <= max(
        resident, LARGEST_TEAM
    ):
        # One cluster gives the verdict in one launch.
        tiles = tiles_of(max(2, ceil_div(ceil_div(length, deal.granule), LARGEST_TEAM)))
        return Plan(Layout.of(deal), tiles, 1, tiles.count)
    tiles = tiles_of(min(wanted, ceil_div(verdicts * granules, resident)))
    teams = resident // verdicts if 2 * verdicts <= resident else ceil_div(tiles.count, POLL_STEPS)
    return Plan(Layout.of(deal), tiles, min(tiles.count, teams), 1)


def run(operands: Operands, options: Options) -> list[jax.Array]:
    flat = batches.flatten(operands, options)
    *batch, length = full_shape(flat)
    chosen = plan(prod(batch), length, [a for a in jax.tree.leaves(flat) if a.shape[-1] == length])
    tiles, workers = chosen.tiles, chosen.teams * chosen.team_size
    is_close = functools.partial(math.is_close, equal_nan=options.equal_nan)
    # The interpreter has no semaphores. They only save time, so the verdict is the same.
    signals = tiles.count >= 2 * POLL_STEPS * workers and not target_chip().interpreted

    def body(at: list[Index], team: Team, inputs: Operands, verdicts: Any) -> None:
        *example, team_number = at
        worker = team_number * team.size + team.rank
        if signals:
            semaphores = pl.get_global(plgpu.SemaphoreType.REGULAR((prod(batch),)))
            stop = semaphores.at[lax.div(lax.axis_index("block"), chosen.teams)]

        def failures(test: Callable[[Operands], jax.Array], layout: Layout, window: Window) -> Any:
            values = jax.tree.map(
                lambda ref: layout.load(ref, [*example, window], jnp.float32), inputs
            )
            return layout.fold(jnp.where(test(values), 0, 1), 0, jnp.bitwise_or)

        def check(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, _ = carry
            window = tiles[worker + step * workers]
            doubts, stopped = failures(math.is_surely_close, chosen.layout, window), jnp.int32(0)
            if signals:
                polls = lax.rem(step, POLL_STEPS) == POLL_STEPS - 1
                stopped = lax.cond(polls, lambda: pl.semaphore_read(stop), lambda: stopped)
            failed = lax.cond(
                jnp.max(doubts | stopped) > 0,
                lambda: jnp.max(failures(is_close, chosen.layout, window) | stopped),
                lambda: jnp.int32(0),
            )
            return step + 1, failed

        own_steps = share(tiles.count, worker, workers)
        start = (jnp.int32(0), jnp.int32(0))
        _, failed = lax.while_loop(lambda c: (c[0] < own_steps) & (c[1] == 0), check, start)
        if leftover := length - tiles.extent:
            singles = Tiles(length, leftover)
            failed |= jnp.max(
                failures(is_close, _EVERY_THREAD, singles[jnp.int32(singles.count - 1)])
            )
        if signals:
            pl.when(failed > 0)(lambda: plgpu.semaphore_signal(stop, memory_scope="gpu"))

        def finish(total: jax.Array) -> None:
            verdicts[(*example, team_number)] = jnp.sum(total) == 0

        flag = _EVERY_THREAD.broadcast(failed.astype(jnp.float32), (1,))
        team.sum_in_leader(flag, _EVERY_THREAD, finish)

    verdicts = launch(
        "allclose",
        body,
        flat,
        jax.ShapeDtypeStruct((*batch, chosen.teams), bool),
        grid=(*batch, chosen.teams),
        team_size=chosen.team_size,
        swapped_shape=(1,),
    )
    return [verdicts.all(axis=-1).reshape(batches.verdict_shape(operands, options))]
