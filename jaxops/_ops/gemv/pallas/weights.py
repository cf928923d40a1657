"""Loads a tile of the matrix in any format, as its values less their zero points."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import FP8S, DType
from jaxops._core.formats import FORMATS, Format
from jaxops._core.mosaic import memory
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.ptx import opaque_zero, start_loads
from jaxops._core.mosaic.registers import interleave_pairs
from jaxops._core.mosaic.scales import window_entries, window_scales
from jaxops._core.mosaic.tiling import Window, pieces

_LOW_NIBBLES = 0x000F000F


@dataclasses.dataclass(frozen=True)
class Weights:
    """The 2-D refs of one matrix."""

    words: jax.Ref
    code_type: DType | None
    """None for a plain matrix of floats."""
    scale: jax.Ref | None
    """Only scales that vary with the terms are the mainloop's to apply."""
    scale_type: DType
    """What scales are, if they are bytes."""
    zero_point: jax.Ref | None
    block: tuple[int, int]

    def load(
        self,
        layout: Layout,
        windows: Sequence[Window],
        dtype: DTypeLike,
        word_layout: Layout | None = None,
    ) -> jax.Array:
        """`dtype` holds the results exactly.

        With a `word_layout`, each thread loads whole words, and decodes two values at a time.
        """
        if self.code_type is None or self.code_type in FP8S:
            return memory.load(layout, self.words, windows, dtype, self.code_type)
        weights, zero_points = FORMATS[self.code_type], None
        if (grid := self.zero_point) is not None:

            def load_zero_points(layout: Layout, stride: int) -> jax.Array:
                entries = window_entries(grid, layout, windows, self.block, stride)
                return _widen_integers(entries, jnp.float32)

            zero_points = self._for_each_value(load_zero_points, layout, dtype, word_layout)
        if weights.per_word == 1:
            values = _widen_integers(memory.load(layout, self.words, windows), dtype)
        elif word_layout and _decodes_in_pairs(weights):
            rows, columns = windows
            in_words = Window(lax.div(jnp.int32(columns.start), 8), columns.size // 8)
            words = memory.load(word_layout, self.words, [rows, in_words])
            start_loads()
            values = _decode_pairs(words, weights, jnp.dtype(dtype), word_layout, layout)
        else:
            values = weights.decode(self._gather_nibbles(layout, windows)).astype(dtype)
        return values if zero_points is None else values - zero_points

    def load_scaled(
        self,
        layout: Layout,
        windows: Sequence[Window],
        dtype: DTypeLike,
        word_layout: Layout | None,
    ) -> jax.Array:
        """`load` times the scales. `dtype` holds those products exactly."""
        # Fp8 passes through float32 in any case.
        wide = jnp.float32 if self.code_type in FP8S else dtype
        scales = self._for_each_value(
            lambda layout, stride: self.scales(layout, windows, stride), layout, wide, word_layout
        )
        return memory.convert(self.load(layout, windows, wide, word_layout) * scales, dtype)

    def scales(self, layout: Layout, windows: Sequence[Window], stride: int = 1) -> jax.Array:
        """In float32. With a `stride`, there is one for that many columns."""
        assert self.scale is not None
        return window_scales(self.scale, layout, windows, self.block, stride, self.scale_type)

    def _for_each_value(
        self,
        load: Callable[[Layout, int], jax.Array],
        layout: Layout,
        dtype: DTypeLike,
        word_layout: Layout | None,
    ) -> jax.Array:
        """`load(layout, stride)` gives a grid's entries. Where it can, it takes one for a word."""
        is_packed = self.code_type is not None and FORMATS[self.code_type].per_word > 1
        if not (is_packed and word_layout and self.block[1] % 8 == 0):
            return load(layout, 1).astype(dtype)
        bits = lax.bitcast_convert_type(load(word_layout, 8).astype(dtype), jnp.uint16)
        pairs = [bits.astype(jnp.uint32) * 0x10001] * 4
        return interleave_pairs(pairs, word_layout, layout, jnp.dtype(dtype))

    def _gather_nibbles(self, layout: Layout, windows: Sequence[Window]) -> jax.Array:
        """For any layout: each thread loads the words in which its elements lie."""
        words = window_entries(self.words, layout, windows, (1, 8))
        columns = lax.concatenate(
            [
                plgpu.broadcasted_iota(jnp.int32, (len(words), part.size), 1, layout=layout.mosaic)
                + part.start
                for part in pieces(windows[1], layout.spans[1])
            ],
            1,
        )
        shifts = (columns & 1) << 4 | (columns & 6) << 1
        return ((words >> shifts.astype(jnp.uint32)) & 15).astype(jnp.int32)


def _widen_integers(integers: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The hardware's conversion from bytes is eight times slower than an addition."""
    if integers.dtype == jnp.int8 and dtype == jnp.bfloat16:
        # Mosaic has a fast way for this one.
        return integers.astype(dtype)
    # Near this number, the last bits of a float32 count ones.
    base = np.float32(1.5 * 2**23)
    shifted = lax.bitcast_convert_type(
        integers.astype(jnp.int32) + int(base.view(np.int32)), jnp.float32
    )
    return (shifted - float(base)).astype(dtype)


def _decodes_in_pairs(weights: Format) -> bool:
    # E2m1's 0.5 passes through a subnormal, which the interpreter's arithmetic would flush.
    return weights.zero_point_dtype is not None or not target_chip().interpreted


def _decode_pairs(
    words: jax.Array, weights: Format, dtype: DType, word_layout: Layout, layout: Layout
) -> jax.Array:
    is_signed = jnp.issubdtype(weights.dtype, jnp.signedinteger)
    if is_signed:
        # With its sign bit flipped, a code is its value plus 8.
        words ^= jnp.uint32(0x88888888)
    if weights.zero_point_dtype is None:
        # The product copies e2m1's sign to bfloat16's, and its other bits to the low end of
        # bfloat16's exponent, where they make the value times 2^-126.
        bits = [
            (((words >> byte) & _LOW_NIBBLES << nibble) * (0x1040 >> nibble))
            & jnp.uint32(0x81C081C0)
            for byte in (0, 8)
            for nibble in (0, 4)
        ]
        return interleave_pairs(bits, word_layout, layout, dtype) * 2.0**126
    # From this power of two on, the last bits of the mantissa count ones.
    limits = jnp.finfo(dtype)
    base_bits = (limits.maxexp - 1 + limits.nmant) << limits.nmant
    # One instruction does both the mask and the or, unless both are constants.
    base = jnp.uint32(opaque_zero()) | base_bits * 0x10001
    bits = [(words >> shift) & _LOW_NIBBLES | base for shift in (0, 4, 8, 12)]
    return interleave_pairs(bits, word_layout, layout, dtype) - (2.0**limits.nmant + 8 * is_signed)
