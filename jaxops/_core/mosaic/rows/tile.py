"""The shape of a tile of rows that a block keeps in registers."""

import dataclasses
import math
from collections.abc import Sequence

from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.threads import THREADS, row_major
from jaxops._core.mosaic.tiling import Tiles
from jaxops._core.shapes import Shape, ceil_div

# The norm reduces its squares at up to three scales, stacked so that they share one exchange.
_MOST_STACKED_SUMS = 3


@dataclasses.dataclass(frozen=True)
class RowTile:
    """`height` rows of `length` elements, or one block's segment of them.

    The tile's axes are `[height, length]`, with two variations. With a `group`, they are
    `[height, groups, group]`. With a `width`, the rows are strided: that many lie interleaved in
    memory, and the axes are `[height, length, width]`. Vectors lie along the last axis.
    """

    length: int
    vector_width: int
    threads_per_row: int
    height: int
    width: int | None = None
    threads_across: int = 1
    """The threads along the `width`."""
    group: int | None = None
    """The elements that share a scale, if fewer than a row."""
    cluster_size: int = 1
    """The blocks of a cluster that share a row, and reduce through shared memory."""
    chunks: int = 1
    """The blocks that share a row without a cluster. They cannot reduce over the whole row."""

    @property
    def layout(self) -> Layout:
        threads_down = min(self.height, THREADS // (self.threads_per_row * self.threads_across))
        threads = [threads_down, self.threads_per_row]
        if self.width:
            threads.append(self.threads_across)
        if self.group:
            threads_per_group = self.group // self.vector_width
            threads[1:] = self.threads_per_row // threads_per_group, threads_per_group
        return Layout.of(*row_major(*threads, vector_width=self.vector_width))

    @property
    def per_row_layout(self) -> Layout:
        """That of one number for each row."""
        return self.layout.without(*range(1, 1 + len(self.row_shape)))

    @property
    def row_shape(self) -> Shape:
        return (self.length // self.group, self.group) if self.group else (self.length,)

    @property
    def blocks_per_row(self) -> int:
        return self.cluster_size * self.chunks

    @property
    def shape(self) -> Shape:
        """In registers, so with the elements that a ragged edge repeats."""
        outer, *inner = self.row_shape
        sizes = [self.height, ceil_div(outer, self.blocks_per_row), *inner]
        return self.layout.padded_shape([*sizes, self.width] if self.width else sizes)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def thread_elements(self) -> int:
        return self.elements // math.prod(self.layout.spans) * self.vector_width

    @property
    def segments(self) -> Tiles:
        """The blocks' parts of a row's first axis."""
        return Tiles(self.row_shape[0], min(self.row_shape[0], self.shape[1]))

    @property
    def reduced_shape(self) -> Shape:
        """The most that a cluster reduces at once."""
        return (_MOST_STACKED_SUMS * self.height, *(self.shape[2:] if self.width else ()))

    def in_memory_order[T](self, rows: Sequence[T], within_row: Sequence[T]) -> tuple[T, ...]:
        """Joins entries for the axes that count rows to entries for a row's own axes."""
        return (*rows[:-1], *within_row, rows[-1]) if self.width else (*rows, *within_row)
