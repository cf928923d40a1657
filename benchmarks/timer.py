"""Times a function on inputs that are not in the cache."""

import collections
import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from jaxops import _timing

type Arguments = Sequence[Any]


class _Rotation:
    """Calls a function on each set of arguments in turn, and waits for it."""

    # With these two, the profiler takes it for a jitted function and calls it as it is.
    trace = lower = staticmethod(lambda: None)

    def __init__(
        self, fn: Callable[..., Any], copies: Sequence[Arguments], wait: Callable[[Any], Any]
    ) -> None:
        self._fn, self._wait = fn, wait
        self._arguments = itertools.cycle(copies)
        # On a GPU, holding on to results keeps the next one out of memory that is still in the
        # cache. On a CPU it would only time the page faults of fresh memory.
        held = len(copies) if jax.default_backend() == "gpu" else 0
        self._results: collections.deque[Any] = collections.deque(maxlen=held)

    def __call__(self) -> None:
        result = self._fn(*next(self._arguments))
        self._wait(result)
        self._results.append(result)


@functools.cache
def _evicting_array() -> jax.Array:
    return jnp.ones(_timing.EVICTING_BYTES // 4, jnp.float32)


def kernel_times(
    fn: Callable[..., Any],
    copies: Sequence[Arguments],
    repeats: int,
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> list[tuple[str, float]]:
    """The median seconds of each GPU kernel that one call launches, from CUPTI."""
    wait(fn(*copies[0]))
    _evicting_array().sum().block_until_ready()
    measure = profiler.Cupti(finalize=False).measure
    _, calls = measure(_Rotation(fn, copies, wait), aggregate=False, iterations=repeats)()
    return [
        (launches[0][0], statistics.median(milliseconds for _, milliseconds in launches) / 1e3)
        for launches in zip(*calls, strict=True)
    ]


def wall_time(
    fn: Callable[..., Any],
    copies: Sequence[Arguments],
    repeats: int,
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> float:
    """The median seconds from a call to its result."""
    return _timing.median_seconds(_Rotation(fn, copies, wait), repeats)
