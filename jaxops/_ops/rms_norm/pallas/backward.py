"""The backward kernel: one pass writes the input gradient and sums the parameter gradients.

Each worker walks over tiles of rows with its partial sums in registers. A second, small launch
adds up the workers' sums in a fixed order.
"""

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
from jaxops._core.mosaic.tiling import Index, Tiles, share, unravel
from jaxops._core.shapes import full_shape
from jaxops._ops.gemv.pallas.contraction import sum_partials
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.pallas import backward_plan
from jaxops._ops.rms_norm.pallas.tile import RowTile, tile_axis, tile_refusal
from jaxops._ops.rms_norm.rows import flatten, parameter_shape, row_length
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions


def refusal(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return tile_refusal(operands, options.norm, backward_plan.LONGEST_ROW)


def drawback(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return None


def run(operands: BackwardOperands, options: BackwardOptions) -> list[jax.Array]:
    shape, length = full_shape(operands), row_length(operands, options.norm)
    gradient_shape = parameter_shape(operands, options)
    flat, (extents, kept) = flatten(operands, options.norm, gradient_shape)
    if 1 not in kept:
        flat, extents, kept = (
            jax.tree.map(lambda a: a[..., None, :], flat),
            (*extents, 1),
            (*kept, 1),
        )

    summed_axes = [axis for axis, size in enumerate(kept) if size == 1]
    axis, available_rows = tile_axis(extents, summed_axes, length)
    plan = backward_plan.plan(flat, options, available_rows)
    tiles = Tiles(extents[axis], plan.tile.height)
    walk = [1 if size > 1 else extent for size, extent in zip(kept, extents, strict=True)]
    walk[axis] = tiles.count
    groups, steps = prod(kept), prod(walk)
    workers = plan.worker_count(groups, steps) if options.parameter_dtypes else steps

    def body(at: list[Index], team: Team, inputs: BackwardOperands, outputs: Any) -> None:
        group, worker = at
        dx_refs, partial_refs = outputs
        tile, layout = plan.tile.in_team(team), plan.tile.layout
        streams = (inputs.x, inputs.dy, inputs.dsum)
        own_steps = share(steps, worker, workers)

        def rows_of(step: Index) -> list[Any]:
            number = worker + step * workers
            pairs = zip(unravel(group, kept), unravel(number, walk), strict=True)
            rows: list[Any] = [in_group + in_walk for in_group, in_walk in pairs]
            rows[axis] = tiles[rows[axis]]
            return rows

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
            rows, at_step = rows_of(step), tile.in_team(team.at_step(step))
            terms = _differentiate(at_step, rows, loaded, inputs, dx_refs, options)
            fresh = (layout.zero_repeats(term, rows[axis], 0) for term in terms)
            return [s + layout.fold(t, 0) for s, t in zip(sums, fresh, strict=True)], fetched

        zeros = [layout.zeros((layout.granules[0], tile.shape[1])) for _ in partial_refs]
        if steps == workers:
            sums, _ = work(0, (zeros, None))
        else:
            fetched = fetch(0) if plan.loads_ahead else None
            team.wait_until_all_started()
            sums, _ = lax.fori_loop(0, own_steps, work, (zeros, fetched))
        for ref, total in zip(partial_refs, sums, strict=True):
            layout.without(0).store(ref, [group, worker, tile.columns], jnp.sum(total, axis=0))

    dx_types = [jax.ShapeDtypeStruct((*extents, length), dtype) for dtype in options.input_dtypes]
    partial_types = [
        jax.ShapeDtypeStruct((groups, workers, length), dtype if workers == 1 else jnp.float32)
        for dtype in options.parameter_dtypes
    ]
    dxs, partials = launch(
        "rms_norm_backward",
        body,
        flat,
        (dx_types, partial_types),
        grid=(groups, workers),
        team_size=plan.tile.team_size,
        swapped_shape=plan.tile.swapped_shape,
    )
    parameter_gradients = [
        (partial if workers == 1 else sum_partials(partial, dtype)).reshape(gradient_shape)
        for partial, dtype in zip(partials, options.parameter_dtypes, strict=True)
    ]
    return [*(dx.reshape(shape) for dx in dxs), *parameter_gradients]


def _prefetch(ref: Any, tile: RowTile, rows: list[Any]) -> None:
    """For tiles of one row."""
    starts = (getattr(at, "start", at) for at in rows)
    row = [0 if size == 1 else at for at, size in zip(starts, ref.shape, strict=False)]
    prefetch_to_l2(ref.at[*row, pl.ds(tile.columns.start, tile.columns.size)])


def _differentiate(
    tile: RowTile,
    rows: list[Any],
    loaded: list[Any],
    inputs: BackwardOperands,
    dx_refs: list[Any],
    options: BackwardOptions,
) -> list[jax.Array]:
    """Stores one tile's input gradient, and returns its terms of the parameter gradients."""
    norm = options.norm
    x, dy, dsum = loaded
    weight = tile.load(inputs.weight, rows)
    normalised = math.normalise(tile, x, inputs.x.dtype, norm.eps or 0.0)
    dx = math.apply_jacobian(tile, normalised, math.apply_gain(dy, weight, norm.weight_offset))
    for ref in dx_refs:
        tile.store(ref, rows, dx if dsum is None else dx + dsum)
    terms = ((dy * normalised.unit, options.weight_dtype), (dy, options.bias_dtype))
    return [term for term, dtype in terms if dtype is not None]
