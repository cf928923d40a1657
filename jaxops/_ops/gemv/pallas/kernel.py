"""The gemv kernel: a block streams the terms of a tile of outputs past its vectors."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxops._core.mosaic import memory
from jaxops._core.mosaic.cluster import Cluster
from jaxops._core.mosaic.column_sum import sum_columns
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.plans import choose_plan
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.registers import any_not_finite
from jaxops._core.mosaic.scales import ScaleAxis, gather_scales
from jaxops._core.mosaic.tiling import Index, Window, ravel, unravel
from jaxops._ops.gemv import math
from jaxops._ops.gemv.batches import flat_result_shape
from jaxops._ops.gemv.pallas.mainloop import Tile, in_matrix_order
from jaxops._ops.gemv.pallas.overflow import first_try, mend_overflow
from jaxops._ops.gemv.pallas.plan import GemvPlan, plan
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.weights import Grid, Weights
from jaxops._ops.gemv.signature import Operands, Options


def run(operands: Operands, options: Options, skips_missing: bool = False) -> jax.Array:
    """The kernel for `batches.run_flat`.

    If it `skips_missing` matrices, an index past the stack leaves its results undefined.
    """
    *batch, vectors, outputs = flat_result_shape(operands, options)
    chosen = choose_plan(plan, Problem.of(operands, options, prod(batch), vectors))
    splits, epilogue_operands = chosen.split_k.splits, _epilogue_operands(operands)
    if splits > 1:
        operands = operands._replace(y=None, alpha=None, beta=None)
    dtype = jnp.float32 if splits > 1 else options.out_dtype

    def body(at: list[Index], cluster: Cluster, inputs: Operands, output: jax.Ref) -> None:
        exists = inputs.index[at[0], 0, 0] < operands.a.shape[-3] if skips_missing else True
        pl.when(exists)(lambda: _run_block(chosen, operands, options, at, cluster, inputs, output))

    result = launch(
        "gemv",
        body,
        with_one_leading_axis(operands),
        jax.ShapeDtypeStruct((prod(batch), vectors, splits, outputs), dtype),
        chosen.launch,
    ).reshape(*batch, vectors, splits, outputs)
    if splits > 1:
        return sum_columns(result, options.out_dtype, math.combine, epilogue_operands)
    return result.squeeze(-2)


def with_one_leading_axis(operands: Operands) -> Operands:
    """TMA takes few axes."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), operands)


def _epilogue_operands(operands: Operands) -> list:
    return [operands.y, operands.alpha, operands.beta]


def _run_block(
    plan: GemvPlan,
    operands: Operands,
    options: Options,
    at: list[Index],
    cluster: Cluster,
    inputs: Operands,
    output: jax.Ref,
) -> None:
    matrix, split, tile_number = at
    refs = matrix_refs(inputs, operands, unravel(matrix, flat_result_shape(operands, options)[:-2]))
    place = [matrix, Window(0, plan.problem.vectors), split, plan.tiles[tile_number]]

    def store(results: list[jax.Array]) -> None:
        memory.store(plan.mainloop.result_layout, output, place, *results)

    sum_products([(plan, refs)], options, split, tile_number, cluster, store)


