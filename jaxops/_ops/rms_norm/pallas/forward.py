"""The forward kernel: a block reads a tile of rows once, and normalises it in registers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import fp8
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import THREADS, convert
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.team import LARGEST_TEAM, Team
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import Shape, full_shape
from jaxops._ops.rms_norm import math, rows
from jaxops._ops.rms_norm.pallas import tile_plan
from jaxops._ops.rms_norm.pallas.relay import Relay
from jaxops._ops.rms_norm.pallas.row_grid import RowGrid
from jaxops._ops.rms_norm.pallas.summary import Notes, Summary, summarise
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile
from jaxops._ops.rms_norm.pallas.tile_plan import Capacity
from jaxops._ops.rms_norm.signature import Operands, Options

# A thread has registers for 64 elements.
_HELD = 64 * THREADS
CAPACITY = Capacity(_HELD, _HELD, _HELD, longest_run=8, wanted_blocks=1024)
LONGEST_QUANTISED = LARGEST_TEAM * CAPACITY.in_team


def refusal(operands: Operands, options: Options) -> str | None:
    if options.recipe and (length := rows.row_length(operands, options)) > LONGEST_QUANTISED:
        return f"it quantises rows of at most {LONGEST_QUANTISED} elements, and these have {length}"
    return tile_plan.refusal(operands, options) or rows.forward_refusal(operands, options)


def drawback(operands: Operands, options: Options) -> str | None:
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    shape, length = full_shape(operands), rows.row_length(operands, options)
    flat, (extents,) = rows.flatten(operands, options)
    recipe, stored = options.recipe, operands.sum_dtype
    group = options.group(shape) if recipe else length
    grid = RowGrid.of(extents, length, rows.row_stride(operands, options), range(len(extents)))
    planned = tile_plan.plan(grid, stored, CAPACITY, group if group < length else None)
    flat = grid.shaped(flat, planned)
    relay, notes = Relay.plan(grid, planned, stored), None
    read = functools.partial(_read_elements, stored)
    if planned.parts > 1 and not relay:
        streams = flat._replace(weight=None, bias=None)
        notes = summarise(grid, planned, streams, read, with_products=False)

    def body(at: list[Index], team: Team, refs: tuple[Operands, Any], outputs: Any) -> None:
        (*at, last), (inputs, note_refs) = at, refs
        finish = functools.partial(_finish, options, stored, inputs, outputs)
        if relay:
            return relay.run(last, functools.partial(read, refs=inputs), finish)
        tile, own_rows = planned.placed(team, last), grid.rows(planned, at)
        return finish(tile, own_rows, lambda: note_refs and Summary.load(tile, own_rows, note_refs))

    def array_type(row_shape: Shape, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(planned.in_memory_order(grid.extents, row_shape), dtype)

    output_types = (
        array_type(planned.row_shape, jnp.uint8 if recipe else options.out_dtype),
        array_type(planned.row_shape[:-1], fp8.packed_scale_dtype(recipe)) if recipe else None,
        None if operands.residual is None else array_type(planned.row_shape, stored),
    )
    results = launch(
        "rms_norm",
        body,
        (flat, notes),
        output_types,
        grid=(relay.blocks,) if relay else (*grid.counts(planned), planned.parts),
        team_size=planned.team_size,
        swapped_shape=planned.swapped_shape,
    )
    return [result.reshape(*shape[:-1], -1) for result in jax.tree.leaves(results)]


def _finish(
    options: Options,
    stored: DType,
    inputs: Operands,
    outputs: Any,
    tile: RowTile,
    own_rows: Rows,
    find_summary: Callable[[], Summary | None],
) -> None:
    y_ref, scale_ref, sum_ref = outputs
    # Widened only where they are used, these take half the registers until then.
    parameters = [tile.load(ref, own_rows, None) for ref in (inputs.weight, inputs.bias)]
    # Up to 11% faster for whole rows along the last axis, and up to 3% slower for others.
    if tile.team_size == tile.parts == 1 and not tile.width and jax.tree.leaves(parameters):
        start_loads()
    y = _load_sum(stored, tile, own_rows, inputs)
    if sum_ref is not None:
        tile.store(sum_ref, own_rows, y)
    if options.eps is not None:
        if summary := find_summary():
            inverse = summary.inverse_rms(stored, options.eps)
        else:
            inverse = math.inverse_rms(tile, y, stored, options.eps)
        unit = math.apply_inverse(tile, y, inverse).unit
        weight, bias = jax.tree.map(lambda value: convert(value, jnp.float32), parameters)
        y = math.affine(unit, weight, bias, options.weight_offset)
    if options.recipe:
        y = _quantize(tile, own_rows, y, options.recipe, scale_ref)
    tile.store(y_ref, own_rows, y)


def _load_sum(stored: DType, tile: RowTile, own_rows: Rows, refs: Operands) -> jax.Array:
    """What is normalised: `x`, or its rounded sum with the residual."""
    x: jax.Array = tile.load(refs.x, own_rows)
    if refs.residual is None:
        return x
    return (x + tile.load(refs.residual, own_rows)).astype(stored).astype(jnp.float32)


def _read_elements(stored: DType, tile: RowTile, own_rows: Rows, refs: Operands) -> Notes:
    return Notes(_load_sum(stored, tile, own_rows, refs), None, None)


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
