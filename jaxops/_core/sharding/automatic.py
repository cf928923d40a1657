"""Automatic mesh axes. XLA picks the shardings as it compiles, and then asks for a shard's code."""

import functools
import hashlib
import importlib
import math
import pathlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxops._core.shapes import Shape, ceil_div
from jaxops._core.sharding.axes import Axis, Labelling, MeshAxes, OnShard
from jaxops._core.sharding.explicit import NO_MESH
from jaxops._core.sharding.without_mesh import lower_without_mesh

REMEDY = "wrap the call in jax.sharding.explicit_axes"
# Of arrays that disagree, the one that would cost most to move has its way. XLA gathers all weights
# in one collective, ahead of their use, while each move of vectors waits for the step before it.
_COST_OF_MOVING_VECTORS = 8


def obstacle(context: mlir.ModuleContext, mesh: AbstractMesh) -> str | None:
    """Why XLA must not call back for this program, and the remedy."""
    config = jax.config
    if context.lowering_parameters.for_export or context.backend is None:
        return f"an exported program cannot hold a kernel on automatic mesh axes; {REMEDY}"
    if _has_persistent_cache() and not config.jax_remove_custom_partitioning_ptr_from_cache_key:
        return (
            "a kernel on automatic mesh axes would defeat the persistent cache; call "
            "jax.config.update('jax_remove_custom_partitioning_ptr_from_cache_key', True)"
        )
    if mesh.manual_axes and len(_free_axes(mesh)) > 1:
        # XLA then numbers the devices in an order that it does not tell, so a sum over one of the
        # axes could join the wrong ones.
        return f"shard_map leaves several mesh axes to XLA; {REMEDY}"
    if not config.jax_use_shardy_partitioner:
        return "kernels on automatic mesh axes need jax_use_shardy_partitioner"
    return None


def lower(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    on_shard: OnShard,
    on_whole: Callable[..., Sequence[jax.Array]],
    labelling: Labelling,
    whole: Collection[Hashable],
    mesh: AbstractMesh,
    identity: str,
) -> Any:
    """`identity` tells this call from any other with the same types."""
    partitioning = importlib.import_module("jax.experimental.custom_partitioning")
    module = context.module_context
    # Only their number and order matter.
    backend: Any = module.backend
    devices = backend.devices()[: device_count(module)]
    sharing = len(devices) // math.prod(mesh.shape[axis] for axis in mesh.manual_axes)

    count = labelling.operand_count
    call = partitioning.custom_partitioning(
        _and_false(lambda *inputs: jax.jit(on_whole)(*inputs[:count]))
    )
    call.def_partition(
        functools.partial(_partition, on_shard, labelling, whole, mesh, devices),
        decode_shardings=False,
        sharding_rule=_propagation_rule(partitioning, labelling),
    )

    def named(*operands: jax.Array) -> Any:
        *results, never = call(*operands, *labelling.positions())
        # XLA spreads shardings through elementwise ops first, and through a callback only along
        # with the products. By then a weight's sharding may have reached a norm's neighbours. So
        # arrays with the same axes meet in a select, which XLA drops once it has the shard's code.
        for at, axes in enumerate(labelling.results):
            for operand, own_axes in zip(operands, labelling.inputs, strict=False):
                if own_axes == axes and operand.shape == results[at].shape:
                    results[at] = lax.select(never, operand.astype(results[at].dtype), results[at])
        return results

    # The persistent cache's key leaves the callback out, so the name must say what it computes.
    sources = _source_digest() if _has_persistent_cache() else b""
    named.__name__ = "jaxops_" + hashlib.sha256(identity.encode() + sources).hexdigest()[:32]
    # JAX tells a lowering rule the devices only if the program as traced had such a call in it.
    with_devices = mlir.ShardingContext(sharing, tuple(devices[:sharing]))
    context = context.replace(module_context=module.replace(axis_context=with_devices))
    return lower_without_mesh(context, *values, fn=jax.jit(named))


def _and_false(fn: Callable[..., Sequence[jax.Array]]) -> Callable[..., list[Any]]:
    return lambda *inputs: [*fn(*inputs), np.False_]


def device_count(context: mlir.ModuleContext) -> int:
    if isinstance(context.axis_context, mlir.SPMDAxisContext):
        return int(context.axis_context.mesh.size)
    return int(context.axis_context.num_devices)


def _propagation_rule(partitioning: Any, labelling: Labelling) -> Any:
    """Lets a sharding spread between axes with one label. Any other axis is a factor alone."""
    shared = {label: f"label{number}" for number, label in enumerate(labelling.extents)}

    def is_shared(axis: Axis) -> bool:
        # Scales with a ragged last block can never be split as their values are.
        return axis.leads and labelling.extents[axis.label] % axis.block == 0

    def mappings(prefix: str, arrays: Sequence[Sequence[Axis | None]]) -> tuple[Any, ...]:
        return tuple(
            partitioning.ArrayMapping(
                *(
                    shared[axis.label] if axis and is_shared(axis) else f"{prefix}{number}_{at}"
                    for at, axis in enumerate(own)
                )
            )
            for number, own in enumerate(arrays)
        )

    return partitioning.SdyShardingRule(
        mappings("input", labelling.inputs), mappings("result", [*labelling.results, []])
    )


