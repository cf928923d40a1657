"""The kernel that divides a tile by given scales and rounds it to fp8."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.division import encode_quotients
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.plans import LaunchConfig, choose_plan, require
from jaxops._core.mosaic.scales import window_scales
from jaxops._core.mosaic.threads import LANES, THREADS, AxisLayout, divide_row, row_major
from jaxops._core.mosaic.tiling import Index, Tiles, most_tile_rows, ravel, unravel

# A thread holds a scale beside each element, so it takes half as many as for a row's norm.
_THREAD_ELEMENTS = 32
_WIDEST_VECTOR = 8


@dataclasses.dataclass(frozen=True)
class Problem:
    matrices: int
    rows: int
    columns: int
    dtype: DType


@dataclasses.dataclass(frozen=True)
class EncodePlan:
    problem: Problem
    chip: Chip
    threads: tuple[AxisLayout, ...]
    tile_shape: tuple[int, int]

    def __post_init__(self) -> None:
        require(self.problem.columns % self.threads[1].vector_width == 0, "its loads are aligned")
        for tiles, threads in zip(self.tiles, self.threads, strict=True):
            require(0 < tiles.size <= tiles.extent, "a tile lies within the matrix")
            require(tiles.size % threads.span == 0, "a tile is whole spans")
        self.launch.check(self.chip)

    @property
    def tiles(self) -> tuple[Tiles, Tiles]:
        height, width = self.tile_shape
        return Tiles(self.problem.rows, height), Tiles(self.problem.columns, width)

    @property
    def launch(self) -> LaunchConfig:
        return LaunchConfig((self.problem.matrices, *(tiles.count for tiles in self.tiles)))


def plan(problem: Problem, chip: Chip) -> EncodePlan:
    """A tile is as tall as it can be, because the rows of a block share its scale."""
    most_rows = most_tile_rows(problem.rows, problem.columns)
    wanted_threads = max(LANES, THREADS // most_rows)
    threads, width = divide_row(problem.columns, problem.dtype, wanted_threads, _WIDEST_VECTOR)
    down, across = row_major(min(most_rows, THREADS // threads), threads, vector_width=width)
    thread_loads = _THREAD_ELEMENTS // width
    loads_down = min(most_rows // down.span, thread_loads)
    loads_across = min(problem.columns // across.span, thread_loads // loads_down)
    tile_shape = (loads_down * down.span, loads_across * across.span)
    return EncodePlan(problem, chip, (down, across), tile_shape)


def run(x: jax.Array, scale: jax.Array, block: tuple[int, int], dtype: DType) -> jax.Array:
    batch, (rows, columns) = jnp.broadcast_shapes(x.shape[:-2], scale.shape[:-2]), x.shape[-2:]
    chosen = choose_plan(plan, Problem(math.prod(batch), rows, columns, x.dtype))
    layout = Layout.of(*chosen.threads)

    def body(at: list[Index], _: Cluster, inputs: list[jax.Ref], codes: jax.Ref) -> None:
        (flat_matrix, *tile_at), (x_ref, scale_ref) = at, inputs
        matrix = unravel(flat_matrix, batch)
        windows = [tiles[number] for tiles, number in zip(chosen.tiles, tile_at, strict=True)]
        values = memory.load(layout, x_ref, [*matrix, *windows], jnp.float32)
        scales = window_scales(
            scale_ref.at[ravel(matrix, scale.shape[:-2])], layout, windows, block
        )
        encoded = encode_quotients(layout, values, scales, dtype)
        memory.store(layout, codes, [*matrix, *windows], encoded)

    inputs = [x, scale.reshape(-1, *scale.shape[-2:])]
    codes_type = jax.ShapeDtypeStruct((*batch, rows, columns), jnp.uint8)
    return launch("quantize", body, inputs, codes_type, chosen.launch)
