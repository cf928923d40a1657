"""Long rows in one launch, read from memory once: a decoupled look-back.

Each block publishes the statistics of one chunk. It then normalises the chunk of a lower ticket:
by then the statistics of that chunk's whole row are out, and its elements are still in L2.
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxops._core.mosaic.global_exchange import GlobalExchange
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.threads import LANES
from jaxops._core.mosaic.tiling import Index, Window, unravel
from jaxops._ops.rms_norm.pallas.forward_plan import WORDS_PER_CHUNK, ForwardPlan
from jaxops._ops.rms_norm.pallas.statistics import Statistics, WholeRows, merge
from jaxops._ops.rms_norm.pallas.statistics_plan import statistics_tile


def run_block(
    plan: ForwardPlan,
    block: Index,
    streams: Sequence[jax.Ref],
    read: Callable[[TileView], Statistics],
    normalise: Callable[[TileView, Callable[[], WholeRows]], None],
) -> None:
    """`read` loads from the `streams`. `normalise` gets a function that waits for the rows."""
    grid, tile = plan.problem.grid, plan.tile
    chunk_count = grid.row_count * tile.chunks
    exchange = GlobalExchange.allocate(grid.row_count, tile.chunks, WORDS_PER_CHUNK)

    def locate(number: Index) -> tuple[TileView, Index]:
        row, chunk = unravel(number, (grid.row_count, tile.chunks))
        return TileView(tile, grid.rows(tile, unravel(row, grid.extents)), chunk=chunk), row

    # In practice a ticket is near the block's own number, so some block soon needs this chunk.
    # Fetching it now hides the time that the ticket takes.
    @pl.when(block < chunk_count)
    def _prefetch() -> None:
        view, _ = locate(block)
        for ref in streams:
            view.prefetch(ref)

    ticket = exchange.take_ticket()

    @pl.when(ticket < chunk_count)
    def _publish() -> None:
        view, row = locate(ticket)
        scale, squares, _ = merge(view, read(view))
        exchange.publish(row, view.chunk, lax.concatenate([scale, squares], 0))

    @pl.when(ticket >= plan.look_back)
    def _normalise() -> None:
        view, row = locate(ticket - plan.look_back)
        normalise(view, lambda: _wait_for_row(exchange, view, row))


def _wait_for_row(exchange: GlobalExchange, chunk: TileView, row: Index) -> WholeRows:
    # Each warp merges the statistics for itself, and so waits for no other.
    holder = TileView(statistics_tile(chunk.tile, chunk.tile.chunks, LANES), [Window(0, 1)])

    def read(words: jax.Ref) -> Statistics:
        return holder.load_all(Statistics(words.at[:, :, 0], words.at[:, :, 1]))

    return WholeRows(chunk, exchange.collect(row, read), holder)
