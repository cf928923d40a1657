"""The forward kernel: a block reads a tile of rows once, and normalises it in registers."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import fp8
from jaxops._core.chip import target_chip
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.rows.grid import RowGrid
from jaxops._core.mosaic.rows.tile_plan import ONE_ARRAY, longest_whole_row
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import full_shape
from jaxops._ops.rms_norm import graphs, math, rows
from jaxops._ops.rms_norm.pallas import forward_plan, look_back
from jaxops._ops.rms_norm.pallas.limits import offsets_refusal
from jaxops._ops.rms_norm.pallas.statistics import Statistics, WholeRows, reduce_rows
from jaxops._ops.rms_norm.signature import FusedOperands, FusedOptions, Operands, Options

# On 32 rows of 16,384, a lone block for each took 3.6 us and the reference 3.0. On 64 rows they
# took 4.3 and 4.8.
_FEW_ROWS = 32

# By their positions among the operands.
type _Refs = Any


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
    arrays, values = graphs.without_neighbours(operands)
    return run_fused(arrays, graphs.forward(values, options).options(options))


def run_fused(operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    """With a recipe, the first result becomes its codes and its scales."""
    norm, graph, recipe = options.norm, options.graph, options.norm.recipe
    shape, length = full_shape(operands), rows.row_length(operands, norm)
    flat, (extents,) = rows.flatten(operands.arrays, norm)
    grid = RowGrid.of(extents, length, rows.row_stride(operands, norm), range(len(extents)))
    of_x = graph.keys("array", options.x)
    streams = [at for at in of_x if flat[at].shape[-1] >= length]
    has_second_stream = len(streams) != 1 or any(
        array.size == prod(shape) for at, array in enumerate(flat) if at not in of_x
    )
    group = norm.group(shape) if recipe and norm.group(shape) < length else None
    problem = forward_plan.Problem(grid, graph.dtype(options.x), group, has_second_stream)
    plan = choose_plan(forward_plan.plan, problem)
    tile, flat = plan.tile, grid.with_tile_axes(flat, plan.tile)

    def read(view: TileView, refs: _Refs) -> Statistics:
        return Statistics(view.evaluation(graph, lambda at: view.load(refs[at], None))[options.x])

    statistics = None
    if plan.passes:
        needed = {at: flat[at] for at in of_x}
        statistics = reduce_rows(grid, plan.passes, needed, read, with_products=False)

    def body(
        at: list[Index],
        cluster: Cluster,
        inputs: tuple[_Refs, Statistics],
        outputs: tuple[list[jax.Ref], jax.Ref | None],
    ) -> None:
        refs, statistics_refs = inputs
        on_tile = functools.partial(normalise, options, refs, *outputs)
        stream_refs = [refs[position] for position in streams]
        if plan.look_back:
            look_back.run_block(plan, at[0], stream_refs, lambda view: read(view, refs), on_tile)
            return
        *tile_at, chunk = at
        if plan.prefetch_rows:
            ahead, last = list(tile_at), grid.extents[grid.axis] - 1
            ahead[grid.axis] = jnp.minimum(ahead[grid.axis] + plan.prefetch_rows, last)
            TileView(tile, grid.rows(tile, ahead)).prefetch(*stream_refs)
        view = TileView(tile, grid.rows(tile, tile_at), cluster, chunk)
        on_tile(view, (lambda: WholeRows.load(view, statistics_refs)) if plan.passes else None)

    array = functools.partial(grid.array_type, tile)
    types = [array(tile.row_shape, graph.dtype(number)) for number in options.results]
    scale_type = None
    if recipe:
        types[0] = array(tile.row_shape, jnp.uint8)
        scale_type = array(tile.row_shape[:-1], fp8.packed_scale_dtype(recipe))
    (first, *others), scale = launch(
        "rms_norm", body, (flat, statistics), (types, scale_type), plan.launch
    )
    return [each.reshape(*shape[:-1], -1) for each in jax.tree.leaves((first, scale, others))]


def normalise(
    options: FusedOptions,
    refs: Sequence[jax.Ref],
    outputs: Sequence[jax.Ref],
    scale_ref: jax.Ref | None,
    view: TileView,
    find_whole_rows: Callable[[], WholeRows] | None = None,
) -> None:
    """`find_whole_rows` is for a chunk. It is called late, as it may wait for other blocks."""
    graph, eps, recipe = options.graph, options.norm.eps, options.norm.recipe
    assert eps is not None
    load = functools.cache(lambda at: view.load(refs[at], dtype=None))
    # Widened only where they are used, these take half the registers until then.
    early = [load(at) for at in range(len(refs)) if at not in graph.keys("array", options.x)]
    # Up to 11% faster for whole rows along the last axis, and up to 3% slower for others.
    if view.tile.blocks_per_row == 1 and not view.tile.width and early:
        start_loads()
    values = view.evaluation(graph, load)
    x, stored = values[options.x], graph.dtype(options.x)
    waiting = view.store_known(values, zip(outputs, options.results, strict=True))
    if find_whole_rows:
        inverse = find_whole_rows().inverse_rms(stored, eps)
    else:
        inverse = math.inverse_rms(view, x, stored, eps)
    values.given[graphs.UNIT] = math.apply_inverse(view, x, inverse).unit
    if recipe and scale_ref is not None:
        codes_ref, number = waiting.pop(0)
        # The norm has rounding errors of its own, so an exact division would gain nothing.
        scales = view.find_scales(values[number], recipe, scale_ref)
        view.store(codes_ref, fp8.encode(values[number] * view.spread(1 / scales), recipe.dtype))
    view.store_known(values, waiting)
