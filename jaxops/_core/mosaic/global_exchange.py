"""Blocks publish a few numbers in global memory, for later blocks of the same launch to read.

CUDA does not promise the order in which blocks start. So each block takes a ticket from an atomic
counter, and may wait only for lower tickets: the blocks that hold those are running or done.

The memory starts as zeros and takes the complement of each word. A word that is not zero has
therefore arrived, and as it stands for nothing but itself, no fence is needed.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.mosaic import versions
from jaxops._core.mosaic.ptx import ELECT_FIRST, evaluate_ptx, run_ptx, sync_block
from jaxops._core.mosaic.threads import THREADS
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import ceil_div

# $1 is a word of shared memory, and $2 the counter.
_TAKE_TICKET = """
    .reg .u32 ticket;
    @first atom.relaxed.gpu.global.add.u32 ticket, [$2], 1;
    @first st.shared.b32 [$1], ticket;
    bar.sync 0;
    ld.shared.b32 $0, [$1];
    bar.sync 0;
"""

_DECLARE = """
    .reg .pred missing;
    .reg .u32 least, offset<{count}>, word<{count}>;
    .reg .u64 address<{count}>;
"""
# $0 is in shared memory and $1 in global memory. Spare threads repeat the last word.
_LOCATE = """
    mov.u32 offset{n}, %tid.x;
    add.u32 offset{n}, offset{n}, {first};
    min.u32 offset{n}, offset{n}, {last};
    mad.wide.u32 address{n}, offset{n}, 4, $1;
    mad.lo.u32 offset{n}, offset{n}, 4, $0;
    mov.u32 word{n}, 0;
"""
# The one word whose complement is zero is a NaN, and becomes another.
_PUBLISH = """
    ld.shared.b32 word{n}, [offset{n}];
    not.b32 word{n}, word{n};
    max.u32 word{n}, word{n}, 1;
    st.relaxed.gpu.global.b32 [address{n}], word{n};
"""
_POLL = """
    setp.eq.u32 missing, word{n}, 0;
    @missing ld.relaxed.gpu.global.b32 word{n}, [address{n}];
"""
_UNTIL_ALL_ARRIVED = """
again:
    {poll}
    mov.u32 least, 1;
    {least}
    setp.eq.u32 missing, least, 0;
    @missing bra again;
"""
_KEEP = """
    not.b32 word{n}, word{n};
    st.shared.b32 [offset{n}], word{n};
"""


class GlobalExchange(NamedTuple):
    """`words` is `[group, member, word]`, and each member of a group publishes once."""

    words: jax.Ref

    @classmethod
    def allocate(cls, groups: int, members: int, words: int) -> "GlobalExchange":
        # Semaphores are the global scratch memory that is zeroed for every launch. One more group
        # holds the ticket counter.
        semaphores = pl.get_global(plgpu.SemaphoreType.REGULAR((groups + 1, members, words)))
        return cls(cast(jax.Ref, semaphores))

    def take_ticket(self) -> jax.Array:
        """The number of blocks that took one before this block."""
        counter = self.words.at[self.words.shape[0] - 1, self.words.shape[1] - 1]
        return pl.run_scoped(
            lambda word: evaluate_ptx(ELECT_FIRST + _TAKE_TICKET, word, counter),
            plgpu.SMEM((1,), jnp.int32),
        )

    def publish(self, group: Index, member: Index, value: jax.Array) -> None:
        def through(staged: jax.Ref) -> None:
            versions.store(staged, value)
            sync_block()
            code = _locate(staged.size) + _for_each_word(_PUBLISH, staged.size)
            run_ptx(code, staged, self.words.at[group, member])
            sync_block()

        pl.run_scoped(through, plgpu.SMEM(value.shape, jnp.float32))

    def collect[T](self, group: Index, read: Callable[[jax.Ref], T]) -> T:
        """Waits for all members, and calls `read` on a float32 `[1, member, word]` ref."""

        def through(staged: jax.Ref) -> T:
            run_ptx(_collect(staged.size), staged, self.words.at[group])
            result = read(staged)
            sync_block()
            return result

        return pl.run_scoped(through, plgpu.SMEM((1, *self.words.shape[1:]), jnp.float32))


def _for_each_word(code: str, words: int) -> str:
    """The code for each of a thread's words."""
    starts = enumerate(range(0, words, THREADS))
    return "".join(code.format(n=n, first=first, last=words - 1) for n, first in starts)


def _locate(words: int) -> str:
    return _DECLARE.format(count=ceil_div(words, THREADS)) + _for_each_word(_LOCATE, words)


def _collect(words: int) -> str:
    least = _for_each_word("min.u32 least, least, word{n};", words)
    wait = _UNTIL_ALL_ARRIVED.format(poll=_for_each_word(_POLL, words), least=least)
    return _locate(words) + wait + _for_each_word(_KEEP, words) + "barrier.sync 0;"
