"""The GPU that kernels are planned for."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class Chip:
    compute_capability: tuple[int, ...]
    multiprocessors: int
    interpreted: bool = False


HOPPER = (9, 0)
H100 = Chip(HOPPER, multiprocessors=132)
# Two multiprocessors make small test inputs take the loops that large ones take on a GPU.
INTERPRETER = Chip(HOPPER, multiprocessors=2, interpreted=True)

_assumed: contextvars.ContextVar[Chip | None] = contextvars.ContextVar("chip", default=None)


def target_chip() -> Chip:
    """The local GPU. Lowering for CUDA without one assumes an H100, as Mosaic does."""
    if assumed := _assumed.get():
        return assumed
    device = jax.local_devices()[0]
    if not device.client.platform_version.count("cuda"):
        return H100
    return Chip(tuple(map(int, device.compute_capability.split("."))), device.core_count)


@contextlib.contextmanager
def assume_chip(chip: Chip) -> Iterator[None]:
    token = _assumed.set(chip)
    try:
        yield
    finally:
        _assumed.reset(token)
