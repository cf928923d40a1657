"""Loads a tile of the matrix in any format, as its values less their zero points."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.dtypes import FP8S, DType
from jaxops._core.formats import FORMATS
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.ptx import start_loads
from jaxops._core.mosaic.registers import interleave_pairs
from jaxops._core.mosaic.scales import ScaleAxis, gather_scales, widen_scales, window_entries
from jaxops._core.mosaic.tensor_core import WordLayouts
from jaxops._core.mosaic.tiling import Index, Window, pieces
from jaxops._core.shapes import Shape
from jaxops._ops.gemv.pallas.decoding import (
    Pair,
    decode_bytes,
    decode_pairs,
    decodes_in_pairs,
    widen_integers,
)


@dataclasses.dataclass(frozen=True)
class Grid:
    """Scales or zero points."""

    ref: jax.Ref
    origin: tuple[Index, Index] = (0, 0)
    """The row and column, in the matrix that the grid covers, at which the words start."""
    clamps: bool = False
    """Whether the words reach past the end of that matrix."""

    def entries(
        self, layout: Layout, windows: Sequence[Window], block: tuple[int, int], stride: int
    ) -> jax.Array:
        pairs = zip(self.origin, windows, strict=True)
        shifted = [Window(origin + window.start, window.size) for origin, window in pairs]
        return window_entries(self.ref, layout, shifted, block, stride, self.clamps)


@dataclasses.dataclass(frozen=True)
class Weights:
    """The 2-D refs of one matrix."""

    words: jax.Ref
    code_type: DType | None
    """None for a plain matrix of floats."""
    scale: Grid | None
    """Only scales that vary with the terms are the mainloop's to apply."""
    scale_type: DType
    """What scales are, if they are bytes."""
    zero_point: Grid | None
    block: tuple[int, int]
    is_staged: bool = False
    """Whether the words lie in shared memory."""

    @property
    def refs(self) -> dict[str, jax.Ref]:
        grids = {"scale": self.scale, "zero_point": self.zero_point}
        return {"words": self.words} | {name: grid.ref for name, grid in grids.items() if grid}

    def load(
        self,
        layout: Layout,
        windows: Sequence[Window],
        dtype: DTypeLike,
        in_words: WordLayouts | None = None,
    ) -> jax.Array:
        """`dtype` holds the results exactly.

        With layouts `in_words`, four-bit values are decoded two at a time.
        """
        if self.code_type is None or self.code_type in FP8S:
            return memory.load(layout, self.words, windows, dtype, self.code_type)
        weights, dtype = FORMATS[self.code_type], jnp.dtype(dtype)
        if dtype == jnp.float32 and in_words and weights.per_word > 1:
            return self.load(layout, windows, jnp.bfloat16, in_words).astype(dtype)
        if weights.per_word == 1:
            values, offset = decode_bytes(memory.load(layout, self.words, windows), dtype, layout)
        elif in_words and decodes_in_pairs(weights):
            pairs = self._load_pairs(layout, windows, in_words.words)
            values, offset = decode_pairs(pairs, weights, dtype, in_words.words, layout)
        else:
            values, offset = weights.decode(self._gather_nibbles(layout, windows)).astype(dtype), 0
        folds_offset = self.zero_point and _adds_exactly(offset, self.zero_point, dtype)
        if offset and not folds_offset:
            values, offset = values - offset, 0
        if (grid := self.zero_point) is None:
            return values

        def load_zero_points(layout: Layout, stride: int) -> jax.Array:
            return widen_integers(grid.entries(layout, windows, self.block, stride), offset)

        return values - self._for_each_value(load_zero_points, layout, dtype, in_words)

    def load_scaled(
        self,
        layout: Layout,
        windows: Sequence[Window],
        dtype: DTypeLike,
        in_words: WordLayouts | None,
    ) -> jax.Array:
        """`load` times the scales. Unless `dtype` is float32, it holds those exactly."""
        # Fp8 passes through float32 in any case.
        wide = jnp.float32 if self.code_type in FP8S else dtype
        scales = self._for_each_value(
            lambda layout, stride: self.scales(layout, windows, stride), layout, wide, in_words
        )
        return memory.convert(self.load(layout, windows, wide, in_words) * scales, dtype)

    def scales(self, layout: Layout, windows: Sequence[Window], stride: int = 1) -> jax.Array:
        """In float32. With a `stride`, there is one for that many columns."""
        assert self.scale is not None
        return widen_scales(
            self.scale.entries(layout, windows, self.block, stride), self.scale_type
        )

    def gather_scales(self, layout: Layout, shape: Shape, axes: Sequence[ScaleAxis]) -> jax.Array:
        """For an array that is not the matrix. The axes' block sizes are filled in."""
        assert self.scale is not None
        placed = [
            axis._replace(start=origin + axis.start, block_size=side, clamps=self.scale.clamps)
            for axis, origin, side in zip(axes, self.scale.origin, self.block, strict=True)
        ]
        return gather_scales(self.scale.ref, layout, shape, placed, self.scale_type)

    def _for_each_value(
        self,
        load: Callable[[Layout, int], jax.Array],
        layout: Layout,
        dtype: DTypeLike,
        in_words: WordLayouts | None,
    ) -> jax.Array:
        """`load(layout, stride)` gives a grid's entries. Where it can, it takes one a register."""
        is_packed = self.code_type is not None and FORMATS[self.code_type].per_word > 1
        width = layout.spans[1] // in_words.words.spans[1] if in_words else 0
        is_16_bit = jnp.dtype(dtype).itemsize == 2
        if not (is_packed and is_16_bit and in_words and self.block[1] % width == 0):
            return load(layout, 1).astype(dtype)
        entries = load(in_words.entries, width)
        if dtype == jnp.bfloat16:
            # The entries are exact in it, and the hardware's conversion is slow.
            high = lax.bitcast_convert_type(entries, jnp.uint32) & jnp.uint32(0xFFFF0000)
            pair = high | high >> 16
        else:
            bits = lax.bitcast_convert_type(entries.astype(dtype), jnp.uint16)
            pair = bits.astype(jnp.uint32) * 0x10001
        return interleave_pairs([pair] * (width // 2), in_words.entries, layout, jnp.dtype(dtype))

    def _load_pairs(
        self, layout: Layout, windows: Sequence[Window], word_layout: Layout
    ) -> list[Pair]:
        rows, columns = windows
        if layout.spans[1] == 2 * word_layout.spans[1]:
            words = window_entries(self.words, word_layout, windows, (1, 8), 2)
            pairs = _positions(word_layout, len(words), Window(0, columns.size // 2))
            return [Pair(words >> ((pairs & 3) * 4).astype(jnp.uint32), 0)]
        own = Window(lax.div(jnp.int32(columns.start), 8), columns.size // 8)
        words = memory.load(word_layout, self.words, [rows, own])
        if not self.is_staged:
            start_loads()
        return [Pair(words, shift) for shift in (0, 4, 8, 12)]

    def _gather_nibbles(self, layout: Layout, windows: Sequence[Window]) -> jax.Array:
        """For any layout: each thread loads the words in which its elements lie."""
        words = window_entries(self.words, layout, windows, (1, 8))
        columns = _positions(layout, len(words), windows[1])
        shifts = (columns & 1) << 4 | (columns & 6) << 1
        return ((words >> shifts.astype(jnp.uint32)) & 15).astype(jnp.int32)


def _positions(layout: Layout, rows: int, columns: Window) -> jax.Array:
    """The column of each element that `memory.load` would give."""
    parts = [
        plgpu.broadcasted_iota(jnp.int32, (rows, part.size), 1, layout=layout.mosaic) + part.start
        for part in pieces(columns, layout.spans[1])
    ]
    return lax.concatenate(parts, 1)


def _adds_exactly(offset: int, zero_points: Grid, dtype: DType) -> bool:
    limits, largest_integer = jnp.iinfo(zero_points.ref.dtype), 2 ** (jnp.finfo(dtype).nmant + 1)
    return max(-limits.min - offset, limits.max + offset) <= largest_integer
