"""Sums of codes times vectors can overflow where the result, after its small scale, does not.

Scaling each term first would cost every call a multiplication an element. Instead the block that
finishes a tile checks its sums, and takes those that are not finite again with smaller vectors.

The second try rarely runs, so it must cost the first no registers: with four more, one block fewer
fits a multiprocessor, and fp8 with eight vectors took 27 us in place of 23.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.mosaic.ptx import opaque_zero
from jaxops._core.mosaic.tiling import Index
from jaxops._ops.gemv.pallas.fma import FmaMainloop
from jaxops._ops.gemv.pallas.mainloop import Tile
from jaxops._ops.gemv.pallas.plan import GemvPlan

# Codes are below 2^16 and a cluster sums fewer than 2^24 terms, so with the vectors divided by this
# no sum can overflow.
_HEADROOM = 2.0**40


def _runs_in_branch(plan: GemvPlan) -> bool:
    """There are two ways to keep the compiler from holding the first try's values for the second.

    It reuses nothing that lies in a branch, even one that is always taken. That suits `mma.sync`,
    which has no registers to spare, but made the FMA mainloop up to 5% slower. For that, it is
    enough to hide that the second try loads the same terms.
    """
    return not isinstance(plan.mainloop, FmaMainloop)


def first_try(add_up: Callable[[], jax.Array], plan: GemvPlan) -> jax.Array:
    if not _runs_in_branch(plan):
        return add_up()
    zeros = plan.mainloop.result_layout.zeros
    return lax.cond(opaque_zero() == 0, add_up, lambda: zeros(plan.sums_shape))


def mend_overflow(
    sums: jax.Array,
    plan: GemvPlan,
    tile: Tile,
    split: Index,
    scaled: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """`sums` are the `scaled` ones of a whole cluster. The finite ones keep their bits."""
    first_rank = 0 if _runs_in_branch(plan) else opaque_zero()
    narrow, tile = plan.mainloop.narrowed(), tile._replace(x_factor=1 / _HEADROOM)

    def add_block(rank: Index, total: jax.Array) -> jax.Array:
        steps = plan.split_k.steps(plan.problem.terms, split, first_rank + rank)
        return total + narrow.sum(plan.problem, tile, steps._replace(part_size=narrow.term_span))

    zeros = narrow.result_layout.zeros(sums.shape)
    second = scaled(lax.fori_loop(0, plan.split_k.cluster_size, add_block, zeros)) * _HEADROOM
    # The second try can turn a tiny element into zero, and so an infinite term into NaN.
    return jnp.where((jnp.abs(sums) < jnp.inf) | (second != second), sums, second)
