"""Makes Mosaic emit instructions for the chip that a kernel was planned for.

Mosaic takes the architecture from the abstract mesh's device or else from the default device, and
assumes Hopper where that is no GPU. Its Hopper code does not compile for older chips.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractDevice

from jaxops._core.chip import Chip
from jaxops._core.sharding.without_mesh import lower_without_mesh

type Launch = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class _Gpu(AbstractDevice):
    compute_capability: str


def call_for_chip(
    chip: Chip,
    launch: Launch,
    arrays: Sequence[jax.Array],
    output_types: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """`launch(*arrays)`, traced and lowered with `chip` as the abstract device."""
    shapes = tuple((each.shape, each.dtype) for each in output_types)
    device = _Gpu(chip.name, chip.multiprocessors, "gpu", "{}.{}".format(*chip.compute_capability))
    return list(_call_p.bind(*arrays, fn=launch, device=device, shapes=shapes))


# Inside `shard_map`, every array's type names the mesh, and the mesh names its device. A primitive
# of our own can leave that mesh behind, since a kernel sees only one device's arrays.
_call_p = Primitive("jaxops_launch")
_call_p.multiple_results = True


@_call_p.def_abstract_eval
def _result_types(*avals: ShapedArray, shapes: Sequence[tuple], **_: object) -> list[ShapedArray]:
    first = avals[0]
    sharding = first.sharding.update(spec=jax.P())
    return [first.update(shape=shape, dtype=dtype, sharding=sharding) for shape, dtype in shapes]


mlir.register_lowering(_call_p, lower_without_mesh)
