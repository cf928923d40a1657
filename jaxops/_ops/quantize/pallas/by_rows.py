"""The kernel that finds each row's scale and rounds the row to fp8, in one pass."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.chip import Chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.division import encode_quotients
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.plans import LaunchConfig, choose_plan, require
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile import RowTile
from jaxops._core.mosaic.rows.tile_plan import ONE_ARRAY, plan_tile
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index
from jaxops._core.recipes import Fp8


@dataclasses.dataclass(frozen=True)
class Problem:
    grid: RowGrid
    dtype: DType


@dataclasses.dataclass(frozen=True)
class QuantizeRowsPlan:
    problem: Problem
    chip: Chip
    tile: RowTile

    def __post_init__(self) -> None:
        self.problem.grid.check(self.tile, self.chip)
        require(self.tile.chunks == 1, "a block or a cluster holds a whole row")

    @property
    def launch(self) -> LaunchConfig:
        return self.problem.grid.launch(self.tile)


def plan(problem: Problem, chip: Chip) -> QuantizeRowsPlan:
    return QuantizeRowsPlan(problem, chip, plan_tile(problem.grid, problem.dtype, ONE_ARRAY, chip))


def run(x: jax.Array, recipe: Fp8) -> list[jax.Array]:
    """The bytes of a matrix, and the packed scale of each row."""
    rows, length = x.shape
    grid = RowGrid((rows,), axis=0, length=length, strided=False)
    chosen = choose_plan(plan, Problem(grid, x.dtype))
    tile = chosen.tile

    def body(at: list[Index], cluster: Cluster, x_ref: jax.Ref, outputs: list[jax.Ref]) -> None:
        (tile_number, _), (codes_ref, scale_ref) = at, outputs
        view = TileView(tile, grid.rows(tile, [tile_number]), cluster)
        values = view.load(x_ref)
        scales = view.spread(view.find_scales(values, recipe, scale_ref))
        view.store(codes_ref, encode_quotients(tile.layout, values, scales, recipe.dtype))

    types = [
        jax.ShapeDtypeStruct(x.shape, jnp.uint8),
        jax.ShapeDtypeStruct((rows,), fp8.packed_scale_dtype(recipe)),
    ]
    return launch("quantize_rows", body, x, types, chosen.launch)
