"""The kernel that adds up the partial sums of an earlier launch, in a fixed order."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.chip import Chip
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.column_tile import plan_column_tile
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.plans import LaunchConfig, choose_plan, require
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.split_k import Reduction, SplitK
from jaxops._core.mosaic.threads import AxisLayout
from jaxops._core.mosaic.tiling import Index, Tiles, Window, unravel


@dataclasses.dataclass(frozen=True)
class ColumnSumPlan:
    problem: Reduction
    chip: Chip
    rows: AxisLayout
    columns: AxisLayout
    tile_outputs: int
    split_k: SplitK

    def __post_init__(self) -> None:
        require(self.tile_outputs <= self.problem.outputs, "a tile is no wider than the matrix")
        require(self.tile_outputs % self.columns.span == 0, "a tile is whole spans wide")
        self.split_k.check(self.problem.terms, self.rows.span)
        self.launch.check(self.chip)

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.problem.outputs, self.tile_outputs)

    @property
    def launch(self) -> LaunchConfig:
        grid = (self.problem.matrices, self.split_k.splits, self.tiles.count)
        return LaunchConfig(grid, self.split_k.cluster_size, (self.tile_outputs,))


def plan(problem: Reduction, chip: Chip) -> ColumnSumPlan:
    return ColumnSumPlan(problem, chip, *plan_column_tile(problem, chip))


def sum_columns(
    partials: jax.Array,
    dtype: DTypeLike,
    epilogue: Callable[..., jax.Array] = lambda total: total,
    operands: Sequence[jax.Array | None] = (),
) -> jax.Array:
    """`epilogue(partials.sum(-2), *operands)`, within gemv's bound. Operands broadcast to it."""
    *batch, terms, outputs = partials.shape
    problem = Reduction(math.prod(batch), 1, outputs, terms, True, partials.dtype)
    chosen = choose_plan(plan, problem)
    layout, splits = Layout.of(chosen.rows, chosen.columns), chosen.split_k.splits
    result_layout, is_last_launch = layout.without(0), splits == 1

    def body(
        at: list[Index], cluster: Cluster, inputs: tuple[jax.Ref, list[jax.Ref]], output: jax.Ref
    ) -> None:
        (flat_matrix, split, tile), (partials_ref, operand_refs) = at, inputs
        matrix, columns = unravel(flat_matrix, batch), chosen.tiles[tile]
        loaded = jax.tree.map(
            lambda ref: memory.load(result_layout, ref, [*matrix, columns], jnp.float32),
            operand_refs,
        )
        if jax.tree.leaves(loaded):
            start_loads()

        def step(rows: Window) -> jax.Array:
            values = memory.load(layout, partials_ref, [*matrix, rows, columns])
            return layout.fold(memory.zero_repeats(layout, values, rows, 0), 0)

        def finish(total: jax.Array) -> None:
            result = epilogue(total, *loaded) if is_last_launch else total
            memory.store(result_layout, output, [*matrix, split, columns], result)

        steps = chosen.split_k.steps(terms, split, cluster.rank)
        sums = steps.add_up(step, layout.zeros((chosen.rows.span, columns.size)))
        cluster.reduce_to_first(jnp.sum(sums, 0), result_layout, finish)

    result = launch(
        "column_sum",
        body,
        (partials, list(operands) if is_last_launch else []),
        jax.ShapeDtypeStruct((*batch, splits, outputs), dtype if is_last_launch else jnp.float32),
        chosen.launch,
    )
    return result.squeeze(-2) if is_last_launch else sum_columns(result, dtype, epilogue, operands)
