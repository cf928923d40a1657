"""The backward kernel: one pass writes the input gradient and sums the parameter gradients.

Each worker walks over tiles of rows with its partial sums in registers. A second, small launch
adds up the workers' sums in a fixed order.
"""

import functools
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.column_sum import sum_columns
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.memory import convert
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index, strided_count
from jaxops._core.shapes import Shape, full_shape
from jaxops._ops.rms_norm import math, rows
from jaxops._ops.rms_norm.pallas import backward_plan
from jaxops._ops.rms_norm.pallas.backward_plan import BackwardPlan, Problem
from jaxops._ops.rms_norm.pallas.limits import offsets_refusal
from jaxops._ops.rms_norm.pallas.parameter_sums import ParameterSums
from jaxops._ops.rms_norm.pallas.statistics import Statistics, WholeRows, reduce_rows
from jaxops._ops.rms_norm.signature import BackwardOperands, BackwardOptions, Options

# A tile of x, of dy and, if there is one, of the sum's gradient.
type _Streams = list[jax.Array]
# A worker's parameter sums, and the tile that it has loaded ahead, if it does.
type _Carry = tuple[list[jax.Array], _Streams | None]


def refusal(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return offsets_refusal(operands, options.norm) or rows.backward_refusal(operands, options)


def drawback(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return None


def run(operands: BackwardOperands, options: BackwardOptions) -> list[jax.Array]:
    flat, problem = _flatten(operands, options)
    plan = choose_plan(backward_plan.plan, problem)
    grid, workers = problem.grid, plan.workers
    flat, statistics = grid.with_tile_axes(flat, plan.tile), None
    if plan.passes:
        read = functools.partial(_read_elements, options)
        streams = flat._replace(dsum=None)
        statistics = reduce_rows(grid, plan.passes, streams, read, with_products=True)

    dx_types = [grid.array_type(plan.tile, (grid.length,), dtype) for dtype in options.input_dtypes]
    partial_shape = (prod(problem.kept), workers, grid.length)
    partial_types = [
        jax.ShapeDtypeStruct(partial_shape, dtype if workers == 1 else jnp.float32)
        for dtype in options.parameter_dtypes
    ]
    dxs, partials = launch(
        "rms_norm_backward",
        functools.partial(_run_worker, plan, options),
        (flat, statistics),
        (dx_types, partial_types),
        plan.launch,
    )
    gradients = [
        partial if workers == 1 else sum_columns(partial, dtype)
        for partial, dtype in zip(partials, options.parameter_dtypes, strict=True)
    ]
    return [
        *(dx.reshape(full_shape(operands)) for dx in dxs),
        *(each.reshape(rows.parameter_shape(operands, options)) for each in gradients),
    ]


def flatten_for_workers[T](
    operands: T, norm: Options, result_shape: Shape
) -> tuple[T, RowGrid, Shape]:
    """Also gives the grid's extents, with 1 for each axis that `result_shape` reduces."""
    flat, (extents, kept) = rows.flatten(operands, norm, result_shape)
    if 1 not in kept:
        # A tile's height lies along an axis that is summed, so there must be one.
        flat = jax.tree.map(lambda array: array[..., None, :], flat)
        extents, kept = (*extents, 1), (*kept, 1)
    summed_axes = [axis for axis, size in enumerate(kept) if size == 1]
    length, stride = rows.row_length(operands, norm), rows.row_stride(operands, norm)
    grid = RowGrid.of(extents, length, stride, summed_axes)
    return flat, grid, (*kept, 1) if grid.strided else kept


def _flatten(
    operands: BackwardOperands, options: BackwardOptions
) -> tuple[BackwardOperands, Problem]:
    shape = rows.parameter_shape(operands, options)
    flat, grid, kept = flatten_for_workers(operands, options.norm, shape)
    dtypes = tuple(each.dtype for each in _streams(flat))
    return flat, Problem(grid, kept, dtypes, len(options.parameter_dtypes))


def _streams(operands: BackwardOperands) -> list:
    return jax.tree.leaves((operands.x, operands.dy, operands.dsum))


def _run_worker(
    plan: BackwardPlan,
    options: BackwardOptions,
    at: list[Index],
    cluster: Cluster,
    inputs: tuple[BackwardOperands, Statistics | None],
    outputs: tuple[list[jax.Ref], list[jax.Ref]],
) -> None:
    (gradient, worker, chunk), (refs, statistics_refs), (dx_refs, partial_refs) = (
        at,
        inputs,
        outputs,
    )
    own_steps, loops = strided_count(plan.steps, worker, plan.workers), plan.steps > plan.workers
    parameter_sums = ParameterSums(plan.tile)

    def view_at(step: Index) -> TileView:
        return TileView(plan.tile, plan.rows(gradient, worker, step), cluster.at_step(step), chunk)

    def view_ahead(step: Index, distance: int) -> TileView:
        return view_at(jnp.minimum(step + distance, own_steps - 1))

    def work(step: Index, carry: _Carry) -> _Carry:
        sums, loaded = carry
        view = view_at(step)
        stored = loaded or view.load_all(_streams(refs), dtype=None)
        x, dy, *dsum = (convert(value, jnp.float32) for value in stored)
        if loaded:
            loaded = view_ahead(step, 1).load_all(_streams(refs), dtype=None)
        for ref, distance in zip(
            _streams(refs), plan.prefetch_steps if loops else (), strict=False
        ):
            view_ahead(step, distance).prefetch(ref)

        gained = math.apply_gain(dy, view.load_all(refs.weight), options.norm.weight_offset)
        whole = WholeRows.load(view, statistics_refs) if statistics_refs else view
        unit, dx = _differentiate(whole, x, gained, refs.x.dtype, options.norm.eps or 0.0)
        for ref in dx_refs:
            view.store(ref, dx + dsum[0] if dsum else dx)
        wanted = ((dy * unit, options.weight_dtype), (dy, options.bias_dtype))
        terms = [term for term, dtype in wanted if dtype is not None]
        return [
            parameter_sums.add(*each, view.rows) for each in zip(sums, terms, strict=True)
        ], loaded

    zeros = [parameter_sums.zeros() for _ in partial_refs]
    if loops:
        loaded = view_at(0).load_all(_streams(refs), dtype=None) if plan.loads_ahead else None
        cluster.wait_until_all_started()
        sums, _ = lax.fori_loop(0, own_steps, work, (zeros, loaded))
    else:
        sums, _ = work(0, (zeros, None))
    for ref, total in zip(partial_refs, sums, strict=True):
        parameter_sums.store(ref, [gradient, worker], view_at(0), total)


def _read_elements(options: BackwardOptions, view: TileView, refs: BackwardOperands) -> Statistics:
    x, weight, dy = view.load_all((refs.x, refs.weight, refs.dy))
    return Statistics(x, products=math.apply_gain(dy, weight, options.norm.weight_offset))


def _differentiate(
    whole: TileView | WholeRows, x: jax.Array, gained: jax.Array, stored: DType, eps: float
) -> tuple[jax.Array, jax.Array]:
    """The normalised tile, and its input gradient."""
    if isinstance(whole, WholeRows):
        inverse = whole.inverse_rms(stored, eps)
        normalised, along = math.apply_inverse(whole, x, inverse), whole.component_along(inverse)
    else:
        normalised = math.normalise(whole, x, stored, eps)
        along = math.component_along(whole, normalised, gained)
    return normalised.unit, math.apply_jacobian(normalised, gained, along)
