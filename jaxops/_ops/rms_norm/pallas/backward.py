"""The backward kernel: one pass writes the input gradient and sums the parameter gradients.

Each worker walks over tiles of rows with its partial sums in registers. A second, small launch
adds up the workers' sums in a fixed order.
"""

import functools
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import convert
from jaxops._core.mosaic.ptx import prefetch_to_l2
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index, share, unravel
from jaxops._core.shapes import full_shape
from jaxops._ops.gemv.pallas.contraction import sum_partials
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.pallas import backward_plan, tile_plan
from jaxops._ops.rms_norm.pallas.summary import Notes, Summary, summarise
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile
from jaxops._ops.rms_norm.pallas.tile_plan import RowGrid
from jaxops._ops.rms_norm.rows import flatten, parameter_shape, row_length, row_stride
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions

refusal = tile_plan.refusal


def drawback(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return None


def run(operands: BackwardOperands, options: BackwardOptions) -> list[jax.Array]:
    shape, length = full_shape(operands), row_length(operands, options.norm)
    gradient_shape = parameter_shape(operands, options)
    flat, (extents, kept) = flatten(operands, options.norm, gradient_shape)
    stride = row_stride(operands, options.norm)
    if stride == 1 and 1 not in kept:
        flat, extents = jax.tree.map(lambda array: array[..., None, :], flat), (*extents, 1)
    summed_axes = [axis for axis in range(len(extents)) if kept[axis : axis + 1] in ((), (1,))]
    grid = RowGrid.of(extents, length, stride, summed_axes)
    kept = (*kept, 1)[: len(grid.extents)]
    plan = backward_plan.plan(flat, options, grid)
    flat = grid.shaped(flat, plan.tile)
    notes = None
    if plan.tile.parts > 1:
        read = functools.partial(_read_elements, options.norm.weight_offset)
        notes = summarise(grid, plan.tile, flat._replace(dsum=None), read, with_products=True)

    counts = grid.counts(plan.tile)
    walk = [1 if size > 1 else count for size, count in zip(kept, counts, strict=True)]
    groups, steps = prod(kept), prod(walk)
    workers = plan.worker_count(groups, steps) if options.parameter_dtypes else steps

    def body(at: list[Index], team: Team, refs: tuple[BackwardOperands, Any], outputs: Any) -> None:
        (group, part, worker), (inputs, note_refs), (dx_refs, partial_refs) = at, refs, outputs
        tile, layout, row_axis = plan.tile.placed(team, part), plan.tile.layout, plan.tile.row_axis
        streams = (inputs.x, inputs.dy, inputs.dsum)
        own_steps = share(steps, worker, workers)

        def rows_of(step: Index) -> Rows:
            pairs = zip(unravel(group, kept), unravel(worker + step * workers, walk), strict=True)
            return grid.rows(tile, [in_group + in_walk for in_group, in_walk in pairs])

        def fetch(step: Index) -> list[Any]:
            rows = rows_of(step)
            return [tile.load(ref, rows, None) for ref in streams]

        def work(step: Index, carry: Any) -> Any:
            sums, fetched = carry
            loaded = jax.tree.map(lambda value: convert(value, jnp.float32), fetched or fetch(step))
            if fetched:
                fetched = fetch(jnp.minimum(step + 1, own_steps - 1))
            for ref, steps_ahead in zip(
                streams, plan.l2_lookahead if steps > workers else (), strict=False
            ):
                _prefetch(ref, tile, rows_of(jnp.minimum(step + steps_ahead, own_steps - 1)))
            rows, at_step = rows_of(step), tile.placed(team.at_step(step), part)
            terms = _differentiate(at_step, rows, loaded, inputs, note_refs, dx_refs, options)
            fresh = (layout.zero_repeats(term, rows[grid.axis], row_axis) for term in terms)
            return [s + layout.fold(t, row_axis) for s, t in zip(sums, fresh, strict=True)], fetched

        sums_shape = tile.in_memory_order([layout.granules[row_axis]], [tile.shape[1 - row_axis]])
        zeros = [layout.zeros(sums_shape) for _ in partial_refs]
        if steps == workers:
            sums, _ = work(0, (zeros, None))
        else:
            fetched = fetch(0) if plan.loads_ahead else None
            team.wait_until_all_started()
            sums, _ = lax.fori_loop(0, own_steps, work, (zeros, fetched))
        for ref, total in zip(partial_refs, sums, strict=True):
            place = [group, worker, tile.columns]
            layout.without(row_axis).store(ref, place, jnp.sum(total, row_axis))

    dx_shape = plan.tile.in_memory_order(grid.extents, [length])
    dx_types = [jax.ShapeDtypeStruct(dx_shape, dtype) for dtype in options.input_dtypes]
    partial_types = [
        jax.ShapeDtypeStruct((groups, workers, length), dtype if workers == 1 else jnp.float32)
        for dtype in options.parameter_dtypes
    ]
    dxs, partials = launch(
        "rms_norm_backward",
        body,
        (flat, notes),
        (dx_types, partial_types),
        grid=(groups, plan.tile.parts, workers),
        team_size=plan.tile.team_size,
        swapped_shape=plan.tile.swapped_shape,
    )
    parameter_gradients = [
        (partial if workers == 1 else sum_partials(partial, dtype)).reshape(gradient_shape)
        for partial, dtype in zip(partials, options.parameter_dtypes, strict=True)
    ]
    return [*(dx.reshape(shape) for dx in dxs), *parameter_gradients]


def _read_elements(weight_offset: float, tile: RowTile, rows: Rows, refs: Any) -> Notes:
    x, weight, dy = (tile.load(ref, rows) for ref in (refs.x, refs.weight, refs.dy))
    return Notes(x, None, math.apply_gain(dy, weight, weight_offset))


def _prefetch(ref: Any, tile: RowTile, rows: Rows) -> None:
    """For tiles of one row."""
    starts = (getattr(at, "start", at) for at in rows)
    row = [0 if size == 1 else at for at, size in zip(starts, ref.shape, strict=False)]
    prefetch_to_l2(ref.at[*row, pl.ds(tile.columns.start, tile.columns.size)])


def _differentiate(
    tile: RowTile,
    rows: Rows,
    loaded: list[Any],
    inputs: BackwardOperands,
    note_refs: Notes | None,
    dx_refs: list[Any],
    options: BackwardOptions,
) -> list[jax.Array]:
    """Stores one tile's input gradient, and returns its terms of the parameter gradients."""
    x, dy, dsum = loaded
    stored, eps = inputs.x.dtype, options.norm.eps or 0.0
    gained = math.apply_gain(dy, tile.load(inputs.weight, rows), options.norm.weight_offset)
    if note_refs:
        summary = Summary.load(tile, rows, note_refs)
        inverse = summary.inverse_rms(stored, eps)
        normalised = math.apply_inverse(summary, x, inverse)
        along = summary.component_along(inverse)
    else:
        normalised = math.normalise(tile, x, stored, eps)
        along = math.component_along(tile, normalised, gained)
    dx = math.apply_jacobian(normalised, gained, along)
    for ref in dx_refs:
        tile.store(ref, rows, dx if dsum is None else dx + dsum)
    terms = ((dy * normalised.unit, options.weight_dtype), (dy, options.bias_dtype))
    return [term for term, dtype in terms if dtype is not None]
