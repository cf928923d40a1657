"""Times a function on inputs that are not in the cache."""

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

# Four times an H100's L2, and more than most CPUs' last level.
EVICTING_BYTES = 200 * 2**20

type Arguments = Sequence[Any]


def copies_for_cold_cache(size_in_bytes: int, repeats: int) -> int:
    """Either the copies outgrow the cache, or each is used only once."""
    return min(repeats + 1, 1 + EVICTING_BYTES // max(size_in_bytes, 1))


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
    return jnp.ones(EVICTING_BYTES // 4, jnp.float32)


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
    call = _Rotation(fn, copies, wait)
    call()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
