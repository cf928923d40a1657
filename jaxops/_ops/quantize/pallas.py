"""The kernel that divides a tile by its blocks' scales and rounds it to fp8."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.mosaic.blocks import window_scales
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import LANES, THREADS, Layout, deal_axes, deal_row
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import INT32_LIMIT, Index, Tiles, ravel
from jaxops._core.shapes import floor_power_of_two
from jaxops._ops.quantize.routes import quantize_with
from jaxops._ops.quantize.signature import Operands, Options
from jaxops._ops.rms_norm.pallas import forward

THREAD_ELEMENTS = 32


def refusal(operands: Operands, options: Options) -> str | None:
    if max(operands.x.shape[-2:]) >= INT32_LIMIT:
        return "an axis has 2^31 elements or more"
    return None


def drawback(operands: Operands, options: Options) -> str | None:
    return None


def _encode(x: jax.Array, scale: jax.Array, block: tuple[int, int], dtype: Any) -> jax.Array:
    batch, (rows, columns) = jnp.broadcast_shapes(x.shape[:-2], scale.shape[:-2]), x.shape[-2:]
    # Offsets within a tile are 32-bit.
    most_rows = floor_power_of_two(min(rows, (INT32_LIMIT - 1) // columns))
    threads, run = deal_row(columns, x.dtype, max(LANES, THREADS // most_rows), longest_run=8)
    layout = Layout.of(*deal_axes(min(most_rows, THREADS // threads), threads, run=run))
    height = min(most_rows, layout.granules[0] * THREAD_ELEMENTS // run)
    repeats = min(
        columns // layout.granules[1], THREAD_ELEMENTS * layout.granules[0] // (run * height)
    )
    tiles = Tiles(rows, height), Tiles(columns, layout.granules[1] * repeats)

    def body(at: list[Index], _: Team, inputs: Any, codes: Any) -> None:
        *matrix, row, column = at
        windows = tiles[0][row], tiles[1][column]
        values = layout.load(inputs[0], [*matrix, *windows], jnp.float32)
        scales = window_scales(
            inputs[1].at[ravel(matrix, scale.shape[:-2])], layout, windows, block
        )
        layout.store(codes, [*matrix, *windows], fp8.encode(values / scales, dtype))

    return launch(
        "quantize",
        body,
        (x, scale.reshape(-1, *scale.shape[-2:])),
        jax.ShapeDtypeStruct((*batch, rows, columns), jnp.uint8),
        grid=(*batch, tiles[0].count, tiles[1].count),
    )


run = functools.partial(
    quantize_with, by_rows=forward.run, longest_row=forward.LONGEST_QUANTISED, encode=_encode
)
