"""Explicit and manual mesh axes, which show in the types of arrays."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxops._core.sharding.axes import Labelling, MeshAxes, OnShard, Split

NO_MESH = AbstractMesh((), ())


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    return next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), NO_MESH)


def spec_of(aval: Any) -> list[MeshAxes]:
    """The explicit mesh axes of each axis."""
    return [tuple(jax.tree.leaves(part)) for part in aval.sharding.spec.partitions]


def shardings(
    labelling: Labelling, avals: Sequence[Any]
) -> tuple[list[NamedSharding], list[NamedSharding]]:
    """Those that the inputs of a call agree on, and those that its results then have."""
    mesh, split = mesh_of(avals), _split(labelling, avals)
    inputs, results = (
        [NamedSharding(mesh, spec) for spec in labelling.specs(arrays, split, mesh.shape)]
        for arrays in (labelling.inputs, labelling.results)
    )
    return inputs, results


def reshard(array: jax.Array, sharding: Any) -> jax.Array:
    """`jax.reshard`, which also works where the program has not called `jax.set_mesh`."""
    if not sharding.mesh.explicit_axes or jax.typeof(array).sharding == sharding:
        return array
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.reshard(array, sharding.spec)


def leading(array: jax.Array, rank: int) -> NamedSharding | None:
    """The explicit sharding of the first `rank` axes, if the array has any."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*sharding.spec.partitions[:rank])
    return sharding.update(spec=spec) if sharding.mesh.explicit_axes else None


def shard_count(array: jax.Array, axis: int) -> int:
    aval = jax.typeof(array)
    return math.prod(aval.sharding.mesh.shape[each] for each in spec_of(aval)[axis])


def gather_last_axis(array: jax.Array) -> jax.Array:
    sharding = leading(array, array.ndim - 1)
    return array if sharding is None else reshard(array, sharding)


def on_each_shard(
    on_shard: OnShard,
    labelling: Labelling,
    whole: Collection[Hashable],
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    """Runs a call under `shard_map`. The mesh's automatic axes, if any, must have size 1."""
    avals = list(map(jax.typeof, operands))
    mesh, split = mesh_of(avals), _split(labelling, avals, whole)
    in_specs, out_specs = (
        labelling.specs(arrays, split, mesh.shape)
        for arrays in (labelling.inputs, labelling.results)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        inputs = jax.reshard([*operands, *labelling.positions()], in_specs)
        results = jax.shard_map(
            # Without jit, constants become operands, and an empty one crashes JAX 0.11's compiler.
            jax.jit(labelling.on_device(on_shard, split)),
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            check_vma=False,
        )(*inputs)
    return list(map(reshard, results, shardings(labelling, avals)[1]))


def partitioned_by_xla[**Arguments, Result](
    fn: Callable[Arguments, Result], mesh: AbstractMesh, result_specs: Any
) -> Callable[Arguments, Result]:
    """Lets `jax.numpy` code that knows nothing of shardings take arrays on explicit axes."""
    if not mesh.explicit_axes:
        return fn

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                fn, axes=mesh.explicit_axes, out_sharding=result_specs
            )
            result: Result = automatic(*args, **kwargs)
            return result

    return call


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, makes all arrays vary over the same axes. Its transpose is the psum."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(sorted(union - own)), to="varying") if union - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def _split(labelling: Labelling, avals: Sequence[Any], whole: Collection[Hashable] = ()) -> Split:
    wishes = zip(labelling.inputs, map(spec_of, avals), strict=False)
    return labelling.split(wishes, mesh_of(avals).shape, whole)
