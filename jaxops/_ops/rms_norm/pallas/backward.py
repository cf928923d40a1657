"""The backward kernel: one pass writes the input gradient and sums the parameter gradients.

Each worker walks over tiles of rows with its partial sums in registers. A second, small launch
adds up the workers' sums in a fixed order.
"""

import functools
from collections.abc import Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.chip import target_chip
from jaxops._core.elementwise import Evaluation
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.column_sum import sum_columns
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.memory import convert
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index, strided_count
from jaxops._core.shapes import Shape, full_shape
from jaxops._ops.rms_norm import graphs, math, rows
from jaxops._ops.rms_norm.pallas import backward_plan
from jaxops._ops.rms_norm.pallas.backward_plan import BackwardPlan, Problem
from jaxops._ops.rms_norm.pallas.limits import offsets_refusal
from jaxops._ops.rms_norm.pallas.parameter_sums import ParameterSums
from jaxops._ops.rms_norm.pallas.statistics import Statistics, WholeRows, reduce_rows
from jaxops._ops.rms_norm.signature import (
    BackwardOperands,
    BackwardOptions,
    FusedOperands,
    FusedOptions,
    Options,
)

# A tile of each large array: x, dy, and the sum's gradient or a neighbour's operands.
type _Streams = list[jax.Array]
# A worker's parameter sums, and the tile that it has loaded ahead, if it does.
type _Carry = tuple[list[jax.Array], _Streams | None]