def _partition(
    on_shard: OnShard,
    labelling: Labelling,
    whole: Collection[Hashable],
    outer: AbstractMesh,
    devices: Sequence[Any],
    _: Mesh,
    inputs: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Mesh, Callable[..., Any], Any, Any]:
    """XLA's callback. XLA moves the arrays to the shardings that this returns."""
    *results, _never = results
    arrays = [*inputs, *results]
    mesh, specs = _find_mesh(arrays, devices[: inputs[0].sharding.num_devices])
    every_device = mesh
    if outer.manual_axes:
        # The shardings count only the devices of the one free axis, and a collective counts all.
        every_device = Mesh(np.reshape(devices, outer.axis_sizes), outer.axis_names)
        takes_all, free = len(mesh.axis_names), _free_axes(outer)
        specs = [[free * (len(axes) == takes_all) for axes in spec] for spec in specs]
        mesh = Mesh(mesh.devices.ravel(), free)
    wishes = list(zip([*labelling.inputs, *labelling.results], specs, strict=True))

    def cost_to_move(at: int) -> int:
        has_batch = any(axis and axis.label in labelling.batch for axis in wishes[at][0])
        return arrays[at].size * (_COST_OF_MOVING_VECTORS if has_batch else 1)

    order = sorted(range(len(arrays)), key=cost_to_move, reverse=True)
    split = labelling.split([wishes[at] for at in order], mesh.shape, whole)
    input_shardings, result_shardings = (
        [NamedSharding(mesh, spec) for spec in labelling.specs(own, split, mesh.shape)]
        for own in (labelling.inputs, labelling.results)
    )
    with jax.sharding.use_abstract_mesh(NO_MESH):
        shard_types = tuple(
            jax.core.ShapedArray(_shard_shape(result.shape, sharding), result.dtype)
            for result, sharding in zip(results, result_shardings, strict=True)
        )
    on_device = functools.partial(
        _without_mesh_p.bind, fn=labelling.on_device(on_shard, split), result_types=shard_types
    )
    result_shardings.append(NamedSharding(mesh, jax.P()))
    return every_device, _and_false(on_device), result_shardings, tuple(input_shardings)


def _shard_shape(shape: Shape, sharding: NamedSharding) -> Shape:
    """XLA pads uneven shards to this shape."""
    parts = (jax.tree.leaves(part) for part in sharding.spec)
    counts = (math.prod(sharding.mesh.shape[axis] for axis in axes) for axes in parts)
    return tuple(map(ceil_div, shape, counts))


# JAX traces the callback under the program's mesh. With explicit axes in it, each operation would
# get a sharding constraint, which XLA no longer takes by then.
_without_mesh_p = Primitive("without_mesh")
_without_mesh_p.multiple_results = True
_without_mesh_p.def_abstract_eval(lambda *_, fn, result_types: result_types)
mlir.register_lowering(_without_mesh_p, lower_without_mesh)


def _find_mesh(
    arrays: Sequence[jax.ShapeDtypeStruct], devices: Sequence[Any]
) -> tuple[Mesh, list[list[MeshAxes]]]:
    """A mesh that can express the arrays' shardings, and the mesh axes of each of their axes.

    The program's own mesh will not do, as XLA shards over parts of a mesh axis after a reshape.
    """
    count = len(devices)
    starts = []
    for array in arrays:
        slices = array.sharding.devices_indices_map((count,) * array.ndim)
        starts += [[slices[each][at].start or 0 for each in devices] for at in range(array.ndim)]

    # Along a mesh axis, the start of a device's part grows by equal steps.
    sizes: list[int] = []
    steps: list[Any] = []
    while (stride := math.prod(sizes)) < count:
        for size in (n for n in range(2, count // stride + 1) if count // stride % n == 0):
            growth = np.diff(
                np.reshape(starts, (len(starts), count // stride // size, size, stride)), axis=2
            )
            if (growth == growth[:, :1, :1, :1]).all():
                break
        sizes.insert(0, size)
        steps.insert(0, growth[:, 0, 0, 0])

    names = [f"jaxops_{number}" for number in range(len(sizes))]
    mesh_axes = (
        tuple(names[at] for at in np.argsort(-own) if own[at] > 0) for own in np.transpose(steps)
    )
    specs = [[next(mesh_axes) for _ in array.shape] for array in arrays]
    return Mesh(np.reshape(devices, sizes), names), specs


def _free_axes(mesh: AbstractMesh) -> MeshAxes:
    return tuple(a for a, size in mesh.shape.items() if size > 1 and a not in mesh.manual_axes)


def _has_persistent_cache() -> bool:
    return bool(jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir)


@functools.cache
def _source_digest() -> bytes:
    """Another version of jaxops may give a shard other code."""
    files = sorted(pathlib.Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
