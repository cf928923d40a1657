"""Runs an op on each shard of operands that are sharded over explicit mesh axes.

The primitives see only whole arrays or one device's shard. `shard_map` brings the derivative and
batching rules, and with them the all-reduce of a replicated operand's gradient.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax

# Operands name their axes with labels. Axes with one label are split alike.
type Labels = Sequence[Hashable]
type MeshAxes = dict[Hashable, tuple[str, ...]]


def split_of(
    operands: Any, labels: Sequence[Labels | None], whole: Collection[Hashable] = ()
) -> MeshAxes:
    """The mesh axes over which each label is split. Earlier operands have their way."""
    split: MeshAxes = {}
    for operand, own_labels in zip(operands, labels, strict=True):
        if operand is None or own_labels is None:
            continue
        for label, part in zip(
            own_labels, jax.typeof(operand).sharding.spec.partitions, strict=False
        ):
            axes = tuple(jax.tree.leaves(part))
            taken = {axis for each in split.values() for axis in each}
            if axes and label not in whole and label not in split and taken.isdisjoint(axes):
                split[label] = axes
    return split


def shard_count(operands: Any, axes: tuple[str, ...]) -> int:
    sizes = _mesh(operands).shape
    return math.prod(sizes[axis] for axis in axes)


def on_shards(
    call: Callable[[Any], Sequence[jax.Array]],
    operands: Any,
    labels: Sequence[Labels | None],
    split: MeshAxes,
    result_labels: Sequence[Labels],
) -> list[jax.Array]:
    """Calls `call(operands)` on each device. It must reduce over labels that its results lack."""
    mesh = _mesh(operands)
    if shard_count(operands, mesh.explicit_axes) == 1 or _vmap_took_every_axis(mesh):
        return list(call(operands))

    def spec(own_labels: Labels, shape: Sequence[int] | None = None) -> jax.P:
        sizes = shape or [0] * len(own_labels)
        pairs = zip(own_labels, sizes, strict=True)
        return jax.P(*(None if size == 1 else split.get(label) for label, size in pairs))

    specs = operands._make(
        None if operand is None else spec(own or (), operand.shape)
        for operand, own in zip(operands, labels, strict=True)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda shards: list(call(shards)),
            in_specs=(specs,),
            out_specs=[spec(each) for each in result_labels],
            # The empty set means every axis but those that an enclosing vmap has taken.
            axis_names=set() if mesh.are_all_axes_explicit else set(mesh.explicit_axes),
        )(jax.tree.map(jax.reshard, operands, specs))


def _vmap_took_every_axis(mesh: Any) -> bool:
    """A mapped axis's mesh axes do not show in the operands' types. Only shard_map can tell."""
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            jax.shard_map(lambda: (), in_specs=(), out_specs=())()
    except ValueError:
        return True
    return False


def _mesh(operands: Any) -> Any:
    meshes = [jax.typeof(operand).sharding.mesh for operand in jax.tree.leaves(operands)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])
