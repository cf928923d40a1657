"""A mainloop adds up one block's share of the terms. Each kind uses other instructions for it."""

import enum
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.chip import Chip
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.split_k import SplitK, Steps
from jaxops._core.mosaic.tiling import Window
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.weights import Weights


class Scaling(enum.Enum):
    """What a mainloop multiplies by the scales that vary with the terms."""

    VALUES = enum.auto()
    SUMS = enum.auto()
    """Short sums, whose terms share a scale."""
    VECTORS = enum.auto()
    """This needs a tile whose outputs share their scales."""


class Tile(NamedTuple):
    """The `vectors` and `outputs` of one block, and the 2-D refs that it reads."""

    weights: Weights
    x: jax.Ref
    vectors: Window
    outputs: Window
    x_factor: float = 1.0
    """A power of two for the vectors."""

    def load_vectors(self, layout: Layout, terms: Window, dtype: DTypeLike) -> jax.Array:
        if self.x_factor == 1:
            return memory.load(layout, self.x, [self.vectors, terms], dtype)
        wide = memory.load(layout, self.x, [self.vectors, terms], jnp.float32)
        return memory.convert(wide * self.x_factor, dtype)


class Mainloop(Protocol):
    @property
    def result_layout(self) -> Layout: ...

    @property
    def term_span(self) -> int:
        """The fewest terms that it can load."""

    @property
    def scaling(self) -> Scaling: ...

    def narrowed(self) -> "Mainloop":
        """A slow one with the same `result_layout`, whose narrow loads need few registers."""

    def scratch_bytes(self, problem: Problem, tile_outputs: int, step_terms: int) -> int:
        """The shared memory that it allocates."""

    def check(self, problem: Problem, chip: Chip, tile_outputs: int, step_terms: int) -> None:
        """Raises unless it can serve the problem."""

    def sum(self, problem: Problem, tile: Tile, steps: Steps) -> jax.Array:
        """The block's float32 `[vector, output]` sums over its steps."""


class Schedule(NamedTuple):
    """What the planner of a mainloop chooses."""

    mainloop: Mainloop
    tile_outputs: int
    split_k: SplitK


def in_matrix_order[T](transposed: bool, outputs: T, terms: T) -> tuple[T, T]:
    return (terms, outputs) if transposed else (outputs, terms)
