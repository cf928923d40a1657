"""Cuts axes into tiles, and hands tiles to blocks.

Mosaic has no masked loads and operands are never padded, so the last tile of a ragged axis
steps back and overlaps its neighbour. All of this works on Python integers as on traced ones.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.mosaic.plans import INT32_LIMIT
from jaxops._core.shapes import ceil_div, floor_power_of_two

type Index = int | jax.Array


@dataclasses.dataclass(frozen=True)
class Window:
    """A range of an axis. Where `steps_back` holds, it starts `overlap` inside the tile before."""

    start: Index
    size: int
    overlap: int = 0
    steps_back: bool | jax.Array = False


# One entry for each axis of a ref: a window keeps the axis, and an index drops it.
type Selection = Sequence[Window | Index]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Equal tiles, none larger than the axis, that cover an axis."""

    extent: int
    size: int

    @property
    def count(self) -> int:
        return ceil_div(self.extent, self.size)

    def __getitem__(self, number: Index) -> Window:
        if self.count == 1:
            return Window(0, self.size)
        overlap, last_start = -self.extent % self.size, self.extent - self.size
        is_last = number == self.count - 1
        if isinstance(number, int):
            return Window(min(number * self.size, last_start), self.size, overlap, is_last)
        long_axis = self.count * self.size >= INT32_LIMIT
        with jax.enable_x64(long_axis):
            start = (jnp.asarray(number, jnp.int64) if long_axis else number) * self.size
            if overlap:
                start = jnp.minimum(start, last_start)
        return Window(start, self.size, overlap, is_last)


def pieces(window: Window, span: int) -> list[Window]:
    """The loads that cover a window, each a whole number of spans. A ragged last one steps back."""
    whole = window.size // span * span
    if whole == window.size:
        return [window]
    last = Window(window.start + window.size - span, span)
    return [Window(window.start, whole), last] if whole else [last]


def repeats(window: Window, span: int) -> tuple[range, bool | jax.Array]:
    """Which positions of the loaded `pieces` hold an element a second time, and whether they do.

    A tile that can step back must be a whole number of spans, so there is only one such range.
    """
    if window.overlap:
        return range(window.overlap), window.steps_back
    whole = window.size // span * span
    return range(whole, whole + -window.size % span), True


def most_tile_rows(rows: int, row_elements: int) -> int:
    """The tallest tile, a power of two, within which Mosaic's 32-bit offsets reach everything."""
    return floor_power_of_two(min(rows, (INT32_LIMIT - 1) // row_elements))


def unravel(index: Index, extents: Sequence[int]) -> list[Index]:
    """The row-major coordinates of `index`. An axis of size 1 costs nothing."""
    coordinates: list[Index] = [0] * len(extents)
    varying = [axis for axis, extent in enumerate(extents) if extent > 1]
    for axis in reversed(varying[1:]):
        quotient = _divide(index, extents[axis])
        index, coordinates[axis] = quotient, _remainder(index, extents[axis])
    if varying:
        coordinates[varying[0]] = index
    return coordinates


def ravel(coordinates: Sequence[Index], extents: Sequence[int]) -> Index:
    """The row-major index in an array that broadcasts wherever its extent is 1."""
    index: Index = 0
    for coordinate, extent in zip(coordinates, extents, strict=True):
        if extent > 1:
            index = index * extent + coordinate
    return index


def strided_count(total: int, worker: Index, workers: int) -> Index:
    """The length of `range(worker, total, workers)`: a worker's trips in a grid-stride loop."""
    if total % workers == 0:
        return total // workers
    return _divide(total + workers - 1 - worker, workers)


# Indices are never negative, and `//` and `%` on traced ones would spend instructions on the sign.
def _divide(index: Index, divisor: int) -> Index:
    return index // divisor if isinstance(index, int) else lax.div(index, divisor)


def _remainder(index: Index, divisor: int) -> Index:
    return index % divisor if isinstance(index, int) else lax.rem(index, divisor)
