"""The forward kernel: a block reads a tile of rows once, and normalises it in registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import fp8
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import THREADS
from jaxops._core.mosaic.team import LARGEST_TEAM, Team
from jaxops._core.mosaic.tiling import Index, Tiles
from jaxops._core.shapes import full_shape
from jaxops._ops.rms_norm import math, rows
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile, tile_axis, tile_refusal
from jaxops._ops.rms_norm.signature import Operands, Options

# A thread has registers for 64 elements.
LONGEST_ALONE = 64 * THREADS
LONGEST_ROW = LARGEST_TEAM * LONGEST_ALONE


def refusal(operands: Operands, options: Options) -> str | None:
    return tile_refusal(operands, options, LONGEST_ROW)


def drawback(operands: Operands, options: Options) -> str | None:
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    shape, length = full_shape(operands), rows.row_length(operands, options)
    flat, (extents,) = rows.flatten(operands, options)
    recipe, stored = options.recipe, operands.sum_dtype
    group = options.group(shape) if recipe else length
    axis, available_rows = tile_axis(extents, range(len(extents)), length)
    planned = RowTile.plan(
        length,
        stored,
        available_rows,
        longest_alone=LONGEST_ALONE,
        longest_run=8,
        group=group if group < length else None,
    )
    tiles = Tiles(extents[axis], planned.height)

    def body(at: list[Index], team: Team, inputs: Operands, outputs: Any) -> None:
        y_ref, scale_ref, sum_ref = outputs
        tile = planned.in_team(team)
        own_rows = [*at[:axis], tiles[at[axis]], *at[axis + 1 :]]
        y, residual, weight, bias = (tile.load(ref, own_rows) for ref in inputs)
        if residual is not None:
            total = (y + residual).astype(stored)
            tile.store(sum_ref, own_rows, total)
            y = total.astype(jnp.float32)
        if options.eps is not None:
            unit = math.normalise(tile, y, stored, options.eps).unit
            y = math.affine(unit, weight, bias, options.weight_offset)
        tile.store(
            y_ref, own_rows, _quantize(tile, own_rows, y, recipe, scale_ref) if recipe else y
        )

    def array_type(row_shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*extents, *row_shape), dtype)

    output_types = (
        array_type(planned.row_shape, jnp.uint8 if recipe else options.out_dtype),
        array_type(planned.row_shape[:-1], fp8.packed_scale_dtype(recipe)) if recipe else None,
        None if operands.residual is None else array_type(planned.row_shape, stored),
    )
    results = launch(
        "rms_norm",
        body,
        jax.tree.map(lambda array: array.reshape(*array.shape[:-1], *planned.row_shape), flat),
        output_types,
        grid=(*extents[:axis], tiles.count, *extents[axis + 1 :]),
        team_size=planned.team_size,
        swapped_shape=planned.swapped_shape,
    )
    return [result.reshape(*shape[:-1], -1) for result in jax.tree.leaves(results)]


def _quantize(
    tile: RowTile, own_rows: Rows, y: jax.Array, recipe: fp8.Fp8, scale_ref: Any
) -> jax.Array:
    """Stores the scales, and returns the bytes."""
    scale = fp8.scale_for(tile.largest(fp8.finite_size(y)), recipe)
    selection = [*own_rows, tile.columns] if tile.group else own_rows

    def store() -> None:
        tile.layout.without(scale.ndim).store(scale_ref, selection, fp8.pack_scale(scale, recipe))

    if tile.team_size > 1 and not tile.group:
        lax.cond(tile.team.rank == 0, store, lambda: None)
    else:
        store()
    return fp8.encode(y * tile.spread(1 / scale), recipe.dtype)