def refusal(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return offsets_refusal(operands, options.norm) or rows.backward_refusal(operands, options)


def drawback(operands: BackwardOperands, options: BackwardOptions) -> str | None:
    return None


def neighbours_refusal(operands: FusedOperands, options: FusedOptions) -> str | None:
    assert options.direction is not None
    needs_unit = options.graph.keys("given", options.direction)
    problems: list[Problem] = []
    jax.eval_shape(lambda each: problems.append(_flatten(each, options)[1]), operands)
    if needs_unit and backward_plan.plan(problems[0], target_chip()).passes:
        return "the gradient depends on the norm, and its rows do not fit in a cluster"
    return None


def run(operands: BackwardOperands, options: BackwardOptions) -> list[jax.Array]:
    arrays, values = graphs.without_neighbours(operands)
    nodes = graphs.backward(values, options)
    return run_fused(arrays, nodes.options(options.norm, options.summed_axes))


def run_fused(operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    assert options.direction is not None
    flat, problem = _flatten(operands, options)
    plan = choose_plan(backward_plan.plan, problem)
    grid, workers = problem.grid, plan.workers
    arrays, statistics = grid.with_tile_axes(flat.arrays, plan.tile), None
    if plan.passes:
        read = functools.partial(_read_elements, options)
        needed = options.graph.keys("array", options.x, options.direction)
        inputs = {at: arrays[at] for at in needed}
        statistics = reduce_rows(grid, plan.passes, inputs, read, with_products=True)

    dtypes = map(options.graph.dtype, options.results)
    dx_types = [grid.array_type(plan.tile, (grid.length,), dtype) for dtype in dtypes]
    partial_shape = (prod(problem.kept), workers, grid.length)
    partial_types = [
        jax.ShapeDtypeStruct(partial_shape, dtype if workers == 1 else jnp.float32)
        for dtype in options.parameter_dtypes
    ]
    dxs, partials = launch(
        "rms_norm_backward",
        functools.partial(_run_worker, plan, options, _streams(operands, options)),
        (arrays, statistics),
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


def _flatten(operands: FusedOperands, options: FusedOptions) -> tuple[FusedOperands, Problem]:
    shape = rows.parameter_shape(operands, options)
    flat, grid, kept = flatten_for_workers(operands, options.norm, shape)
    dtypes = tuple(operands.arrays[at].dtype for at in _streams(operands, options))
    return flat, Problem(grid, kept, dtypes, len(options.parameter_dtypes))


def _streams(operands: FusedOperands, options: FusedOptions) -> list[int]:
    """The positions of the arrays that are as large as x. The others mostly come from a cache."""
    first, length = options.norm.axes[0], rows.row_length(operands, options.norm)
    sizes = [operands.arrays[at].size for at in options.graph.keys("array", options.x)]
    return [
        at
        for at, array in enumerate(operands.arrays)
        if array.size >= max(sizes, default=0) and prod(array.shape[first:]) >= length
    ]


def _run_worker(
    plan: BackwardPlan,
    options: FusedOptions,
    streams: list[int],
    at: list[Index],
    cluster: Cluster,
    inputs: tuple[Sequence[jax.Ref], Statistics | None],
    outputs: tuple[list[jax.Ref], list[jax.Ref]],
) -> None:
    gradient, worker, chunk = at
    (refs, statistics_refs), (result_refs, partial_refs) = inputs, outputs
    own_steps, loops = strided_count(plan.steps, worker, plan.workers), plan.steps > plan.workers
    parameter_sums = ParameterSums(plan.tile)
    stream_refs: list = [refs[each] for each in streams]

    def view_at(step: Index) -> TileView:
        return TileView(plan.tile, plan.rows(gradient, worker, step), cluster.at_step(step), chunk)

    def view_ahead(step: Index, distance: int) -> TileView:
        return view_at(jnp.minimum(step + distance, own_steps - 1))

    def work(step: Index, carry: _Carry) -> _Carry:
        sums, loaded = carry
        view = view_at(step)
        stored = loaded or view.load_all(stream_refs, dtype=None)
        wide = {n: convert(value, jnp.float32) for n, value in zip(streams, stored, strict=True)}
        if loaded:
            loaded = view_ahead(step, 1).load_all(stream_refs, dtype=None)
        for ref, distance in zip(stream_refs, plan.prefetch_steps if loops else (), strict=False):
            view_ahead(step, distance).prefetch(ref)
        wide |= {n: view.load(ref) for n, ref in enumerate(refs) if n not in wide}

        values = view.evaluation(options.graph, wide.__getitem__)
        whole = WholeRows.load(view, statistics_refs) if statistics_refs else None
        _differentiate(options, view, whole, values, result_refs)
        terms = (values[number] for number in options.terms)
        return [
            parameter_sums.add(*each, view.rows) for each in zip(sums, terms, strict=True)
        ], loaded

    zeros = [parameter_sums.zeros() for _ in partial_refs]
    if loops:
        loaded = view_at(0).load_all(stream_refs, dtype=None) if plan.loads_ahead else None
        cluster.wait_until_all_started()
        sums, _ = lax.fori_loop(0, own_steps, work, (zeros, loaded))
    else:
        sums, _ = work(0, (zeros, None))
    for ref, total in zip(partial_refs, sums, strict=True):
        parameter_sums.store(ref, [gradient, worker], view_at(0), total)


def _read_elements(options: FusedOptions, view: TileView, refs: dict[int, jax.Ref]) -> Statistics:
    assert options.direction is not None
    values = view.evaluation(options.graph, lambda at: view.load(refs[at], dtype=None))
    return Statistics(values[options.x], products=values[options.direction])


def _differentiate(
    options: FusedOptions,
    view: TileView,
    whole: WholeRows | None,
    values: Evaluation,
    refs: list[jax.Ref],
) -> None:
    """Gives the graph the tile's norm and its gradient, and stores the results."""
    assert options.direction is not None
    x, stored, eps = values[options.x], options.graph.dtype(options.x), options.norm.eps or 0.0
    if values.can_compute(options.direction):
        # Before the first reduction, this work fills the wait for the other warps.
        values[options.direction]
    inverse = whole.inverse_rms(stored, eps) if whole else math.inverse_rms(view, x, stored, eps)
    normalised = math.apply_inverse(view, x, inverse)
    values.given[graphs.UNIT] = normalised.unit
    direction = values[options.direction]
    waiting = view.store_known(values, zip(refs, options.results, strict=True))
    if whole:
        along = whole.component_along(inverse)
    else:
        along = math.component_along(view, normalised, direction)
    values.given[graphs.PULLED_BACK] = math.apply_jacobian(normalised, direction, along)
    view.store_known(values, waiting)
