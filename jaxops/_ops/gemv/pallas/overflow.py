"""Sums of codes times vectors can overflow where the result, after its small scale, does not.

Scaling each term first would cost every call a multiplication an element. Instead a block checks
its sums, and takes those that are not finite again with smaller vectors.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.ptx import opaque_zero
from jaxops._core.mosaic.split_k import Steps
from jaxops._ops.gemv.pallas.mainloop import Mainloop, Tile

# Codes are below 2^16 and a block sums fewer than 2^24 terms, so with the vectors divided by this
# no sum can overflow.
_HEADROOM = 2.0**40


def mend_overflow(
    sums: jax.Array,
    mainloop: Mainloop,
    tile: Tile,
    steps: Steps,
    scaled: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """`sums` is `scaled(mainloop.sum(tile, steps))`. Its finite entries keep their bits."""
    # This code rarely runs, and must not cost the rest any registers: four more took fp8 with eight
    # vectors from 23 us to 27. So it loads little at a time, and shares no addresses.
    narrow = mainloop.narrowed()
    short_steps = steps._replace(worker=steps.worker + opaque_zero(), part_size=narrow.term_span)
    second = scaled(narrow.sum(tile._replace(x_factor=1 / _HEADROOM), short_steps)) * _HEADROOM
    # The second try can turn a tiny element into zero, and so an infinite term into NaN.
    return jnp.where((jnp.abs(sums) < jnp.inf) | (second != second), sums, second)
