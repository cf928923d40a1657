"""The gemv kernel: a block streams the terms of a tile of outputs past up to 16 vectors."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core import fp8
from jaxops._core.mosaic.blocks import Along, gather_scales
from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index, Tiles, Window, ravel
from jaxops._ops.gemv import math
from jaxops._ops.gemv.batches import flat_result_shape
from jaxops._ops.gemv.pallas import plan as planning
from jaxops._ops.gemv.pallas.problem import Problem
from jaxops._ops.gemv.pallas.work import Block, Steps, in_matrix_order
from jaxops._ops.gemv.signature import Operands, Options


def sum_partials(partials: jax.Array, dtype: DTypeLike, *extras: Any) -> jax.Array:
    """Sums `[..., parts, n]` to `[..., 1, n]` within gemv's bound; applies y, alpha and beta."""
    operands = Operands(partials[..., None, :, :], None, *extras)
    return contract(operands, Options(True, False, jnp.dtype(dtype)))


def contract(operands: Operands, options: Options) -> jax.Array:
    """The kernel for `batches.run_flat`. An absent `x` is all ones."""
    *batch, vectors, outputs = flat_result_shape(operands, options)
    problem = _problem(operands, options)
    plan = planning.plan(problem)
    layout, tiles = plan.product.result_layout, Tiles(outputs, plan.tile_outputs)
    extras = (operands.y, operands.alpha, operands.beta)
    if plan.splits > 1:
        operands = operands._replace(y=None, alpha=None, beta=None)

    def body(at: list[Index], team: Team, inputs: Operands, output: Any) -> None:
        *matrix, split, tile = at
        own = _own_refs(inputs, operands, matrix)
        windows = Window(0, vectors), tiles[tile]
        own_extras = jax.tree.map(lambda ref: layout.load(ref, windows, jnp.float32), own[2:5])
        term_scales, output_scales = own.scale, None
        if own.scale is not None and not problem.scales_vary_with_terms:
            along = Along(1, windows[1].start, problem.block[options.transpose])
            grid = in_matrix_order(options.transpose, along, Along(0, 0, problem.terms))
            shape = layout.held_shape([vectors, plan.tile_outputs])
            term_scales, output_scales = None, gather_scales(own.scale, layout, shape, grid)
        if jax.tree.leaves((own_extras, output_scales)):
            start_loads()
        block = Block(own.a, own.x, *windows, options.code_type, term_scales, problem.block)
        steps = Steps(
            problem.terms, plan.step_terms, split * team.size + team.rank, plan.splits * team.size
        )

        def finish(total: jax.Array) -> None:
            result = math.combine(
                total if output_scales is None else total * output_scales, *own_extras
            )
            layout.store(output, [*matrix, windows[0], split, windows[1]], result)

        team.sum_in_leader(plan.product.sum(block, steps), layout, finish)

    dtype = jnp.float32 if plan.splits > 1 else options.out_dtype
    result = launch(
        "gemv",
        body,
        # The copy engine takes few axes, so the leading ones become one.
        jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), operands),
        jax.ShapeDtypeStruct((*batch, vectors, plan.splits, outputs), dtype),
        grid=(*batch, plan.splits, tiles.count),
        team_size=plan.team_size,
        swapped_shape=layout.held_shape([vectors, plan.tile_outputs]),
    )
    if plan.splits > 1:
        each_vector = jax.tree.map(lambda array: array[..., None, :], extras)
        result = sum_partials(result, options.out_dtype, *each_vector)
    return result.reshape(*batch, vectors, outputs)


def _problem(operands: Operands, options: Options) -> Problem:
    *batch, vectors, outputs = flat_result_shape(operands, options)
    return Problem(
        matrices=prod(batch),
        vectors=vectors,
        outputs=outputs,
        terms=operands.a.shape[-2 if options.transpose else -1],
        transposed=options.transpose,
        a_dtype=options.code_type or operands.a.dtype,
        x_dtype=getattr(operands.x, "dtype", None),
        scale_dtype=getattr(operands.scale, "dtype", None),
        block=fp8.block_sizes(options.block, operands.a.shape),
    )


def _own_refs(refs: Operands, operands: Operands, matrix: list[Index]) -> Operands:
    """The 2-D parts of the operands that belong to one matrix of the batch."""
    position: Index = 0
    if refs.index is not None:
        index = refs.index[ravel(matrix, operands.index.shape[:-2]), 0, 0]
        position = math.position_in_stack(index, operands.a.shape[-3])

    def own(ref: Any, operand: jax.Array) -> Any:
        leading = operand.shape[:-2]
        return ref.at[ravel([*matrix, position][: len(leading)], leading)]

    return jax.tree.map(own, refs, operands)
