"""Cuts axes into tiles, and deals tiles to blocks.

Mosaic has no masked loads and operands are never padded, so the last tile of a ragged axis
steps back and overlaps its neighbour.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.shapes import ceil_div

type Index = int | jax.Array

INT32_LIMIT = 2**31


@dataclasses.dataclass(frozen=True)
class Window:
    """A range of an axis. Where `steps_back` holds, it starts `overlap` inside the tile before."""

    start: Index
    size: int
    overlap: int = 0
    steps_back: Any = False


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
        overlap = -self.extent % self.size
        is_last = number == self.count - 1
        long_axis = self.count * self.size >= INT32_LIMIT
        with jax.enable_x64(long_axis):
            start = (jnp.asarray(number, jnp.int64) if long_axis else number) * self.size
            if overlap:
                start = jnp.minimum(start, self.extent - self.size)
        return Window(start, self.size, overlap, is_last)


def unravel(index: Index, extents: Sequence[int]) -> list[Index]:
    """The row-major coordinates of `index`. An axis of size 1 costs nothing."""
    coordinates: list[Index] = [0] * len(extents)
    varying = [axis for axis, extent in enumerate(extents) if extent > 1]
    for axis in reversed(varying[1:]):
        coordinates[axis] = lax.rem(index, extents[axis])
        index = lax.div(index, extents[axis])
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


def share(total: int, worker: Index, workers: int) -> Index:
    """How many of `total` items a worker gets when they are dealt out in turn."""
    if total % workers == 0:
        return total // workers
    return lax.div(total + workers - 1 - worker, workers)
