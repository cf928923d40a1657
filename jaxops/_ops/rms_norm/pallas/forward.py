"""The forward kernel: a block reads a tile of rows once, and normalises it in registers."""

import functools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.memory import convert
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile_plan import ONE_ARRAY, longest_whole_row
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import full_shape
from jaxops._ops.rms_norm import math, rows
from jaxops._ops.rms_norm.pallas import forward_plan, look_back
from jaxops._ops.rms_norm.pallas.limits import offsets_refusal
from jaxops._ops.rms_norm.pallas.statistics import Statistics, WholeRows, reduce_rows
from jaxops._ops.rms_norm.signature import Operands, Options

# On 32 rows of 16,384, a lone block for each took 3.6 us and the reference 3.0. On 64 rows they
# took 4.3 and 4.8.
_FEW_ROWS = 32


class _Results(NamedTuple):
    """Their types, or their refs. `y` holds bytes where there is a `scale`."""

    y: Any
    scale: Any
    sum: Any


def refusal(operands: Operands, options: Options) -> str | None:
    length, longest = (
        rows.row_length(operands, options),
        longest_whole_row(ONE_ARRAY, target_chip()),
    )
    if options.recipe and length > longest:
        return f"it quantises rows of at most {longest} elements, and these have {length}"
    return offsets_refusal(operands, options) or rows.forward_refusal(operands, options)


def drawback(operands: Operands, options: Options) -> str | None:
    length, chip = rows.row_length(operands, options), target_chip()
    is_oversized = (
        chip.largest_cluster == 1 and ONE_ARRAY.alone < length <= ONE_ARRAY.without_clusters
    )
    is_plain = (
        operands.residual is None and not options.recipe and rows.row_stride(operands, options) == 1
    )
    if is_oversized and is_plain and prod(full_shape(operands)) <= _FEW_ROWS * length:
        return f"XLA is faster for a few long rows on {chip.name}, which has no clusters"
    return None


def run(operands: Operands, options: Options) -> list[jax.Array]:
    shape, length = full_shape(operands), rows.row_length(operands, options)
    flat, (extents,) = rows.flatten(operands, options)
    recipe, stored = options.recipe, operands.sum_dtype
    group = options.group(shape) if recipe else length
    grid = RowGrid.of(extents, length, rows.row_stride(operands, options), range(len(extents)))
    has_residual = operands.residual is not None
    problem = forward_plan.Problem(grid, stored, group if group < length else None, has_residual)
    plan = choose_plan(forward_plan.plan, problem)
    tile, flat = plan.tile, grid.with_tile_axes(flat, plan.tile)

    def read(view: TileView, refs: Operands) -> Statistics:
        return Statistics(_load_sum(view, refs, stored))

    statistics = None
    if plan.passes:
        streams = flat._replace(weight=None, bias=None)
        statistics = reduce_rows(grid, plan.passes, streams, read, with_products=False)

    def body(
        at: list[Index], cluster: Cluster, inputs: tuple[Operands, Statistics], outputs: _Results
    ) -> None:
        refs, statistics_refs = inputs
        normalise = functools.partial(_normalise, options, stored, refs, outputs)
        if plan.look_back:
            streams = jax.tree.leaves((refs.x, refs.residual))
            look_back.run_block(plan, at[0], streams, lambda view: read(view, refs), normalise)
            return
        *tile_at, chunk = at
        if plan.prefetch_rows:
            ahead, last = list(tile_at), grid.extents[grid.axis] - 1
            ahead[grid.axis] = jnp.minimum(ahead[grid.axis] + plan.prefetch_rows, last)
            TileView(tile, grid.rows(tile, ahead)).prefetch(refs.x)
        view = TileView(tile, grid.rows(tile, tile_at), cluster, chunk)
        normalise(view, (lambda: WholeRows.load(view, statistics_refs)) if plan.passes else None)

    array = functools.partial(grid.array_type, tile)
    types = _Results(
        y=array(tile.row_shape, jnp.uint8 if recipe else options.out_dtype),
        scale=array(tile.row_shape[:-1], fp8.packed_scale_dtype(recipe)) if recipe else None,
        sum=array(tile.row_shape, stored) if has_residual else None,
    )
    results = launch("rms_norm", body, (flat, statistics), types, plan.launch)
    return [result.reshape(*shape[:-1], -1) for result in jax.tree.leaves(results)]


def _normalise(
    options: Options,
    stored: DType,
    refs: Operands,
    outputs: _Results,
    view: TileView,
    find_whole_rows: Callable[[], WholeRows] | None,
) -> None:
    """`find_whole_rows` is for a chunk. It is called late, as it may wait for other blocks."""
    assert options.eps is not None
    # Widened only where they are used, these take half the registers until then.
    parameters = view.load_all((refs.weight, refs.bias), dtype=None)
    # Up to 11% faster for whole rows along the last axis, and up to 3% slower for others.
    if view.tile.blocks_per_row == 1 and not view.tile.width and jax.tree.leaves(parameters):
        start_loads()
    x = _load_sum(view, refs, stored)
    if outputs.sum is not None:
        view.store(outputs.sum, x)
    if find_whole_rows:
        inverse = find_whole_rows().inverse_rms(stored, options.eps)
    else:
        inverse = math.inverse_rms(view, x, stored, options.eps)
    unit = math.apply_inverse(view, x, inverse).unit
    weight, bias = jax.tree.map(lambda value: convert(value, jnp.float32), parameters)
    y = math.affine(unit, weight, bias, options.weight_offset)
    if recipe := options.recipe:
        # `y` has rounding errors of its own, so an exact division would gain nothing.
        scales = view.find_scales(y, recipe, outputs.scale)
        y = fp8.encode(y * view.spread(1 / scales), recipe.dtype)
    view.store(outputs.y, y)


def _load_sum(view: TileView, refs: Operands, stored: DType) -> jax.Array:
    """What is normalised: `x`, or its rounded sum with the residual."""
    x = view.load(refs.x)
    if refs.residual is None:
        return x
    return (x + view.load(refs.residual)).astype(stored).astype(jnp.float32)
