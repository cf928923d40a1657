"""The kernel that finds each column's largest normalised value, and stores none of them.

Its workers walk over the rows as those of the backward kernel do, and it takes that kernel's plan.
"""

import dataclasses
import functools
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import fp8
from jaxops._core.chip import Chip
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.rows.view import TileView
from jaxops._core.mosaic.tiling import Index, strided_count
from jaxops._core.shapes import full_shape
from jaxops._ops.rms_norm import math, reference
from jaxops._ops.rms_norm.pallas import backward, backward_plan, forward
from jaxops._ops.rms_norm.signature import MaximaOptions, Operands


def refusal(operands: Operands, options: MaximaOptions) -> str | None:
    return forward.refusal(operands, options.norm)


def drawback(operands: Operands, options: MaximaOptions) -> str | None:
    return None


def run(operands: Operands, options: MaximaOptions) -> list[jax.Array]:
    *batch, _, length = full_shape(operands)
    flat, grid, kept = backward.flatten_for_workers(operands, options.norm, (*batch, 1, length))
    plan = choose_plan(_plan, backward_plan.Problem(grid, kept, (flat.x.dtype,), 1))
    if plan.passes:
        return [reference.column_maxima(*forward.run(operands, options.norm))]
    partials = launch(
        "rms_norm_maxima",
        functools.partial(_run_worker, plan, options),
        grid.with_tile_axes(flat, plan.tile),
        jax.ShapeDtypeStruct((prod(kept), plan.workers, length), jnp.float32),
        plan.launch,
    )
    return [partials.max(1).reshape(*batch, 1, length)]


def _plan(problem: backward_plan.Problem, chip: Chip) -> backward_plan.BackwardPlan:
    """A cluster needs two reductions in each step of a loop, and this kernel has one."""
    return backward_plan.plan(problem, dataclasses.replace(chip, largest_cluster=1))


def _run_worker(
    plan: backward_plan.BackwardPlan,
    options: MaximaOptions,
    at: list[Index],
    cluster: Cluster,
    refs: Operands,
    partials: jax.Ref,
) -> None:
    (matrix, worker, chunk), norm, layout = at, options.norm, plan.tile.layout
    steps = strided_count(plan.steps, worker, plan.workers)

    def view_at(step: Index) -> TileView:
        return TileView(plan.tile, plan.rows(matrix, worker, step), cluster, chunk)

    def work(step: Index, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (largest, stored), view = carry, view_at(step)
        x = memory.convert(stored, jnp.float32)
        following = view_at(jnp.minimum(step + 1, steps - 1)).load(refs.x, dtype=None)
        unit = math.normalise(view, x, refs.x.dtype, norm.eps or 0.0).unit
        y = math.affine(unit, *view.load_all((refs.weight, refs.bias)), norm.weight_offset)
        return jnp.maximum(largest, layout.fold(fp8.finite_size(y), 0, jnp.maximum)), following

    start = layout.zeros((layout.spans[0], plan.tile.shape[1])), view_at(0).load(refs.x, dtype=None)
    largest, _ = lax.fori_loop(0, steps, work, start)
    place = [matrix, worker, view_at(0).columns]
    memory.store(layout.without(0), partials, place, jnp.max(largest, 0))
