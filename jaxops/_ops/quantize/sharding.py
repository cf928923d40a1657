"""Quantisation over a mesh. Devices that share a block agree on its range."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks
from jaxops._core.equation import Run
from jaxops._core.recipes import Fp8
from jaxops._core.shapes import ceil_div
from jaxops._core.sharding.axes import Axes, Shard
from jaxops._ops.quantize import reference
from jaxops._ops.quantize.signature import Operands, Options


def axes(operands: Operands, options: Options) -> Axes:
    labels = range(-operands.x.ndim, 0)
    grid = blocks.grid_labels(labels, options.recipe.block, operands.x.shape)
    recipe = options.recipe
    found = [grid, *[grid] * (not recipe.symmetric), *[labels] * recipe.has_tensor_scale]
    results = [labels, *found] if operands.scale is None else [labels]
    located = labels[-2:] if isinstance(options.recipe.block, tuple) else ()
    return Axes(Operands(labels, grid), results, located=located)


def on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    (x, scale), recipe = operands, options.recipe
    block, places = blocks.cut_by_shard(recipe.block, x.shape, (-2, -1), shard)
    own = dataclasses.replace(options, recipe=recipe.with_block(block))
    if scale is not None:
        return run(Operands(x, blocks.take_scales(scale, places)), own)

    extents = [shard.extents.get(axis, 1) for axis in (-2, -1)]
    sizes = blocks.block_sizes(recipe.block, tuple(extents))
    shared = [axis for axis in (-2, -1) if axis in places or sizes[axis] == extents[axis]]
    block_axes = shard.mesh_axes([*range(-options.core_rank, -2), *shared])
    matrix_axes = shard.mesh_axes((-2, -1)) if recipe.has_tensor_scale else ()
    if not block_axes and not matrix_axes:
        return run(operands, options)
    extremes = reference.extreme_bits(x, own)
    for axis, place in places.items():
        count, parts = ceil_div(extents[axis], sizes[axis]), jnp.moveaxis(extremes, axis, 0)
        extremes = jnp.moveaxis(jax.ops.segment_max(parts, place, count), 0, axis)
    found = reference.parameters(lax.pmax(extremes, block_axes), recipe, matrix_axes)
    scale, zero_point = blocks.take_scales((found.scale, found.zero_point), places)
    if isinstance(recipe, Fp8):
        (codes,) = run(Operands(x, scale), own)
    else:
        codes = reference.encode(x, found._replace(scale=scale, zero_point=zero_point), own.recipe)
    return [codes, *jax.tree.leaves(found)]
