"""The rows of a call, and which of them each block takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from jaxops._core.chip import Chip
from jaxops._core.mosaic.plans import LaunchConfig, require
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.threads import THREADS
from jaxops._core.mosaic.tiling import Index, Selection, Tiles, most_tile_rows
from jaxops._core.shapes import Shape

# More float32 values than this would not fit in a thread's registers.
_MOST_THREAD_ELEMENTS = 160


class RowGrid(NamedTuple):
    """Rows of `length` elements, counted by axes of sizes `extents`.

    A tile takes several rows along `axis`. `strided` rows lie interleaved in memory, and the last
    of the extents counts those.
    """

    extents: Shape
    axis: int
    length: int
    strided: bool

    @classmethod
    def of(cls, extents: Shape, length: int, stride: int, tileable: Sequence[int]) -> "RowGrid":
        """Tiles lie along the longest of the `tileable` axes."""
        axis = max(reversed(tileable), key=lambda at: extents[at])
        return cls((*extents, stride) if stride > 1 else extents, axis, length, stride > 1)

    @property
    def row_count(self) -> int:
        return math.prod(self.extents)

    @property
    def most_height(self) -> int:
        step = math.prod(self.extents[self.axis + 1 :]) * self.length
        return most_tile_rows(self.extents[self.axis], step)

    def tile_counts(self, tile: RowTile) -> Shape:
        counts = {axis: tiles.count for axis, tiles in self._tiles(tile).items()}
        return tuple(counts.get(axis, extent) for axis, extent in enumerate(self.extents))

    def rows(self, tile: RowTile, at: Sequence[Index]) -> Selection:
        """The rows of the tile with these coordinates."""
        tiles = self._tiles(tile)
        return [tiles[axis][index] if axis in tiles else index for axis, index in enumerate(at)]

    def launch(self, tile: RowTile) -> LaunchConfig:
        """A block for each segment of each tile. The last coordinate is the chunk."""
        grid = (*self.tile_counts(tile), tile.chunks)
        return LaunchConfig(grid, tile.cluster_size, tile.reduced_shape)

    def array_type(self, tile: RowTile, row_shape: Shape, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """An array with `row_shape` for each row."""
        return jax.ShapeDtypeStruct(tile.in_memory_order(self.extents, row_shape), dtype)

    def with_tile_axes[T](self, arrays: T, tile: RowTile) -> T:
        """Splits the last axis as the tile does: `length` times the stride, `length`, or 1."""
        last = (self.length, -1) if self.strided else tile.row_shape

        def split(array: jax.Array) -> jax.Array:
            return array.reshape(
                *array.shape[:-1], *(last if array.shape[-1] > 1 else [1] * len(last))
            )

        return jax.tree.map(split, arrays)

    def check(self, tile: RowTile, chip: Chip) -> None:
        """Requires that the tile takes every element once, and stays in bounds."""
        require(tile.threads_per_row * tile.threads_across <= THREADS, "a tile has 128 threads")
        require(tile.height <= self.most_height, f"a tile has at most {self.most_height} rows")
        require(bool(tile.width) == self.strided, "only tiles of strided rows have a width")
        contiguous = self.extents[-1] if self.strided else tile.row_shape[-1]
        require(contiguous % tile.vector_width == 0, "its vectors are aligned")
        require(min(tile.cluster_size, tile.chunks) == 1, "rows go to a cluster or into chunks")
        require(
            tile.segments.count == tile.blocks_per_row,
            f"each of the {tile.blocks_per_row} blocks of a row has a segment of its own",
        )
        spans = tile.layout.spans
        require(tile.height % spans[0] == 0, "a tile is whole spans high")
        require(spans[1] <= tile.row_shape[0], "a row is no shorter than its threads' span")
        if tile.width:
            is_whole = tile.width == contiguous or tile.width % spans[2] == 0
            require(spans[2] <= tile.width <= contiguous and is_whole, "its width fits the stride")
        require(tile.thread_elements <= _MOST_THREAD_ELEMENTS, "a tile fits in registers")
        self.launch(tile).check(chip)

    def _tiles(self, tile: RowTile) -> dict[int, Tiles]:
        sizes = {self.axis: tile.height}
        if tile.width:
            sizes[len(self.extents) - 1] = tile.width
        return {axis: Tiles(self.extents[axis], size) for axis, size in sizes.items()}
