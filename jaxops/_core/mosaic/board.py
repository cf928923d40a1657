"""Blocks post a few numbers in global memory, for later blocks of the same launch to read.

Blocks start in the order of their numbers, so one may wait for an earlier one. The board starts as
zeros and takes the complement of each word. A word that is not zero has therefore arrived, and no
fence is needed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.mosaic import versions
from jaxops._core.mosaic.layout import THREADS
from jaxops._core.mosaic.ptx import run_ptx, sync_block
from jaxops._core.mosaic.tiling import Index
from jaxops._core.shapes import ceil_div

# About a minute. Should a chip ever start blocks in another order, an error beats a hang.
_MOST_POLLS = 2**27

_DECLARE = """
    .reg .pred missing;
    .reg .u32 least, polls, offset<{count}>, word<{count}>;
    .reg .u64 address<{count}>;
"""
# $0 is in shared memory and $1 on the board. Spare threads repeat the last word.
_LOCATE = """
    mov.u32 offset{n}, %tid.x;
    add.u32 offset{n}, offset{n}, {first};
    min.u32 offset{n}, offset{n}, {last};
    mad.wide.u32 address{n}, offset{n}, 4, $1;
    mad.lo.u32 offset{n}, offset{n}, 4, $0;
    mov.u32 word{n}, 0;
"""
# The one word whose complement is zero is a NaN, and becomes another.
_POST = """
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
    mov.u32 polls, 0;
again:
    {poll}
    mov.u32 least, 1;
    {least}
    add.u32 polls, polls, 1;
    setp.eq.u32 missing, polls, {most};
    @missing trap;
    setp.eq.u32 missing, least, 0;
    @missing bra again;
"""
_KEEP = """
    not.b32 word{n}, word{n};
    st.shared.b32 [offset{n}], word{n};
"""


class Board(NamedTuple):
    """`words` is `[topic, member, word]`. Each member posts once on each topic."""

    words: Any

    @classmethod
    def open(cls, topics: int, members: int, size: int) -> "Board":
        return cls(pl.get_global(plgpu.SemaphoreType.REGULAR((topics, members, size))))

    def post(self, topic: Index, member: Index, value: jax.Array) -> None:
        def through(outbox: Any) -> None:
            versions.store(outbox, value)
            sync_block()
            code = _locate(outbox.size) + _each(_POST, outbox.size)
            run_ptx(code, outbox, self.words.at[topic, member])
            sync_block()

        pl.run_scoped(through, plgpu.SMEM(value.shape, jnp.float32))

    def collect[T](self, topic: Index, read: Callable[[Any], T]) -> T:
        """Waits for all members, and calls `read` on a float32 `[1, member, word]` ref."""

        def through(inbox: Any) -> T:
            run_ptx(_collect(inbox.size), inbox, self.words.at[topic])
            result = read(inbox)
            sync_block()
            return result

        shape = (1, *self.words.shape[1:])
        result: T = pl.run_scoped(through, plgpu.SMEM(shape, jnp.float32))
        return result


def _each(code: str, words: int) -> str:
    """The code for each of a thread's words."""
    starts = enumerate(range(0, words, THREADS))
    return "".join(code.format(n=n, first=first, last=words - 1) for n, first in starts)


def _locate(words: int) -> str:
    return _DECLARE.format(count=ceil_div(words, THREADS)) + _each(_LOCATE, words)


def _collect(words: int) -> str:
    least = _each("min.u32 least, least, word{n};", words)
    wait = _UNTIL_ALL_ARRIVED.format(poll=_each(_POLL, words), least=least, most=_MOST_POLLS)
    return _locate(words) + wait + _each(_KEEP, words) + "barrier.sync 0;"
