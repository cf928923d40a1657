"""How a block's 128 threads divide the axes of a tile among them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core.shapes import ceil_div, floor_power_of_two, round_up

WARPS = 4
LANES = 32
THREADS = WARPS * LANES
# The widest load, and a line of the caches.
VECTOR_BYTES = 16
LINE_BYTES = 128
# Mosaic sums across warps at most four float32 at a time.
WIDEST_SUMMED_VECTOR = 4

# Loads of fewer bytes cost more than idle threads do.
_NARROWEST_LOAD_BYTES = 4
# A wider vector is worth this much more padding of a row than the narrowest one needs.
_TOLERATED_PADDING = 17 / 16


class AxisLayout(NamedTuple):
    """An axis that `warps` warps of `lanes` lanes share, `vector_width` neighbours to a thread."""

    warps: int = 1
    lanes: int = 1
    vector_width: int = 1

    @property
    def threads(self) -> int:
        return self.warps * self.lanes

    @property
    def span(self) -> int:
        """The elements that the threads cover with one vector each."""
        return self.threads * self.vector_width


def row_major(*threads: int, vector_width: int) -> tuple[AxisLayout, ...]:
    """Layouts for axes with this many threads each, in which adjacent lanes load adjacent data."""
    axes: list[AxisLayout] = []
    free_lanes = LANES
    for count in reversed(threads):
        lanes = min(count, free_lanes)
        free_lanes //= lanes
        axes.insert(0, AxisLayout(count // lanes, lanes, 1 if axes else vector_width))
    return tuple(axes)


def widest_vector(length: int, dtype: DTypeLike) -> int:
    """The most elements that one aligned load takes from rows of this length."""
    return math.gcd(length, VECTOR_BYTES // jnp.dtype(dtype).itemsize)


def divide_row(length: int, dtype: DTypeLike, threads: int, widest: int) -> tuple[int, int]:
    """At most `threads` threads for a row, and the widest vector that leaves few of them idle."""
    vector_width = min(widest_vector(length, dtype), widest)
    threads = min(threads, THREADS, floor_power_of_two(length // vector_width))
    narrowest = min(vector_width, ceil_div(_NARROWEST_LOAD_BYTES, jnp.dtype(dtype).itemsize))
    least_padded = round_up(length, threads * narrowest)
    while round_up(length, threads * vector_width) > least_padded * _TOLERATED_PADDING:
        vector_width //= 2
    return threads, vector_width
