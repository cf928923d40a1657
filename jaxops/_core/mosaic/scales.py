"""Loads a grid's entry, such as a scale, for the block in which each element of a tile lies."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from jaxops._core.chip import Instructions, target_chip
from jaxops._core.dtypes import E8M0, DType
from jaxops._core.fp8 import unpack_scale
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.ptx import SCALAR
from jaxops._core.mosaic.registers import from_registers
from jaxops._core.mosaic.tiling import Index, Window, pieces
from jaxops._core.mosaic.versions import input_ref_type
from jaxops._core.shapes import Shape


class ScaleAxis(NamedTuple):
    """Position `i` on the tile's `axis` has scale `skip + (start + i * stride) // block_size`."""

    axis: int
    start: Index
    block_size: int = 1
    stride: int = 1
    skip: int = 0
    clamps: bool = False
    """Whether positions past the last block occur. They get its scale."""


def window_scales(
    ref: jax.Ref,
    layout: Layout,
    windows: Sequence[Window],
    block: Sequence[int],
    column_stride: int = 1,
    byte_dtype: DType = E8M0,
) -> jax.Array:
    """`window_entries` as float32 scales. Bytes hold scales of `byte_dtype`."""
    return widen_scales(window_entries(ref, layout, windows, block, column_stride), byte_dtype)


def window_entries(
    ref: jax.Ref,
    layout: Layout,
    windows: Sequence[Window],
    block: Sequence[int],
    column_stride: int = 1,
    clamps: bool = False,
) -> jax.Array:
    """The entries of a grid for what `memory.load` gives for two windows of the matrix.

    With a `column_stride`, there is one for that many columns, as after `registers.sum_vectors`.
    """

    def part(rows: Window, columns: Window) -> jax.Array:
        down = ScaleAxis(0, rows.start, block[0], clamps=clamps)
        across = ScaleAxis(1, columns.start, block[1], column_stride, clamps=clamps)
        shape = (rows.size, columns.size // column_stride)
        return _gather(ref, layout, shape, [down, across])

    rows, columns = map(pieces, windows, (layout.spans[0], layout.spans[1] * column_stride))
    return lax.concatenate([lax.concatenate([part(r, c) for c in columns], 1) for r in rows], 0)


def gather_scales(
    ref: jax.Ref, layout: Layout, shape: Shape, axes: Sequence[ScaleAxis], byte_dtype: DType = E8M0
) -> jax.Array:
    """Float32 scales from a 2-D ref. On the last axis, `start` is a whole number of registers."""
    return widen_scales(_gather(ref, layout, shape, axes), byte_dtype)


def widen_scales(scales: jax.Array, byte_dtype: DType) -> jax.Array:
    """To float32. Bytes hold scales of `byte_dtype`."""
    is_fp8 = scales.dtype == jnp.uint8 and byte_dtype != E8M0
    if is_fp8 and Instructions.FP8 in target_chip().instructions:
        return memory.convert(lax.bitcast_convert_type(scales, byte_dtype), jnp.float32)
    return unpack_scale(scales, byte_dtype)


def _gather(ref: jax.Ref, layout: Layout, shape: Shape, axes: Sequence[ScaleAxis]) -> jax.Array:
    starts = [jnp.int32(each.start) for each in axes]
    if target_chip().interpreted:
        indices = (
            (start + lax.broadcasted_iota(jnp.int32, shape, each.axis) * each.stride)
            // each.block_size
            + each.skip
            for start, each in zip(starts, axes, strict=True)
        )
        return ref[...][tuple(indices)]

    # Pallas has no gather.
    @plgpu.inline_mgpu(
        arg_types=(input_ref_type(), [SCALAR.layout] * len(axes)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout.mosaic),
    )
    def gather(
        _: mgpu.LaunchContext, scales: ir.Value, starts: list[mgpu.FragmentedArray]
    ) -> mgpu.FragmentedArray:
        tiled, int32 = layout.mosaic.to_mgpu(), ir.IntegerType.get_signless(32)
        last_axis, width = len(shape) - 1, tiled.vector_length
        varies_in_register = any(
            each.axis == last_axis and count > 1 and each.block_size % (width * each.stride)
            for each, count in zip(axes, ref.shape, strict=True)
        )

        def index(number: int, position: Sequence[ir.Value], offset: int) -> ir.Value:
            if ref.shape[number] == 1:
                return mgpu.c(0, ir.IndexType.get())
            axis, _, block_size, stride, skip, clamps = axes[number]
            at = arith.index_castui(int32, position[axis])
            at = arith.addi(at, mgpu.c(offset * (axis == last_axis), int32))
            at = arith.addi(arith.muli(at, mgpu.c(stride, int32)), starts[number].registers.item())
            block = arith.divui(at, mgpu.c(block_size, int32))
            if clamps:
                block = arith.minsi(block, mgpu.c(ref.shape[number] - 1 - skip, int32))
            first = (arith.index_cast if clamps else arith.index_castui)(ir.IndexType.get(), block)
            return arith.addi(first, mgpu.c(skip, first.type))

        def load(position: Sequence[ir.Value], offset: int, copies: int) -> ir.Value:
            scale = memref.load(scales, [index(0, position, offset), index(1, position, offset)])
            return vector.broadcast(ir.VectorType.get((copies,), scale.type), scale)

        registers = [
            mgpu_utils.vector_concat([load(position, offset, 1) for offset in range(width)])
            if varies_in_register
            else load(position, 0, width)
            for position in tiled.thread_idxs(shape)
        ]
        return from_registers(registers, shape, tiled, mgpu_utils.is_signed(ref.dtype))

    return gather(ref, starts)
