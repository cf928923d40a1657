"""Copies windows of global memory to shared memory with `cp.async`, which needs no registers.

Unlike TMA, it exists since Ampere, takes rows that are aligned to only four bytes, and can pad
them. On an H100 the two were equally fast.

An `evict_first` hint would gain up to 2%, but ptxas 13.0 turns some such copies into illegal
instructions.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxops._core.chip import target_chip
from jaxops._core.mosaic.ptx import run_ptx, sync_block
from jaxops._core.mosaic.threads import THREADS, VECTOR_BYTES
from jaxops._core.mosaic.tiling import Window

NARROWEST_COPY_BYTES = 4
# `wgmma` reads rows of this size, whose 16-byte chunks are swapped by the row's place among eight.
SWIZZLE_BYTES = 128
SWIZZLE_ROWS = 8

# $0 is the start of the window, $1 that of the buffer, and $2 whether to copy. $3 and $4 are the
# rows and the bytes of a row that the source still has. Neighbouring threads copy neighbouring
# chunks of a row.
_ADDRESSES = """
    .reg .pred wanted, own, outside;
    .reg .u32 thread, row, column, target;
    .reg .s32 rows_left, bytes_left;
    .reg .u64 first, source;
    setp.ne.u32 wanted, $2, 0;
    mov.u32 thread, %tid.x;
    shr.u32 row, thread, {row_shift};
    and.b32 column, thread, (1 << {row_shift}) - 1;
    and.b32 target, row, {swizzle_mask};
    xor.b32 target, target, column;
    mul.lo.u32 target, target, {chunk_bytes};
    mad.lo.u32 target, row, {buffer_pitch}, target;
    add.u32 target, target, $1;
    mul.lo.u32 column, column, {chunk_bytes};
    mad.wide.u32 first, row, {source_pitch}, $0;
    cvt.u64.u32 source, column;
    add.u64 first, first, source;
    sub.s32 rows_left, $3, row;
    sub.s32 bytes_left, $4, column;
"""


def start_copy(
    source: jax.Ref,
    windows: Sequence[Window],
    buffer: jax.Ref,
    chunk_bytes: int,
    *,
    is_wanted: bool | jax.Array,
    uses_l1: bool = False,
    ragged_axis: int | None = None,
    swizzles: bool = False,
) -> None:
    """Copies two windows of a 2-D ref to the start of a buffer whose rows may be longer.

    Both have rows that start at multiples of `chunk_bytes`. On the `ragged_axis`, the window may
    reach past the source's end, and gets zeros there.
    """
    rows, columns = windows
    starts = [jnp.int32(window.start) for window in windows]
    if target_chip().interpreted:

        @pl.when(is_wanted)
        def _() -> None:
            padding = [(0, each.size * (at == ragged_axis)) for at, each in enumerate(windows)]
            values = lax.dynamic_slice(
                jnp.pad(source[...], padding), starts, (rows.size, columns.size)
            )
            buffer[: rows.size, : columns.size] = values

        return
    itemsize = source.dtype.itemsize
    row_bytes = columns.size * itemsize
    source_pitch, buffer_pitch = source.shape[1] * itemsize, buffer.shape[1] * itemsize
    row_threads = math.gcd(THREADS, row_bytes // chunk_bytes)
    code = _ADDRESSES.format(
        row_shift=row_threads.bit_length() - 1,
        swizzle_mask=SWIZZLE_ROWS - 1 if swizzles else 0,
        chunk_bytes=chunk_bytes,
        buffer_pitch=buffer_pitch,
        source_pitch=source_pitch,
    )
    # Only whole vectors can bypass the L1 cache.
    level = "ca" if uses_l1 or chunk_bytes < VECTOR_BYTES else "cg"
    zeroes = "" if ragged_axis is None else ", outside"
    for row in range(0, rows.size, THREADS // row_threads):
        threads = (rows.size - row) * row_threads
        has_idle_threads = f"setp.lt.and.u32 own, thread, {threads}, wanted;"
        code += has_idle_threads if threads < THREADS else "mov.pred own, wanted;"
        for byte in range(0, row_bytes, row_threads * chunk_bytes):
            left, needed = ("rows_left", row) if ragged_axis == 0 else ("bytes_left", byte)
            code += f"""
                setp.le.s32 outside, {left}, {needed};
                add.u64 source, first, {row * source_pitch + byte};
                @own cp.async.{level}.shared.global
                    [target + {row * buffer_pitch + byte}], [source], {chunk_bytes}{zeroes};
            """
    rows_left, columns_left = (
        extent - start for extent, start in zip(source.shape, starts, strict=True)
    )
    bytes_left = jnp.minimum(columns_left, columns.size) * itemsize
    corner = source.at[pl.ds(rows.start, 1), pl.ds(columns.start, 1)]
    run_ptx(code, corner, buffer, jnp.int32(is_wanted), rows_left, bytes_left)


def commit_copies() -> None:
    """Closes a group of copies, which may be empty."""
    if not target_chip().interpreted:
        run_ptx("cp.async.commit_group;")


def wait_for_copies(pending_groups: int, *, for_wgmma: bool = False) -> None:
    """Afterwards all threads see what any of them copied, but for the latest groups."""
    if not target_chip().interpreted:
        fence = "fence.proxy.async.shared::cta;" if for_wgmma else ""
        run_ptx(f"cp.async.wait_group {pending_groups}; {fence}")
    sync_block()
