"""The forward kernel: a block reads a tile of rows once, and normalises it in registers."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.dtypes import promote
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import THREADS
from jaxops._core.mosaic.team import LARGEST_TEAM, Team
from jaxops._core.mosaic.tiling import Index, Tiles
from jaxops._core.shapes import full_shape
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.pallas.rows import RowTile, row_length, row_refusal, row_shapes, tile_axis
from jaxops._ops.rms_norm.signature import Operands, Options

# A thread has registers for 64 elements.
LONGEST_ALONE = 64 * THREADS
LONGEST_ROW = LARGEST_TEAM * LONGEST_ALONE


def refusal(operands: Operands, options: Options) -> str | None:
    return row_refusal(operands, options, LONGEST_ROW)


def drawback(operands: Operands, options: Options) -> str | None:
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    arrays, tree = jax.tree.flatten(operands)
    shape, length = full_shape(operands), row_length(operands, options)
    extents, *shapes = row_shapes([shape, *(array.shape for array in arrays)], options)
    flat = tree.unflatten(a.reshape(*s, length) for a, s in zip(arrays, shapes, strict=True))
    has_residual = operands.residual is not None
    stored = promote(operands.x, operands.residual) if has_residual else operands.x.dtype

    axis, available_rows = tile_axis(extents, range(len(extents)), length)
    planned = RowTile.plan(
        length, stored, available_rows, longest_alone=LONGEST_ALONE, longest_run=8
    )
    tiles = Tiles(extents[axis], planned.height)

    def body(at: list[Index], team: Team, inputs: Operands, outputs: list[Any]) -> None:
        tile = planned.in_team(team)
        rows = [*at[:axis], tiles[at[axis]], *at[axis + 1 :]]
        x, residual, weight, bias = (tile.load(ref, rows) for ref in inputs)
        if has_residual:
            total = (x + residual).astype(stored)
            tile.store(outputs[1], rows, total)
            x = total.astype(jnp.float32)
        unit = math.normalise(tile, x, stored, options.eps).unit
        tile.store(outputs[0], rows, math.affine(unit, weight, bias, options.weight_offset))

    dtypes = [options.out_dtype, stored] if has_residual else [options.out_dtype]
    results = launch(
        "rms_norm",
        body,
        flat,
        [jax.ShapeDtypeStruct((*extents, length), dtype) for dtype in dtypes],
        grid=(*extents[:axis], tiles.count, *extents[axis + 1 :]),
        team_size=planned.team_size,
        swapped_shape=planned.swapped_shape,
    )
    return [result.reshape(shape) for result in results]
