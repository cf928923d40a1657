"""The gemv kernel: a block streams the terms of a tile of outputs past its vectors."""

import functools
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
        # TMA takes few axes, so the leading ones become one.
        jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), operands),
        jax.ShapeDtypeStruct((prod(batch), vectors, splits, outputs), dtype),
        chosen.launch,
    ).reshape(*batch, vectors, splits, outputs)
    if splits > 1:
        return sum_columns(result, options.out_dtype, math.combine, epilogue_operands)
    return result.squeeze(-2)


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
    problem, layout, (matrix, split, tile_number) = plan.problem, plan.mainloop.result_layout, at
    refs = _matrix_refs(
        inputs, operands, unravel(matrix, flat_result_shape(operands, options)[:-2])
    )
    vectors, outputs = Window(0, problem.vectors), plan.tiles[tile_number]

    # What the end needs is loaded first, so that its latency hides behind the mainloop.
    epilogue_values = jax.tree.map(
        lambda ref: memory.load(layout, ref, [vectors, outputs], jnp.float32),
        _epilogue_operands(refs),
    )
    term_scales, output_scales = refs.scale, []
    if refs.scale is not None and not problem.scales_vary_with_terms:
        term_scales, block_outputs = None, problem.block_outputs
        output_scales.append(_load_output_scales(plan, refs.scale, outputs, block_outputs, options))
    if refs.tensor_scale is not None:
        output_scales.append(_load_output_scales(plan, refs.tensor_scale, outputs, 1, options))
    if jax.tree.leaves((epilogue_values, output_scales)):
        start_loads()

    scale, zero_point = jax.tree.map(Grid, (term_scales, refs.zero_point))
    weights = Weights(
        refs.a, options.code_type, scale, options.scale_type, zero_point, problem.block
    )
    tile = Tile(weights, refs.x, vectors, outputs)
    steps = plan.split_k.steps(problem.terms, split, cluster.rank)

    def scaled(sums: jax.Array) -> jax.Array:
        return functools.reduce(jnp.multiply, output_scales, sums)

    def store(sums: jax.Array) -> None:
        result = math.combine(sums, *epilogue_values)
        memory.store(layout, output, [matrix, vectors, split, outputs], result)

    def finish(total: jax.Array) -> None:
        sums = scaled(total)
        # Storing before the check puts the rare code last. Jumping over it cost up to 4%.
        store(sums)
        if plan.checks_for_overflow:
            mended = functools.partial(mend_overflow, sums, plan, tile, split, scaled)
            pl.when(any_not_finite(sums, layout))(lambda: store(mended()))

    add_up = functools.partial(plan.mainloop.sum, problem, tile, steps)
    total = first_try(add_up, plan) if plan.checks_for_overflow else add_up()
    cluster.reduce_to_first(total, layout, finish)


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


def _matrix_refs(refs: Operands, operands: Operands, matrix: list[Index]) -> Operands:
    """The 2-D parts of the operands that belong to one matrix of the batch."""
    position: Index = 0
    if refs.index is not None:
        index = refs.index[ravel(matrix, operands.index.shape[:-2]), 0, 0]
        position = math.position_in_stack(index, operands.a.shape[-3])

    def part(ref: jax.Ref, operand: jax.Array) -> jax.Ref:
        leading = operand.shape[:-2]
        return ref.at[ravel([*matrix, position][: len(leading)], leading)]

    return jax.tree.map(part, refs, operands)
