"""The GPU that kernels are planned for."""

import dataclasses
import enum
import re
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax.extend import backend

from jaxops._core.shapes import ceil_div, floor_power_of_two

type Capability = tuple[int, int]


class Instructions(enum.Flag):
    """The optional parts of the instruction set that the kernels use."""

    NONE = 0
    MMA = enum.auto()
    """`mma.sync` on float16 and bfloat16. No kernel serves a chip without it."""
    FP8 = enum.auto()
    """Conversions to and from e4m3fn and e5m2."""
    TMA = enum.auto()
    """Bulk copies and prefetches."""
    WGMMA = enum.auto()
    """Hopper's warpgroup MMA, which later chips lack."""


@dataclasses.dataclass(frozen=True)
class Chip:
    """All that a plan may know about a GPU."""

    compute_capability: Capability
    multiprocessors: int
    shared_memory_bytes: int
    """The most that one block may use."""
    threads_per_multiprocessor: int
    largest_cluster: int
    """In blocks. It is 1 on a chip without clusters."""
    instructions: Instructions
    mma_speedup: int
    """Roughly the peak rate of bfloat16 products with float32 sums, over that of float32 ones."""
    interpreted: bool = False
    """Whether the kernels run in Pallas's interpreter, which has no inline PTX and no atomics."""

    @property
    def name(self) -> str:
        return "sm_{}{}".format(*self.compute_capability)


class _Architecture(NamedTuple):
    multiprocessors: int
    """Those of the product that is named beside the row."""
    shared_memory_kib: int
    threads_per_multiprocessor: int
    most_gpcs: int | None
    """The most groups of multiprocessors that any product has, or None without clusters."""
    instructions: Instructions
    mma_speedup: int


_AMPERE = Instructions.MMA
_ADA = _AMPERE | Instructions.FP8
_BLACKWELL = _ADA | Instructions.TMA
_HOPPER = _BLACKWELL | Instructions.WGMMA

ARCHITECTURES = {
    (7, 5): _Architecture(40, 64, 1024, None, Instructions.NONE, 0),  # T4
    (8, 0): _Architecture(108, 163, 2048, None, _AMPERE, 16),  # A100
    (8, 6): _Architecture(82, 99, 1536, None, _AMPERE, 2),  # RTX 3090
    (8, 9): _Architecture(128, 99, 1536, None, _ADA, 2),  # RTX 4090
    (9, 0): _Architecture(132, 227, 2048, 8, _HOPPER, 15),  # H100
    (10, 0): _Architecture(148, 227, 2048, 8, _BLACKWELL, 30),  # B200
    (12, 0): _Architecture(170, 99, 1536, 12, _BLACKWELL, 2),  # RTX 5090
}
# CUDA allows larger clusters only on request, and only on some chips.
_PORTABLE_CLUSTER = 8


def describe(capability: Capability, multiprocessors: int | None = None) -> Chip:
    """A chip by the table's last row that is no newer than it."""
    known = max((each for each in ARCHITECTURES if each <= capability), default=min(ARCHITECTURES))
    row = ARCHITECTURES[known]
    multiprocessors = multiprocessors or row.multiprocessors
    # A cluster must fit in one GPC, and those of a small GPU or a MIG slice can have fewer than
    # eight multiprocessors. JAX does not tell their sizes, but one has at least the average.
    gpc_size = ceil_div(multiprocessors, row.most_gpcs) if row.most_gpcs else 1
    return Chip(
        capability,
        multiprocessors,
        row.shared_memory_kib * 2**10,
        row.threads_per_multiprocessor,
        min(_PORTABLE_CLUSTER, floor_power_of_two(gpc_size)),
        row.instructions,
        row.mma_speedup,
    )


# Its kernels run on every later chip too.
_OLDEST_WITH_KERNELS = describe((8, 0))

_requested = jax.make_user_context(None)


def target(name: str, *, multiprocessors: int | None = None) -> AbstractContextManager[None]:
    """Plans, explains, lowers and exports for a GPU that need not be here.

    Outside it, the target is the default device. A machine without a GPU gets "sm_80", whose
    kernels run on every later chip. The target is part of `jit`'s cache keys.

    Args:
      name: A compute capability, such as "sm_80" for an A100 or "sm_90" for an H100.
      multiprocessors: For a product with another number than the best known one of its
        architecture, or for a MIG slice.

    Example:
      >>> x = jax.ShapeDtypeStruct((8, 4096), jnp.bfloat16)
      >>> with jaxops.target("sm_89", multiprocessors=58):
      ...     lowered = jax.jit(jaxops.rms_norm).trace(x).lower(lowering_platforms=("cuda",))
      >>> "mosaic_gpu" in lowered.as_text()
      True
    """
    match = re.fullmatch(r"sm_([1-9]\d?)(\d)[af]?", name) if isinstance(name, str) else None
    if not match:
        raise ValueError(
            f"target {name!r} is unknown; name a compute capability, such as 'sm_80' or 'sm_90'."
        )
    if multiprocessors is not None and not (type(multiprocessors) is int and multiprocessors > 0):
        raise ValueError(f"multiprocessors={multiprocessors!r} must be a positive integer or None.")
    return assume_chip(describe((int(match[1]), int(match[2])), multiprocessors))


def assume_chip(chip: Chip | None) -> AbstractContextManager[None]:
    """`target` for any chip, or with None for the default one. It holds for the current thread."""
    return _requested(chip)


def requested_chip() -> Chip | None:
    """The chip of an enclosing `target` or `assume_chip`."""
    return _requested.value


def target_chip() -> Chip:
    """The chip that a lowering for CUDA plans for."""
    return requested_chip() or _local_chip() or _OLDEST_WITH_KERNELS


def is_gpu_expected() -> bool:
    """Whether what is traced now may well be lowered for CUDA."""
    return (requested_chip() or _local_chip()) is not None


def _local_chip() -> Chip | None:
    # Arrays that are committed to a GPU stay there while the default device is a CPU.
    for device in (backend.get_default_device(), jax.local_devices()[0]):
        if capability := device_capability(device):
            chip = describe(capability, device.core_count)
            shared = getattr(device, "shared_memory_per_block_optin", chip.shared_memory_bytes)
            return dataclasses.replace(chip, shared_memory_bytes=shared)
    return None


def device_capability(device: object) -> Capability | None:
    """None for all but NVIDIA's devices. AMD's have the attribute too, with names like gfx942."""
    match = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    return (int(match[1]), int(match[2])) if match else None
