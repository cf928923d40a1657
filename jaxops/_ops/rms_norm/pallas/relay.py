"""Long rows in one launch, read from memory once.

Each block posts its notes on one part of a row. It then finishes a part that an earlier block read:
the notes on that part's whole row are posted by then, and its elements are still in the L2 cache.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.board import Board
from jaxops._core.mosaic.layout import LANES
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index, Window, unravel
from jaxops._ops.rms_norm.pallas.row_grid import RowGrid
from jaxops._ops.rms_norm.pallas.summary import Notes, Summary, merge, read_notes, tile_of_notes
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile
from jaxops._ops.rms_norm.pallas.tile_plan import SHARE_ELEMENTS, in_parts

# Every block reads all the notes on its row.
MOST_PARTS = 512
# Beyond one row. With 1 MB blocks had to wait, and with 8 MB most parts had left the cache.
LAG_BYTES = 3 * 2**20


@dataclasses.dataclass(frozen=True)
class Relay:
    grid: RowGrid
    tile: RowTile
    lag: int
    """How many blocks lie between a part's notes and its result."""

    @classmethod
    def plan(cls, grid: RowGrid, tile: RowTile, dtype: DType) -> "Relay | None":
        # Rows side by side have too many notes, and the interpreter has no board.
        if tile.parts == 1 or tile.width or target_chip().interpreted:
            return None
        tile = tile if tile.parts <= MOST_PARTS else in_parts(tile, 2 * SHARE_ELEMENTS)
        lag = tile.parts + LAG_BYTES // (tile.shape[1] * dtype.itemsize)
        parts = math.prod(grid.extents) * tile.parts
        return cls(grid, tile, min(lag, parts)) if tile.parts <= MOST_PARTS else None

    @property
    def blocks(self) -> int:
        return math.prod(self.grid.extents) * self.tile.parts + self.lag

    def run(
        self,
        block: Index,
        read: Callable[[RowTile, Rows], Notes],
        finish: Callable[[RowTile, Rows, Callable[[], Summary]], None],
    ) -> None:
        row_count = math.prod(self.grid.extents)
        board = Board.open(row_count, self.tile.parts, 2)

        def locate(block: Index) -> tuple[RowTile, Rows, Index]:
            row, part = unravel(block, (row_count, self.tile.parts))
            rows = self.grid.rows(self.tile, unravel(row, self.grid.extents))
            return self.tile.placed(Team(), part), rows, row

        @pl.when(block < self.blocks - self.lag)
        def _post() -> None:
            tile, rows, row = locate(block)
            notes = merge(tile, read(tile, rows))
            board.post(row, tile.part, lax.concatenate(jax.tree.leaves(notes), 0))

        @pl.when(block >= self.lag)
        def _finish() -> None:
            tile, rows, row = locate(block - self.lag)
            finish(tile, rows, lambda: _collect(board, tile, row))


def _collect(board: Board, part: RowTile, row: Index) -> Summary:
    # Each warp adds up the notes for itself, and waits for no other.
    tile = tile_of_notes(part.parts, part, LANES)

    def read(inbox: Any) -> Notes:
        return read_notes(tile, [Window(0, 1)], Notes(inbox.at[:, :, 0], inbox.at[:, :, 1], None))

    return Summary(part, board.collect(row, read), tile)
