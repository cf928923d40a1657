"""Wall-clock timing for the self-check, the benchmarks and the examples."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable

# Four times an H100's L2, and more than most CPUs' last level.
EVICTING_BYTES = 200 * 2**20

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Makes malloc reuse what was freed, so that one untimed call takes all the page faults.

    By default glibc maps a large buffer afresh for each call. That would mostly slow plain JAX,
    which needs more temporaries: up to eightfold for a matrix product that widens its matrix.
    Call this before JAX starts its threads, because their own arenas cannot hold large buffers.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def copies_for_cold_cache(size_in_bytes: int, repeats: int) -> int:
    """Either the copies outgrow the cache, or each is used only once."""
    return min(repeats + 1, 1 + EVICTING_BYTES // max(size_in_bytes, 1))


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """`call` must wait for its result. An untimed call first compiles, and warms the allocator."""
    call()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
