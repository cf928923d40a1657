"""Wall-clock timing for the self-check, the benchmarks and the examples."""

import ctypes
import platform
import resource
import statistics
import time
from collections.abc import Callable

# Four times an H100's L2, and more than most CPUs' last level.
EVICTING_BYTES = 200 * 2**20

# From glibc's malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8
# A 32 MiB temporary in fresh memory added 8 ms to a call.
_SECONDS_PER_PAGE_FAULT = 1e-6
# With glibc, the heap was seen to grow for up to 16 calls before it reused a large buffer.
_MAX_DISCARDED_CALLS = 20


def keep_freed_memory() -> None:
    """Makes malloc reuse what was freed, so that repeated calls stop taking page faults.

    By default glibc maps a large buffer afresh for each call. That would mostly slow plain JAX,
    which needs more temporaries: up to eightfold for a matrix product that widens its matrix.
    Call this before JAX starts its threads, because their own arenas cannot hold large buffers.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # Small free chunks in the fast bins would keep large ones from merging.
        mallopt(_M_MXFAST, 0)


def copies_for_cold_cache(size_in_bytes: int, repeats: int) -> int:
    """Either the copies outgrow the cache, or each is used only once."""
    return min(repeats + 1, 1 + EVICTING_BYTES // max(size_in_bytes, 1))


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """`call` must wait for its result. The first call, which compiles, is not timed.

    Nor are those that spend more than 2% of their time on page faults, while the allocator warms.
    """
    call()
    timed: list[float] = []
    discarded = 0
    while len(timed) < repeats:
        faults, start = _page_faults(), time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        is_cold = (_page_faults() - faults) * _SECONDS_PER_PAGE_FAULT > 0.02 * seconds
        if is_cold and discarded < _MAX_DISCARDED_CALLS:
            discarded += 1
        else:
            timed.append(seconds)
    return statistics.median(timed)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
