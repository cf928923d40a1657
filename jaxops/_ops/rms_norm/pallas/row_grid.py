"""The rows of a call, and which of them each block takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxops._core.mosaic.tiling import INT32_LIMIT, Index, Tiles
from jaxops._core.shapes import Shape, floor_power_of_two
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile


class RowGrid(NamedTuple):
    """The axes that count rows, and the one of them along which a tile takes several.

    Rows that lie side by side in memory are counted by the last of `extents`.
    """

    extents: Shape
    axis: int
    length: int
    side_by_side: bool

    @classmethod
    def of(cls, extents: Shape, length: int, stride: int, tileable: Sequence[int]) -> "RowGrid":
        axis = max(reversed(tileable), key=lambda at: extents[at])
        return cls((*extents, stride) if stride > 1 else extents, axis, length, stride > 1)

    @property
    def most_height(self) -> int:
        # Offsets within a tile are 32-bit.
        reach = (INT32_LIMIT - 1) // (math.prod(self.extents[self.axis + 1 :]) * self.length)
        return floor_power_of_two(min(self.extents[self.axis], reach))

    def counts(self, tile: RowTile) -> Shape:
        counts = {axis: tiles.count for axis, tiles in self._tiles(tile).items()}
        return tuple(counts.get(axis, extent) for axis, extent in enumerate(self.extents))

    def rows(self, tile: RowTile, at: Sequence[Index]) -> Rows:
        tiles = self._tiles(tile)
        return [tiles[axis][index] if axis in tiles else index for axis, index in enumerate(at)]

    def _tiles(self, tile: RowTile) -> dict[int, Tiles]:
        sizes = {self.axis: tile.height}
        if tile.width:
            sizes[len(self.extents) - 1] = tile.width
        return {axis: Tiles(self.extents[axis], size) for axis, size in sizes.items()}

    def shaped[T](self, flat: T, tile: RowTile) -> T:
        """Gives the arrays of `rows.flatten` the tile's axes."""
        last = (self.length, -1) if self.side_by_side else tile.row_shape
        return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], *last), flat)
