"""The kernel for several products of one vector, with their neighbours.

With a norm, each block first normalises the vectors into its own shared memory. That repeats a
little work in every block, and saves a launch.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import widen
from jaxops._core.elementwise import GraphBuilder
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.ptx import sync_block
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.threads import THREADS, row_major
from jaxops._core.mosaic.tiling import Index, Window
from jaxops._core.shapes import full_shape
from jaxops._ops.gemv import batches, math
from jaxops._ops.gemv.fused import FusedOperands, FusedOptions, apply_graph, whole_products
from jaxops._ops.gemv.pallas import entry, fused_plan, kernel
from jaxops._ops.gemv.pallas.fused_plan import FusedPlan, FusedProblem
from jaxops._ops.gemv.pallas.problem import RESIDENT_CHUNK, Problem
from jaxops._ops.gemv.signature import Operands
from jaxops._ops.rms_norm.pallas.forward import normalise
from jaxops._ops.rms_norm.signature import FusedOptions as NormOptions


def refusal(operands: FusedOperands, options: FusedOptions) -> str | None:
    """Where the plain kernel has a drawback, the calls as written are the ones to prefer."""
    own = options.product
    for each in whole_products(operands, options):
        if reason := entry.refusal(each, own) or entry.drawback(each, own):
            return reason
        if batches.vector_count(each) > entry.most_vectors(each, own):
            return "the vectors take several passes"
    problem = _problem(operands, options)
    return fused_plan.obstacle(problem, fused_plan.plan_products(problem, target_chip()))


def drawback(operands: FusedOperands, options: FusedOptions) -> str | None:
    return None


def run(operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    plan = choose_plan(fused_plan.plan, _problem(operands, options))
    if plan.splits == 1:
        return [each.squeeze(-2) for each in _launch(plan, operands, options)]

    # The kernel then gives partial sums, and XLA does all the rest in one kernel of its own.
    builder = GraphBuilder()
    given = tuple(builder.given(at).number for at in range(len(operands.products)))
    bare = tuple(each._replace(y=None, alpha=None, beta=None) for each in operands.products)
    partials = _launch(
        plan,
        operands._replace(products=bare, arrays=()),
        dataclasses.replace(options, graph=builder.graph, results=given),
    )
    products = []
    for partial, own in zip(partials, operands.products, strict=True):
        wide = jax.tree.map(lambda each: widen(each, jnp.float32), (own.y, own.alpha, own.beta))
        products.append(math.combine(partial.sum(-2), *wide))
    return apply_graph(products, operands, options)


def _launch(plan: FusedPlan, operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    """The results are `[*batch, split, output]`."""
    graph, whole = options.graph, whole_products(operands, options)
    batch = batches.batch_shape(whole[0], options.product)
    # The zeros only stand in for the norm's result, so that the others find their shapes.
    x = jnp.zeros(whole[0].x.shape, whole[0].x.dtype) if options.norm else operands.x
    flat = [
        batches.flatten(each._replace(x=x), options.product, prod(batch))._replace(x=None)
        for each in whole
    ]
    inputs = FusedOperands(
        None if options.norm else _as_rows(x, batch)[None],
        tuple(map(kernel.with_one_leading_axis, flat)),
        tuple(_as_rows(each, batch) for each in operands.arrays),
        operands.norm and _norm_rows(operands.norm),
    )
    lengths = [plan.problem.products[graph.keys("given", n)[0]].outputs for n in options.results]
    types = [
        jax.ShapeDtypeStruct((prod(batch), plan.splits, length), graph.dtype(number))
        for length, number in zip(lengths, options.results, strict=True)
    ]
    body = functools.partial(_run_block, plan, options, flat)
    results = launch("fused_gemv", body, inputs, types, plan.launch)
    return [each.reshape(*batch, plan.splits, -1) for each in results]


def _run_block(
    plan: FusedPlan,
    options: FusedOptions,
    flat: Sequence[Operands],
    at: list[Index],
    cluster: Cluster,
    refs: FusedOperands,
    outputs: list[jax.Ref],
) -> None:
    (split, tile), bundles = at, plan.problem.bundles

    def sum_tile(x: jax.Ref) -> None:
        products = tuple(
            kernel.matrix_refs(own, each, [0] * (each.a.ndim - 3))._replace(x=x)
            for own, each in zip(refs.products, flat, strict=True)
        )
        run_bundle = functools.partial(
            _run_bundle, plan, options, refs._replace(products=products), outputs
        )
        for bundle, (first, end) in zip(bundles, itertools.pairwise(plan.first_tiles), strict=True):
            # Each branch counts its own reductions.
            work = functools.partial(run_bundle, bundle, split, tile - first, cluster.at_step(0))
            pl.when(len(bundles) == 1 or (tile >= first) & (tile < end))(work)

    if options.norm and refs.norm:
        problem = plan.products[0].problem
        fill = functools.partial(_normalise_into, plan, options.norm, refs.norm.arrays)
        resident = plgpu.SMEM(problem.resident_shape, problem.x_dtype)
        pl.run_scoped(lambda x: sum_tile(fill(x)), resident)
    else:
        sum_tile(refs.x.at[0])


def _problem(operands: FusedOperands, options: FusedOptions) -> FusedProblem:
    problems = (
        Problem.of(each, options.product, 1, batches.vector_count(each))
        for each in whole_products(operands, options)
    )
    is_resident = options.norm is not None
    return FusedProblem(
        tuple(dataclasses.replace(each, has_resident_vectors=is_resident) for each in problems),
        tuple(options.bundles),
    )


def _as_rows(array: jax.Array, batch: Sequence[int]) -> jax.Array:
    """One row for each vector, or one for all."""
    length = array.shape[-1]
    if array.size > length:
        array = jnp.broadcast_to(array, (*batch, length))
    return array.reshape(-1, length)


def _norm_rows[T](operands: T) -> T:
    batch = full_shape(operands)[:-1]
    return jax.tree.map(lambda array: _as_rows(array, batch), operands)


def _normalise_into(
    plan: FusedPlan, options: NormOptions, refs: Sequence[jax.Ref], x: jax.Ref
) -> jax.Ref:
    tile, grid = plan.norm_tile, fused_plan.norm_grid(plan.problem)
    assert tile is not None
    if rest := grid.length % RESIDENT_CHUNK:
        # A pipeline reads a short last step in full, and must find zeros after the terms.
        layout = Layout.of(*row_major(1, THREADS, vector_width=RESIDENT_CHUNK // THREADS))
        windows = [Window(0, grid.row_count), Window(grid.length - rest, RESIDENT_CHUNK)]
        memory.store(layout, x, windows, layout.zeros((grid.row_count, RESIDENT_CHUNK)))
        sync_block()
    for number in range(*grid.tile_counts(tile)):
        normalise(options, refs, [x], None, TileView(tile, grid.rows(tile, [number])))
    sync_block()
    return x


def _run_bundle(
    plan: FusedPlan,
    options: FusedOptions,
    refs: FusedOperands,
    outputs: Sequence[jax.Ref],
    bundle: Sequence[int],
    split: Index,
    tile_number: Index,
    cluster: Cluster,
) -> None:
    first, graph = plan.products[bundle[0]], options.graph
    layout = first.mainloop.result_layout
    vectors, columns = Window(0, first.problem.vectors), first.tiles[tile_number]
    results = {at: options.results[at] for at in options.results_of(bundle)}
    # As the products' own operands are, these are loaded ahead of the mainloop.
    positions = graph.keys("array", *results.values())
    loaded = {at: memory.load(layout, refs.arrays[at], [vectors, columns]) for at in positions}

    def store(sums: list[jax.Array]) -> None:
        values = memory.evaluation(layout, first.sums_shape, graph, loaded.__getitem__)
        values.given |= zip(bundle, sums, strict=True)
        for at, number in results.items():
            memory.store(layout, outputs[at], [vectors, split, columns], values.unrounded(number))

    own = [(plan.products[at], refs.products[at]) for at in bundle]
    kernel.sum_products(own, options.product, split, tile_number, cluster, store, bool(loaded))
