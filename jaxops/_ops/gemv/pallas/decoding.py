"""Turns integer and e2m1 codes into floats, in as few instructions as possible.

A decoder gives the values plus an offset, and that offset, which can go with the zero points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.formats import Format
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.ptx import opaque_zero
from jaxops._core.mosaic.registers import interleave_pairs
from jaxops._core.mosaic.widen_bytes import widen_bytes

_LOW_NIBBLES = 0x000F000F


class Pair(NamedTuple):
    """Two codes in each word, `shift` bits above the low ends of its halves."""

    words: jax.Array
    shift: int


def widen_integers(integers: jax.Array, offset: int = 0) -> jax.Array:
    """To float32. The hardware's conversion from bytes is eight times slower than an addition."""
    # Near this number, the last bits of a float32 count ones.
    base = np.float32(1.5 * 2**23)
    shifted = lax.bitcast_convert_type(
        integers.astype(jnp.int32) + int(base.view(np.int32)), jnp.float32
    )
    return shifted - (float(base) - offset)


def decode_bytes(codes: jax.Array, dtype: DType, layout: Layout) -> tuple[jax.Array, int]:
    if dtype != jnp.float16:
        return widen_bytes(codes, layout, dtype)
    values, offset = widen_bytes(codes, layout, jnp.dtype(jnp.float32))
    return (values - offset).astype(dtype), 0


def decodes_in_pairs(weights: Format) -> bool:
    # E2m1's 0.5 passes through a subnormal, which the interpreter's arithmetic would flush.
    return weights.zero_point_dtype is not None or not target_chip().interpreted


def decode_pairs(
    pairs: list[Pair], weights: Format, dtype: DType, word_layout: Layout, layout: Layout
) -> tuple[jax.Array, int]:
    if weights.zero_point_dtype is None:
        # The product copies e2m1's sign to bfloat16's, and its other bits to the low end of
        # bfloat16's exponent, where they make the value times 2^-126.
        bits = [
            (((words >> (shift & 8)) & _LOW_NIBBLES << (shift & 4)) * (0x1040 >> (shift & 4)))
            & jnp.uint32(0x81C081C0)
            for words, shift in pairs
        ]
        return interleave_pairs(bits, word_layout, layout, dtype) * 2.0**126, 0
    # From this power of two on, the last bits of the mantissa count ones.
    limits = jnp.finfo(dtype)
    base_bits = (limits.maxexp - 1 + limits.nmant) << limits.nmant
    if jnp.issubdtype(weights.dtype, jnp.signedinteger):
        # With its sign bit flipped, a code is its value plus 8.
        flipped, offset = base_bits | 8, 2**limits.nmant + 8
    else:
        # Below zero, the offset stays small when a zero point is added to it.
        flipped, offset = 0x8000 | base_bits | 15, -(2**limits.nmant) - 15
    # One instruction does both the mask and the flip, unless both are constants.
    flips = jnp.uint32(opaque_zero()) | jnp.uint32(flipped * 0x10001)
    bits = [(words >> shift) & _LOW_NIBBLES ^ flips for words, shift in pairs]
    return interleave_pairs(bits, word_layout, layout, dtype), offset
