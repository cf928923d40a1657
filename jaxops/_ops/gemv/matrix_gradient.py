"""The primitive for gemv's gradient for `a`: outer products, summed over what shares a matrix."""

import dataclasses
import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType, arithmetic_dtype
from jaxops._core.equation import Definition, Run
from jaxops._core.primitive import Op
from jaxops._core.shapes import Shape, broadcast_axes, sum_to
from jaxops._core.sharding.axes import Axes, Shard
from jaxops._ops.gemv import groups
from jaxops._ops.gemv.reference import copies_no_more_than_the_stack


class Operands(NamedTuple):
    """Vectors along the matrix's two axes, and for a stack, where each pair belongs in it."""

    down: Any
    across: Any
    position: Any = None
    stack: Any = None
    """The positions that the result holds. It gives the stack axis its size and its sharding."""


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: DType
    summed_axes: tuple[int, ...]
    """The batch axes, negative and counted in the vectors, along which the result has size 1."""
    stack_axis: int | None

    @property
    def core_rank(self) -> int:
        return -min(self.stack_axis or -1, *self.summed_axes, -1)

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the result": self.out_dtype}


def _reference(operands: Operands, options: Options) -> list[jax.Array]:
    down, across, position, stack = operands
    if down.dtype != across.dtype:
        wide = arithmetic_dtype(down.dtype, across.dtype)
        down, across = down.astype(wide), across.astype(wide)
    batch = jnp.broadcast_shapes(*(each.shape[:-1] for each in jax.tree.leaves(operands[:3])))
    kept = [1 if axis in options.summed_axes else batch[axis + 1] for axis in range(-down.ndim, -1)]
    if options.stack_axis is None:
        gradient = _outer_products(down, across, batch, tuple(kept))
    else:
        kept[options.stack_axis + 1] = stack.shape[options.stack_axis]
        own = (position - lax.slice_in_dim(stack, 0, 1, axis=options.stack_axis))[..., 0]
        gradient = _into_stack(down, across, own, batch, tuple(kept), options.stack_axis + 1)
    return [sum_to(gradient, jax.ShapeDtypeStruct(gradient.shape, options.out_dtype))]


def _outer_products(down: jax.Array, across: jax.Array, batch: Shape, kept: Shape) -> jax.Array:
    summed = broadcast_axes(kept, batch)
    others = tuple(axis for axis in range(len(batch)) if axis not in summed)
    down, across = (jnp.broadcast_to(each, (*batch, each.shape[-1])) for each in (down, across))
    gradient = lax.dot_general(
        down,
        across,
        ((summed, summed), (others, others)),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=arithmetic_dtype(down.dtype),
    )
    return jnp.expand_dims(gradient, summed)


def _into_stack(
    down: jax.Array, across: jax.Array, position: jax.Array, batch: Shape, stack: Shape, axis: int
) -> jax.Array:
    matrix = (down.shape[-1], across.shape[-1])
    if prod((*stack, *matrix)) == 0 or copies_no_more_than_the_stack(position, stack, axis):
        picked = groups.picked_matrices(position, stack, axis)
        sums = _outer_products(down, across, batch, picked.shape)
        total = jnp.zeros((prod(stack), *matrix), sums.dtype).at[picked].add(sums, mode="drop")
        return total.reshape(*stack, *matrix)

    first, rest, steps = groups.sort_into_groups(position, stack, axis, batch, prod(matrix))
    total = _add_tiles(batch, _sums_of_tiles(batch, down, across, first), down, across, rest, steps)
    return total.reshape(*stack, *matrix)


def _sums_of_tiles(
    batch: Shape, down: jax.Array, across: jax.Array, members: jax.Array
) -> jax.Array:
    downs, acrosses = (groups.gather_vectors(each, batch, members) for each in (down, across))
    return _outer_products(downs, acrosses, members.shape, (len(members), 1))[:, 0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _add_tiles(
    batch: Shape,
    total: jax.Array,
    down: jax.Array,
    across: jax.Array,
    tiles: groups.Tiles,
    steps: jax.Array | int,
) -> jax.Array:
    def step(number: jax.Array, total: jax.Array) -> jax.Array:
        sums = _sums_of_tiles(batch, down, across, tiles.members[number])
        return total.at[tiles.matrix[number]].add(sums)

    return lax.fori_loop(0, steps, step, total)


@_add_tiles.defjvp
def _add_tiles_jvp(batch: Shape, primals: Any, tangents: Any) -> Any:
    """Only a loop of known length has a reverse derivative, so this takes the empty steps too."""
    *floats, tiles, _ = primals
    every_step = functools.partial(_add_tiles.fun, batch, tiles=tiles, steps=len(tiles.matrix))
    return jax.jvp(every_step, floats, list(tangents[:3]))


def _axes(operands: Operands, options: Options) -> Axes:
    batch = range(-operands.down.ndim, -1)
    down, across = [*batch, "rows"], [*batch, "columns"]
    located = [options.stack_axis] if options.stack_axis else []
    return Axes(
        Operands(down, across, down, down), [[*down, "columns"]], located=located, batch=batch
    )


def _on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    if not shard.mesh_axes(options.summed_axes):
        return run(operands, options)
    wide = dataclasses.replace(options, out_dtype=arithmetic_dtype(options.out_dtype))
    return [shard.sum(run(operands, wide)[0], options.summed_axes).astype(options.out_dtype)]


matrix_gradient_p = Op(
    Definition("gemv_matrix_gradient", _reference, _axes, _on_shard, reference_has_loops=True)
)
