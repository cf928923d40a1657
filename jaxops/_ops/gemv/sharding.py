"""gemv over a mesh: split by batch or by outputs, or else with one all-reduce."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxops._core import blocks
from jaxops._core.dtypes import arithmetic_dtype, widen
from jaxops._core.equation import Run
from jaxops._core.sharding.axes import Axes, Axis, Shard
from jaxops._ops.gemv import math
from jaxops._ops.gemv.signature import Operands, Options


def matrix_labels(rank: int, options: Options) -> list[Hashable]:
    batch = ["stack" if axis == options.stack_axis else axis for axis in range(-rank, -2)]
    return [*batch, *(("terms", "outputs") if options.transpose else ("outputs", "terms"))]


def axes(operands: Operands, options: Options) -> Axes:
    matrix = matrix_labels(operands.a.ndim, options)
    words = [*matrix[:-1], Axis(matrix[-1], per_word=options.per_word)]
    grid = blocks.grid_labels(matrix, options.block, options.matrix_shape(operands.a))
    x, y = [*matrix[:-2], "terms"], [*matrix[:-2], "outputs"]
    located = ["stack", *(matrix[-2:] if isinstance(options.block, tuple) else ())]
    return Axes(
        Operands(words, x, y, y, y, grid, y, grid, matrix), [y], located=located, batch=matrix[:-2]
    )


def with_own_scales(operands: Operands, options: Options, shard: Shard) -> tuple[Operands, Options]:
    """Where a shard cuts blocks, it has been given all their scales, and picks its own."""
    if operands.scale is None:
        return operands, options
    labels, shape = matrix_labels(operands.a.ndim, options), options.matrix_shape(operands.a)
    block, places = blocks.cut_by_shard(options.block, shape, labels, shard)
    scale, zero_point = blocks.take_scales((operands.scale, operands.zero_point), places)
    operands = operands._replace(scale=scale, zero_point=zero_point)
    return operands, dataclasses.replace(options, block=block)


def on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    operands, options = with_own_scales(operands, options, shard)
    a, _, y, alpha, beta, _, index, *_ = operands
    if not shard.mesh_axes(["terms", "stack"]):
        return run(operands, options)

    wide = arithmetic_dtype(options.out_dtype, *(each.dtype for each in jax.tree.leaves(operands)))
    if "stack" in shard.split:
        # A zero alpha leaves out the vectors whose matrices other devices hold.
        index = math.position_in_stack(index, shard.extents["stack"]) - shard.starts["stack"]
        is_here = (index >= 0) & (index < a.shape[options.stack_axis])
        alpha = jnp.where(is_here, jnp.ones((), wide) if alpha is None else alpha, 0)
    partial = operands._replace(y=None, alpha=alpha, beta=None, index=index)
    (product,) = run(partial, options.unrounded(wide))
    y, beta = jax.tree.map(lambda each: widen(each, wide), (y, beta))
    total = shard.sum(product, ["terms", "stack"])
    return [math.combine(total, y, None, beta).astype(options.out_dtype)]
