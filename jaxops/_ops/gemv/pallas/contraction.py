"""The gemv kernel: a block streams the terms of a tile of outputs past up to 16 vectors."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.team import Team
from jaxops._core.mosaic.tiling import Index, Tiles, Window
from jaxops._ops.gemv import math
from jaxops._ops.gemv.pallas import plan as planning
from jaxops._ops.gemv.pallas.work import Block, Steps
from jaxops._ops.gemv.signature import Operands


def sum_partials(partials: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Adds up `[..., parts, n]` into `[..., 1, n]`, within gemv's error bound."""
    return contract(Operands(partials, None, None, None, None), True, dtype)


def contract(operands: Operands, transposed: bool, out_dtype: DTypeLike) -> jax.Array:
    """gemv on `a[..., rows, columns]` and `x[..., vectors, terms]`. An absent `x` is all ones."""
    a, x = operands.a, operands.x
    batch = a.shape[:-2]
    terms, outputs = a.shape[-2:] if transposed else a.shape[:-3:-1]
    vectors = max((array.shape[-2] for array in jax.tree.leaves(operands[1:])), default=1)
    x_dtype = None if x is None else x.dtype
    plan = planning.plan(
        planning.Problem(
            prod(batch), vectors, outputs, terms, transposed, a.dtype, x_dtype, len(batch)
        )
    )
    product, layout = plan.product, plan.product.result_layout
    tiles, all_vectors = Tiles(outputs, plan.tile_outputs), Window(0, vectors)
    is_split = plan.splits > 1

    def body(at: list[Index], team: Team, inputs: Operands, output: Any) -> None:
        *matrix, split, tile = at
        window = tiles[tile]

        selection = [*matrix, all_vectors, window]
        extras = jax.tree.map(lambda ref: layout.load(ref, selection, jnp.float32), inputs[2:])
        steps = Steps(
            terms, plan.step_terms, split * team.size + team.rank, plan.splits * team.size
        )
        sums = product.sum(Block(inputs.a, inputs.x, matrix, all_vectors, window), steps)

        def finish(total: jax.Array) -> None:
            result = math.combine(total, *extras)
            layout.store(output, [*matrix, all_vectors, split, window], result)

        team.sum_in_leader(sums, layout, finish)

    result = launch(
        "gemv",
        body,
        Operands(a, x, None, None, None) if is_split else operands,
        jax.ShapeDtypeStruct(
            (*batch, vectors, plan.splits, outputs), jnp.float32 if is_split else out_dtype
        ),
        grid=(*batch, plan.splits, tiles.count),
        team_size=plan.team_size,
        swapped_shape=layout.held_shape([vectors, plan.tile_outputs]),
    )
    if is_split:
        extras = jax.tree.map(lambda array: jnp.expand_dims(array, -2), operands[2:])
        result = contract(Operands(result, None, *extras), True, out_dtype)
    return result.reshape(*batch, vectors, outputs)
