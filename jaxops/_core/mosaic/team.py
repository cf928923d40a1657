"""The blocks of a cluster, which work on one result and add up their partial sums.

A block pushes its sums into its peers' shared memory with `st.async`, which counts the bytes on
the receiver's barrier. Reading a peer's memory after a `plgpu.ClusterBarrier` is not safe: that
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
from jaxops._core.mosaic.layout import THREADS, Layout
from jaxops._core.mosaic.ptx import run_ptx
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import Shape, ceil_div

LARGEST_TEAM = 8

_OPEN = """
    .reg .pred first;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared::cta.b64 [$0], 1;
    @first mbarrier.init.shared::cta.b64 [$0 + 8], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
"""

# $0 is the outbox, $1 this block's place in a mailbox, and $2 the mailbox's barrier. An item is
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

# $0 is the mailbox's barrier, and $1 the parity of its use.
_RECEIVE = """
    .reg .pred first, done;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size_in_bytes};
again:
    mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
    @!done bra again;
"""


def _mailboxes_shape(size: int, swapped_shape: Shape) -> Shape:
    # Two sets of mailboxes take turns. In each, the place after the members' is the outbox.
    return (2, size + 1, *swapped_shape)


def mailbox_bytes(size: int, swapped_shape: Shape) -> int:
    """The shared memory that each block of a team needs."""
    return 4 * math.prod(_mailboxes_shape(size, swapped_shape)) if size > 1 else 0


def team_resources(size: int, blocks: int, swapped_shape: Shape) -> tuple[list[Any], list[Any]]:
    """The extra outputs and the scratch that a launch passes to `Team.open`, in that order."""
    mailboxes = _mailboxes_shape(size, swapped_shape)
    if target_chip().interpreted:
        # The interpreter cannot reach another block's shared memory, so it uses global memory.
        shared = jax.ShapeDtypeStruct((blocks, *mailboxes), jnp.float32)
        return [shared], [plgpu.ClusterBarrier(collective_axes=("team",))]
    return [], [plgpu.SMEM(mailboxes, jnp.float32), plgpu.SMEM((2, 2), jnp.int32)]


@dataclasses.dataclass
class Team:
    """A team makes at most two sums a step, and exactly two if it takes several steps."""

    size: int = 1
    rank: Index = 0
    mailboxes: Any = None
    barriers: Any = None
    _step: Index = 0
    _sums_made: int = 0
    _all_started: bool = False

    @classmethod
    def open(cls, size: int, mailboxes: Any, barriers: Any) -> "Team":
        if target_chip().interpreted:
            mailboxes = mailboxes.at[lax.axis_index("block")]
        else:
            run_ptx(_OPEN, barriers)
        return cls(size, lax.axis_index("team"), mailboxes, barriers)

    def wait_until_all_started(self) -> None:
        """Happens at the first sum, unless that is inside a loop."""
        if self.size > 1 and not self._all_started and not target_chip().interpreted:
            run_ptx("barrier.cluster.wait.aligned;")
        self._all_started = True

    def at_step(self, step: Index) -> "Team":
        return dataclasses.replace(self, _step=step, _sums_made=0)

    def reduce(self, value: jax.Array, layout: Layout, combine: Any = jnp.add) -> jax.Array:
        """Gives every member the same sum, or other combination, of their float32 arrays."""
        return self._send(value, layout, self.size, combine)()

    def sum_in_leader(
        self, value: jax.Array, layout: Layout, use: Callable[[jax.Array], None]
    ) -> None:
        """Calls `use` on the sum in the first member only."""
        receive = self._send(value, layout, 1, jnp.add)
        if self.size == 1:
            use(receive())
        else:
            lax.cond(self.rank == 0, lambda: use(receive()), lambda: None)

    def _send(
        self, value: jax.Array, layout: Layout, receivers: int, combine: Any
    ) -> Callable[[], jax.Array]:
        if self.size == 1:
            return lambda: value
        self.wait_until_all_started()
        turn = self._sums_made
        self._sums_made += 1
        interpreted = target_chip().interpreted

        def place(sender: Index) -> Any:
            return self.mailboxes.at[turn, sender, *(slice(size) for size in value.shape)]

        if interpreted:
            versions.store(place(self.rank), value)
            plgpu.barrier_arrive(self.barriers)
            plgpu.barrier_wait(self.barriers)
        else:
            versions.store(place(self.size), value)
            send = _SEND.format(
                items=receivers * value.size,
                words=value.size,
                reciprocal=ceil_div(2**31, value.size),
                threads=THREADS,
            )
            run_ptx(send, place(self.size), place(self.rank), self.barriers.at[turn])

        def receive() -> jax.Array:
            if not interpreted:
                wait = _RECEIVE.format(size_in_bytes=4 * self.size * value.size)
                run_ptx(wait, self.barriers.at[turn], jnp.int32(self._step) & 1)
            load = functools.partial(plgpu.load, layout=layout.mosaic, optimized=False)
            return functools.reduce(combine, [load(place(rank)) for rank in range(self.size)])

        return receive
