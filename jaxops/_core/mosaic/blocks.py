"""Loads the scale of the block in which each element of a tile lies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from jaxops._core.chip import target_chip
from jaxops._core.fp8 import unpack_scale
from jaxops._core.mosaic.layout import Layout, pieces, with_registers
from jaxops._core.mosaic.tiling import Index, Window
from jaxops._core.mosaic.versions import input_ref_type
from jaxops._core.shapes import Shape


class Along(NamedTuple):
    """Position `i` on the tile's `axis` lies in block `(start + i * stride) // block_size`."""

    axis: int
    start: Index
    block_size: int
    stride: int = 1


def window_scales(
    ref: Any, layout: Layout, windows: Sequence[Window], block: Sequence[int], run: int = 1
) -> jax.Array:
    """The float32 scales for what `layout.load` gives for two windows of the matrix.

    With a `run`, there is one for that many columns, and `layout` is that of `Layout.sum_runs`.
    """

    def part(rows: Window, columns: Window) -> jax.Array:
        grid = [Along(0, rows.start, block[0]), Along(1, columns.start, block[1], run)]
        return gather_scales(ref, layout, (rows.size, columns.size // run), grid)

    rows, columns = map(pieces, windows, (layout.granules[0], layout.granules[1] * run))
    return lax.concatenate([lax.concatenate([part(r, c) for c in columns], 1) for r in rows], 0)


def gather_scales(ref: Any, layout: Layout, shape: Shape, grid: Sequence[Along]) -> jax.Array:
    """Float32 scales from a 2-D ref. On the last axis, `start` is a whole number of registers."""
    starts = [jnp.int32(along.start) for along in grid]
    if target_chip().interpreted:
        positions = (lax.broadcasted_iota(jnp.int32, shape, along.axis) for along in grid)
        blocks = (
            (start + position * along.stride) // along.block_size
            for start, position, along in zip(starts, positions, grid, strict=True)
        )
        return unpack_scale(ref[...][tuple(blocks)])

    # Pallas has no gather.
    @plgpu.inline_mgpu(
        arg_types=(input_ref_type(), [plgpu.Layout.WG_SPLAT(())] * len(grid)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout.mosaic),
    )
    def gather(_: Any, scales: Any, starts: Any) -> Any:
        tiled, int32 = layout.mosaic.to_mgpu(), ir.IntegerType.get_signless(32)
        last_axis, length = len(shape) - 1, tiled.vector_length
        varies = any(
            along.axis == last_axis and size > 1 and along.block_size % length
            for along, size in zip(grid, ref.shape, strict=True)
        )

        def block_of(along: Along, start: Any, size: int, position: Any, offset: int) -> Any:
            if size == 1:
                return mgpu.c(0, ir.IndexType.get())
            at = arith.index_castui(int32, position[along.axis])
            at = arith.addi(at, mgpu.c(offset * (along.axis == last_axis), int32))
            at = arith.addi(arith.muli(at, mgpu.c(along.stride, int32)), start.registers.item())
            block = arith.divui(at, mgpu.c(along.block_size, int32))
            return arith.index_castui(ir.IndexType.get(), block)

        def load(position: Any, offset: int, copies: int) -> Any:
            axes = zip(grid, starts, ref.shape, strict=True)
            scale = memref.load(scales, [block_of(*each, position, offset) for each in axes])
            return vector.broadcast(ir.VectorType.get((copies,), scale.type), scale)

        registers = [
            mgpu_utils.vector_concat([load(position, offset, 1) for offset in range(length)])
            if varies
            else load(position, 0, length)
            for position in tiled.thread_idxs(shape)
        ]
        return with_registers(registers, shape, tiled, mgpu_utils.is_signed(ref.dtype))

    return unpack_scale(gather(ref, starts))
