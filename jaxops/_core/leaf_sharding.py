"""The shardings of a `Quantized`'s leaves that follow from the sharding of its values."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxops._core import blocks
from jaxops._core.storage import Leaves, Storage


def shardings(leaves: Leaves, storage: Storage, sharding: NamedSharding | jax.P) -> Leaves:
    mesh: Any
    if isinstance(sharding, NamedSharding):
        mesh, spec, wrap = sharding.mesh, sharding.spec, lambda spec: sharding.update(spec=spec)
    else:
        mesh, spec, wrap = jax.sharding.get_abstract_mesh(), sharding, lambda spec: spec
    shape = storage.shape(leaves.words)
    if not isinstance(spec, jax.P) or len(spec) > len(shape) or mesh.empty:
        raise ValueError(
            f"sharding={sharding!r} must be a NamedSharding, or a PartitionSpec under "
            f"jax.set_mesh, for {len(shape)} axes."
        )
    parts = [*spec, *[None] * (len(shape) - len(spec))]
    if storage.transposed:
        parts[-2:] = parts[:-3:-1]

    def of_leaf(leaf: Any, block: tuple[int, int]) -> Any:
        """An entry of the leaf stands for a block of values, and no shard may cut one."""
        sizes = [*[1] * len(shape), *block][len(block) :]

        def is_split(part: Any, entries: int, extent: int, size: int) -> bool:
            shards = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(part))
            return entries * size == extent and (size == 1 or entries % shards == 0)

        axes = zip(parts, leaf.shape, shape, sizes, strict=True)
        return wrap(jax.P(*(each[0] if is_split(*each) else None for each in axes)))

    block = blocks.block_sizes(storage.block(len(shape)), shape)
    # A column order that is never split counts as one block as wide as a row.
    sizes = Leaves((1, storage.format.per_word), block, block, (1, 1), (1, 0), block)
    return Leaves._make(
        None if leaf is None else of_leaf(leaf, size)
        for leaf, size in zip(leaves, sizes, strict=True)
    )