def sum_products(
    products: Sequence[tuple[GemvPlan, Operands]],
    options: Options,
    split: Index,
    tile_number: Index,
    cluster: Cluster,
    store: Callable[[list[jax.Array]], None],
    has_loaded: bool = False,
) -> None:
    """Sums one tile of each product in turn. `store` gets them all, in a cluster's first block.

    The operands are the refs of one matrix. `has_loaded` says that loads for `store` are waiting.
    """
    # What the end needs is loaded first, so that its latency hides behind the mainloop.
    tiles = [_ProductTile.load(plan, refs, options, tile_number) for plan, refs in products]
    if has_loaded or any(jax.tree.leaves((t.epilogue_values, t.output_scales)) for t in tiles):
        start_loads()
    layout = tiles[0].plan.mainloop.result_layout

    def store_sums(sums: list[jax.Array]) -> None:
        pairs = zip(sums, tiles, strict=True)
        store([math.combine(each, *tile.epilogue_values) for each, tile in pairs])

    def finish(totals: list[jax.Array]) -> None:
        sums = [tile.scaled(total) for tile, total in zip(tiles, totals, strict=True)]
        # Storing before the check puts the rare code last. Jumping over it cost up to 4%.
        store_sums(sums)
        if any(tile.plan.checks_for_overflow for tile in tiles):
            overflowed = functools.reduce(jnp.logical_or, (any_not_finite(s, layout) for s in sums))
            pairs = list(zip(sums, tiles, strict=True))
            pl.when(overflowed)(lambda: store_sums([tile.mended(s, split) for s, tile in pairs]))

    cluster.reduce_to_first([tile.add_up(split, cluster.rank) for tile in tiles], layout, finish)


@dataclasses.dataclass(frozen=True)
class _ProductTile:
    plan: GemvPlan
    tile: Tile
    epilogue_values: list
    output_scales: list[jax.Array]

    @staticmethod
    def load(
        plan: GemvPlan, refs: Operands, options: Options, tile_number: Index
    ) -> "_ProductTile":
        problem, layout = plan.problem, plan.mainloop.result_layout
        vectors, outputs = Window(0, problem.vectors), plan.tiles[tile_number]
        epilogue_values = jax.tree.map(
            lambda ref: memory.load(layout, ref, [vectors, outputs], jnp.float32),
            _epilogue_operands(refs),
        )
        term_scales, scales = refs.scale, []
        if refs.scale is not None and not problem.scales_vary_with_terms:
            term_scales, block_outputs = None, problem.block_outputs
            scales.append(_load_output_scales(plan, refs.scale, outputs, block_outputs, options))
        if refs.tensor_scale is not None:
            scales.append(_load_output_scales(plan, refs.tensor_scale, outputs, 1, options))
        scale, zero_point = jax.tree.map(Grid, (term_scales, refs.zero_point))
        weights = Weights(
            refs.a, options.code_type, scale, options.scale_type, zero_point, problem.block
        )
        return _ProductTile(plan, Tile(weights, refs.x, vectors, outputs), epilogue_values, scales)

    def add_up(self, split: Index, rank: Index) -> jax.Array:
        plan = self.plan
        steps = plan.split_k.steps(plan.problem.terms, split, rank)
        add_up = functools.partial(plan.mainloop.sum, plan.problem, self.tile, steps)
        return first_try(add_up, plan) if plan.checks_for_overflow else add_up()

    def scaled(self, sums: jax.Array) -> jax.Array:
        return functools.reduce(jnp.multiply, self.output_scales, sums)

    def mended(self, sums: jax.Array, split: Index) -> jax.Array:
        return mend_overflow(sums, self.plan, self.tile, split, self.scaled)


def _load_output_scales(
    plan: GemvPlan, ref: jax.Ref, outputs: Window, block_outputs: int, options: Options
) -> jax.Array:
    """For scales that are the same for all the terms of an output."""
    problem = plan.problem
    along_outputs = ScaleAxis(1, outputs.start, block_outputs)
    axes = in_matrix_order(problem.transposed, along_outputs, ScaleAxis(0, 0, problem.terms))
    return gather_scales(
        ref, plan.mainloop.result_layout, plan.sums_shape, axes, options.scale_type
    )


def matrix_refs(refs: Operands, operands: Operands, matrix: list[Index]) -> Operands:
    """The 2-D parts of the operands that belong to one matrix of the batch."""
    position: Index = 0
    if refs.index is not None:
        index = refs.index[ravel(matrix, operands.index.shape[:-2]), 0, 0]
        position = math.position_in_stack(index, operands.a.shape[-3])

    def part(ref: jax.Ref, operand: jax.Array) -> jax.Ref:
        leading = operand.shape[:-2]
        return ref.at[ravel([*matrix, position][: len(leading)], leading)]

    return jax.tree.map(part, refs, operands)
