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

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import convert
from jaxops._core.mosaic.ptx import prefetch_to_l2
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index, share, unravel
from jaxops._core.shapes import full_shape
from jaxops._ops.gemv.pallas.contraction import sum_partials
from jaxops._ops.rms_norm import math
from jaxops._ops.rms_norm.pallas import backward_plan, tile_plan
from jaxops._ops.rms_norm.pallas.row_grid import RowGrid
from jaxops._ops.rms_norm.pallas.row_sums import RowSums
from jaxops._ops.rms_norm.pallas.summary import Notes, Summary, summarise
from jaxops._ops.rms_norm.pallas.tile import Rows, RowTile
from jaxops._ops.rms_norm.rows import (
    backward_refusal,
    flatten,
    parameter_shape,
    row_length,
    row_stride,
)
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions


def refusal(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return tile_plan.refusal(operands, options.norm) or backward_refusal(operands, options)


def drawback(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return None


def run(operands: BackwardOperands, options: BackwardOptions) -> list[jax.Array]:
    shape, length = full_shape(operands), row_length(operands, options.norm)
    gradient_shape = parameter_shape(operands, options)
    flat, (extents, kept) = flatten(operands, options.norm, gradient_shape)
    stride = row_stride(operands, options.norm)
    if 1 not in kept:
        flat = jax.tree.map(lambda array: array[..., None, :], flat)
        extents, kept = (*extents, 1), (*kept, 1)
    grid = RowGrid.of(extents, length, stride, [at for at, size in enumerate(kept) if size == 1])
    kept = (*kept, 1) if grid.side_by_side else kept
    planned, notes = tile_plan.plan(grid, flat.x.dtype, backward_plan.CAPACITY), None
    flat = grid.shaped(flat, planned)
    if planned.parts > 1:
        read = functools.partial(_read_elements, options.norm.weight_offset)
        notes = summarise(grid, planned, flat._replace(dsum=None), read, with_products=True)
        planned = planned if grid.side_by_side else tile_plan.tall(grid, flat.x.dtype)
    plan = backward_plan.plan(flat, options, planned)

    counts = grid.counts(planned)
    walk = [1 if size > 1 else count for size, count in zip(kept, counts, strict=True)]
    groups, steps = prod(kept), prod(walk)
    workers = plan.worker_count(groups, steps) if options.parameter_dtypes else steps

    def body(at: list[Index], team: Team, refs: tuple[BackwardOperands, Any], outputs: Any) -> None:
        (group, worker, part), (inputs, note_refs), (dx_refs, partial_refs) = at, refs, outputs
        tile = planned.placed(team, part)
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
            rows, (x, dy, dsum) = rows_of(step), loaded
            gained = math.apply_gain(dy, tile.load(inputs.weight, rows), options.norm.weight_offset)
            summary = Summary.load(tile, rows, note_refs) if note_refs else None
            whole = summary or tile.placed(team.at_step(step))
            unit, dx = _differentiate(whole, x, gained, inputs.x.dtype, options.norm.eps or 0.0)
            for ref in dx_refs:
                tile.store(ref, rows, dx if dsum is None else dx + dsum)
            pairs = ((dy * unit, options.weight_dtype), (dy, options.bias_dtype))
            terms = [term for term, dtype in pairs if dtype is not None]
            return jax.tree.map(lambda s, t: row_sums.add(s, t, rows), sums, terms), fetched

        row_sums = RowSums(tile)
        zeros = [row_sums.zeros() for _ in partial_refs]
        if steps == workers:
            sums, _ = work(0, (zeros, None))
        else:
            fetched = fetch(0) if plan.loads_ahead else None
            team.wait_until_all_started()
            sums, _ = lax.fori_loop(0, own_steps, work, (zeros, fetched))
        for ref, total in zip(partial_refs, sums, strict=True):
            row_sums.store(ref, [group, worker], total)

    dx_shape = planned.in_memory_order(grid.extents, [length])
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
        grid=(groups, workers, planned.parts),
        team_size=planned.team_size,
        swapped_shape=planned.swapped_shape,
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
    whole: RowTile | Summary, x: jax.Array, gained: jax.Array, stored: DType, eps: float
) -> tuple[jax.Array, jax.Array]:
    """The normalised tile, and its input gradient."""
    if isinstance(whole, Summary):
        inverse = whole.inverse_rms(stored, eps)
        normalised, along = math.apply_inverse(whole, x, inverse), whole.component_along(inverse)
    else:
        normalised = math.normalise(whole, x, stored, eps)
        along = math.component_along(whole, normalised, gained)
    return normalised.unit, math.apply_jacobian(normalised, gained, along)
