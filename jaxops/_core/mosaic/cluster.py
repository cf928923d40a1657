"""Reductions over a thread block cluster, through distributed shared memory.

A block pushes its values into its peers' shared memory with `st.async`, which counts the bytes on
the receiver's mbarrier. Reading a peer's memory after a `plgpu.ClusterBarrier` is not safe: that
barrier orders memory only within a block, and a busy H100 does return stale values.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.chip import target_chip
from jaxops._core.mosaic import versions
from jaxops._core.mosaic.layout import Combine, Layout
from jaxops._core.mosaic.plans import LaunchConfig, cluster_buffer_shape
from jaxops._core.mosaic.ptx import ELECT_FIRST, run_ptx
from jaxops._core.mosaic.threads import THREADS
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import ceil_div

GRID_AXIS = "grid"
_CLUSTER_AXIS = "cluster"

# $0 holds the two buffers' mbarriers.
_OPEN = """
    @first mbarrier.init.shared::cta.b64 [$0], 1;
    @first mbarrier.init.shared::cta.b64 [$0 + 8], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
"""

# $0 holds the values, $1 is this block's slot in a buffer, and $2 the buffer's mbarrier. An item is
# one word for one peer, and a multiplication stands in for the slow division that parts them.
_SEND = """
    .reg .pred done;
    .reg .u32 item, peer, offset, source, target, signal, word;
    bar.sync 0;
    mov.u32 item, %tid.x;
next:
    setp.ge.u32 done, item, {items};
    @done bra sent;
    shl.b32 peer, item, 1;
    mul.hi.u32 peer, peer, {reciprocal};
    mad.lo.s32 offset, peer, -{words}, item;
    mad.lo.u32 source, offset, 4, $0;
    mad.lo.u32 target, offset, 4, $1;
    ld.shared.b32 word, [source];
    mapa.shared::cluster.u32 target, target, peer;
    mapa.shared::cluster.u32 signal, $2, peer;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [target], word, [signal];
    add.u32 item, item, {threads};
    bra next;
sent:
"""

# $0 is the buffer's mbarrier, and $1 the parity of its use. The values come from other blocks, so
# the wait must acquire at the cluster's scope. The fence does that for shared memory alone, where
# `try_wait.acquire.cluster` would also empty the L1 cache.
_RECEIVE = """
    .reg .pred done;
    @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size_in_bytes};
again:
    mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [$0], $1;
    @!done bra again;
    fence.acquire.sync_restrict::shared::cluster.cluster;
"""


def cluster_settings(config: LaunchConfig) -> tuple[list[jax.ShapeDtypeStruct], dict[str, Any]]:
    """The extra outputs and the arguments of `plgpu.kernel` that give `Cluster.open` its refs."""
    if config.cluster_size == 1:
        return [], {}
    settings = {"cluster": (config.cluster_size,), "cluster_names": (_CLUSTER_AXIS,)}
    shape = cluster_buffer_shape(config.cluster_size, config.reduced_shape)
    if target_chip().interpreted:
        # The interpreter cannot reach another block's shared memory, so it uses global memory.
        buffers = jax.ShapeDtypeStruct((math.prod(config.grid), *shape), jnp.float32)
        barrier = plgpu.ClusterBarrier(collective_axes=(_CLUSTER_AXIS,))
        return [buffers], {**settings, "scratch_types": [barrier]}
    scratch = [plgpu.SMEM(shape, jnp.float32), plgpu.SMEM((2, 2), jnp.int32)]
    return [], {**settings, "scratch_types": scratch}


@dataclasses.dataclass
class Cluster:
    """A block's view of its cluster. A lone block is a cluster of one.

    The two buffers take turns, so a kernel makes at most two reductions, or exactly two in each
    step of a loop.
    """

    size: int = 1
    rank: Index = 0
    _buffers: Any = None
    _barriers: Any = None
    _step: Index = 0
    _reductions: int = 0
    _all_started: bool = False

    @classmethod
    def open(cls, size: int, buffers: jax.Ref, barriers: jax.Ref) -> "Cluster":
        if target_chip().interpreted:
            buffers = buffers.at[lax.axis_index(GRID_AXIS)]
        else:
            run_ptx(ELECT_FIRST + _OPEN, barriers)
        return cls(size, lax.axis_index(_CLUSTER_AXIS), buffers, barriers)

    def wait_until_all_started(self) -> None:
        """The first reduction does this itself, unless it is inside a loop."""
        if self.size > 1 and not self._all_started and not target_chip().interpreted:
            run_ptx("barrier.cluster.wait.aligned;")
        self._all_started = True

    def at_step(self, step: Index) -> "Cluster":
        return dataclasses.replace(self, _step=step, _reductions=0)

    def all_reduce(self, value: jax.Array, layout: Layout, combine: Combine = jnp.add) -> jax.Array:
        """Gives every block the same sum, or other combination, of their float32 arrays."""
        return self._send(value, layout, self.size, combine)()

    def reduce_to_first[T](self, values: T, layout: Layout, use: Callable[[T], None]) -> None:
        """Calls `use` on the sums of a pytree's arrays, in the first block only."""
        receivers = jax.tree.map(lambda value: self._send(value, layout, 1, jnp.add), values)
        self.in_first(lambda: use(jax.tree.map(lambda receive: receive(), receivers)))

    def in_first(self, action: Callable[[], None]) -> None:
        if self.size == 1:
            action()
        else:
            lax.cond(self.rank == 0, action, lambda: None)

    def _send(
        self, value: jax.Array, layout: Layout, receivers: int, combine: Combine
    ) -> Callable[[], jax.Array]:
        """Sends to the first `receivers` blocks, and gives the function with which they receive."""
        if self.size == 1:
            return lambda: value
        self.wait_until_all_started()
        turn = self._reductions
        self._reductions += 1
        interpreted = target_chip().interpreted

        def slot(sender: Index) -> Any:
            return self._buffers.at[turn, sender, *(slice(size) for size in value.shape)]

        if interpreted:
            versions.store(slot(self.rank), value)
            plgpu.barrier_arrive(self._barriers)
            plgpu.barrier_wait(self._barriers)
        else:
            versions.store(slot(self.size), value)
            send = _SEND.format(
                items=receivers * value.size,
                words=value.size,
                reciprocal=ceil_div(2**31, value.size),
                threads=THREADS,
            )
            run_ptx(send, slot(self.size), slot(self.rank), self._barriers.at[turn])

        def receive() -> jax.Array:
            if not interpreted:
                wait = ELECT_FIRST + _RECEIVE.format(size_in_bytes=4 * self.size * value.size)
                run_ptx(wait, self._barriers.at[turn], jnp.int32(self._step) & 1)
            load = functools.partial(plgpu.load, layout=layout.mosaic, optimized=False)
            return functools.reduce(combine, [load(slot(rank)) for rank in range(self.size)])

        return receive
