"""An op's labels for its axes, and the split of a call over a mesh that follows from them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.shapes import Shape

type MeshAxes = tuple[Hashable, ...]
# For each label that is split, the mesh axes over which it is.
type Split = Mapping[Hashable, MeshAxes]


class Axis(NamedTuple):
    """Axes with one label are split alike. An axis of size 1 broadcasts, and is never split."""

    label: Hashable
    block: int = 1
    """In a grid of scales, how many elements share an entry."""
    per_word: int = 1
    """In packed values, how many elements an entry holds."""
    leads: bool = True
    """If not, the axis is split as the others are, and its own sharding has no say."""


@dataclasses.dataclass(frozen=True)
class Axes:
    """For each operand and result, a label or an `Axis` for each of its axes."""

    operands: Any
    """A pytree like the operands."""
    results: Sequence[Sequence[Hashable]]
    whole_for_kernels: Collection[Hashable] = ()
    """Only the reference can work on a part of these, so a forced kernel has them gathered."""
    located: Collection[Hashable] = ()
    """A device is told where its part of these starts."""
    batch: Collection[Hashable] = ()
    """The labels of a product's vectors, which XLA would rather keep in place than the matrix."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a call."""

    split: Split
    extents: Mapping[Hashable, int]
    starts: Mapping[Hashable, jax.Array]

    def mesh_axes(self, labels: Iterable[Hashable]) -> MeshAxes:
        return tuple(axis for label in labels for axis in self.split.get(label, ()))

    def seen_as(self, names: Mapping[Hashable, Hashable]) -> "Shard":
        """For code with labels of its own: each of the `names` stands for one of this shard's."""

        def renamed[T](by_label: Mapping[Hashable, T]) -> dict[Hashable, T]:
            known = {own: by_label[label] for own, label in names.items() if label in by_label}
            return {**by_label, **known}

        return Shard(renamed(self.split), renamed(self.extents), renamed(self.starts))

    def sum(self, value: jax.Array, labels: Iterable[Hashable]) -> jax.Array:
        """Adds up `value` over the devices among which the labels are split."""
        return lax.psum(value, self.mesh_axes(labels))


# Computes a device's results from its flat operands.
type OnShard = Callable[[Sequence[jax.Array], Shard], Sequence[jax.Array]]


class Labelling:
    """The axes of one call. Its arrays are the operands, the `positions` and then the results."""

    def __init__(self, axes: Axes, operands: Sequence[Any], results: Sequence[Any]) -> None:
        leaves, tree = jax.tree.flatten(operands, is_leaf=lambda operand: operand is None)
        pairs = zip(tree.flatten_up_to(axes.operands), leaves, strict=True)
        present = [pair for pair in pairs if pair[1] is not None]
        inputs = [_bind(labels, operand.shape) for labels, operand in present]
        outputs = [
            _bind(*pair) for pair in zip(axes.results, (r.shape for r in results), strict=True)
        ]
        self.extents: dict[Hashable, int] = {
            axis.label: size * axis.per_word
            for own, (_, operand) in zip(inputs, present, strict=True)
            for axis, size in zip(own, operand.shape, strict=True)
            if axis and axis.block == 1
        }
        self._word_sizes = {
            a.label: a.per_word for own in inputs for a in own if a and a.per_word > 1
        }
        self.whole_for_kernels, self.batch = axes.whole_for_kernels, axes.batch
        self._located = [label for label in axes.located if label in self.extents]
        self.operand_count = len(inputs)
        positions = [_bind([label], (self.extents[label],)) for label in self._located]
        self.inputs = inputs + positions
        self.results = outputs

    def positions(self) -> list[jax.Array]:
        """Further inputs, which count along the located labels, and are split with them."""
        return [jnp.arange(self.extents[label], dtype=jnp.int32) for label in self._located]

    def on_device(self, on_shard: OnShard, split: Split) -> Callable[..., list[jax.Array]]:
        """A function from a device's inputs to its results."""

        def call(*inputs: jax.Array) -> list[jax.Array]:
            operands, positions = inputs[: self.operand_count], inputs[self.operand_count :]
            starts = {label: own[0] for label, own in zip(self._located, positions, strict=True)}
            return list(on_shard(operands, Shard(split, self.extents, starts)))

        return call

    def split(
        self,
        wishes: Iterable[tuple[Sequence[Axis | None], Sequence[MeshAxes]]],
        mesh_shape: Mapping[Any, int],
        whole: Collection[Hashable] = (),
    ) -> Split:
        """Grants each axis the mesh axes that it has, unless an earlier array took them."""
        split: dict[Hashable, MeshAxes] = {}
        for own, spec in wishes:
            for axis, mesh_axes in zip(own, spec, strict=False):
                if not (axis and axis.leads and axis.block == 1) or axis.label in (*whole, *split):
                    continue
                taken = {each for others in split.values() for each in others}
                free = tuple(each for each in mesh_axes if each not in taken)
                while free and not self._can_split(axis.label, _shards(free, mesh_shape)):
                    free = free[:-1]
                if free:
                    split[axis.label] = free
        return split

    def specs(
        self, arrays: Sequence[Sequence[Axis | None]], split: Split, mesh_shape: Mapping[Any, int]
    ) -> list[jax.P]:
        """Where shards would cut a block in two, each device gets the whole of that grid axis."""

        def entry(axis: Axis | None) -> MeshAxes | None:
            if axis is None or axis.label not in split:
                return None
            mesh_axes = split[axis.label]
            aligned = axis.block * _shards(mesh_axes, mesh_shape)
            return mesh_axes if axis.block == 1 or self.extents[axis.label] % aligned == 0 else None

        return [jax.P(*map(entry, own)) for own in arrays]

    def _can_split(self, label: Hashable, shards: int) -> bool:
        """XLA pads uneven shards with any values, so nothing may be summed or looked up in them."""
        is_kept = all(any(axis and axis.label == label for axis in own) for own in self.results)
        is_batch = is_kept and label not in (*self._located, *self.whole_for_kernels)
        word = self._word_sizes.get(label, 1)
        return (is_batch and word == 1) or self.extents[label] % (shards * word) == 0


def _bind(labels: Sequence[Hashable], shape: Shape) -> list[Axis | None]:
    axes = (each if isinstance(each, Axis) else Axis(each) for each in labels)
    return [
        None if size == axis.per_word == 1 else axis for axis, size in zip(axes, shape, strict=True)
    ]


def _shards(mesh_axes: MeshAxes, mesh_shape: Mapping[Any, int]) -> int:
    return math.prod(mesh_shape[axis] for axis in mesh_axes)
