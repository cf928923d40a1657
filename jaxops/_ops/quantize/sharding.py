"""Quantisation over a mesh. Devices that share a block agree on its largest absolute value."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks
from jaxops._core.equation import Run
from jaxops._core.shapes import ceil_div
from jaxops._core.sharding.axes import Axes, Shard
from jaxops._ops.quantize import reference
from jaxops._ops.quantize.signature import Operands, Options


def axes(operands: Operands, options: Options) -> Axes:
    labels = range(-operands.x.ndim, 0)
    grid = blocks.grid_labels(labels, options.recipe.block, operands.x.shape)
    results = [labels, grid] if operands.scale is None else [labels]
    located = labels[-2:] if isinstance(options.recipe.block, tuple) else ()
    return Axes(Operands(labels, grid), results, located=located)


def on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    (x, scale), recipe = operands, options.recipe
    block, places = blocks.cut_by_shard(recipe.block, x.shape, (-2, -1), shard)
    own = dataclasses.replace(options, recipe=dataclasses.replace(recipe, block=block))
    if scale is None:
        extents = [shard.extents.get(axis, 1) for axis in (-2, -1)]
        sizes = blocks.block_sizes(recipe.block, tuple(extents))
        shared = [axis for axis in (-2, -1) if axis in places or sizes[axis] == extents[axis]]
        mesh_axes = shard.mesh_axes([*range(-options.core_rank, -2), *shared])
        if not mesh_axes:
            return run(operands, options)
        largest = reference.largest_bits(x, own)
        for axis, place in places.items():
            count, parts = ceil_div(extents[axis], sizes[axis]), jnp.moveaxis(largest, axis, 0)
            largest = jnp.moveaxis(jax.ops.segment_max(parts, place, count), 0, axis)
        scale = reference.scale_of(lax.pmax(largest, mesh_axes), recipe)
    (codes,) = run(Operands(x, blocks.take_scales(scale, places)), own)
    return [codes, scale] if operands.scale is None else [codes]
