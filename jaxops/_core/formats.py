"""The dtypes that quantised values can have: one record each, with its codec in `jax.numpy`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.dtypes import E8M0, FP8S, KERNEL_FLOATS, DType, narrow, widen

E4M3 = jnp.dtype(jnp.float8_e4m3fn)


def _nibble_shift[Place: (int, jax.Array)](place: Place) -> Place:
    """Where each of eight neighbours lies in a word.

    Neighbouring pairs are 16 bits apart, so one shift and one mask put a pair into the two halves
    of a GPU's register.
    """
    return (place & 1) * 16 + (place >> 1) * 4


@dataclasses.dataclass(frozen=True)
class Format:
    """A code is a value's bits in a byte. Four-bit codes are stored eight to a 32-bit word."""

    dtype: DType
    bits: int
    decode: Callable[[jax.Array], jax.Array]
    """From codes to float32, exactly."""
    encode: Callable[[jax.Array], jax.Array]
    """From float32 to the nearest codes, with ties to even. It saturates."""
    code_dtype: DType
    largest: float
    has_nan: bool = False
    zero_point_dtype: DType | None = None
    scale_dtypes: tuple[DType, ...] = (*KERNEL_FLOATS, E8M0)

    @property
    def per_word(self) -> int:
        """The values in one element of the stored array."""
        return 8 if self.bits == 4 else 1

    @property
    def storage_dtype(self) -> DType:
        return jnp.dtype(jnp.uint32) if self.bits == 4 else self.code_dtype

    def pack[Array: (jax.Array, np.ndarray)](self, codes: Array) -> Array:
        """Packs along the last axis, which it fills up with zeros."""
        if self.per_word == 1:
            return codes
        xp: Any = np if isinstance(codes, np.ndarray) else jnp
        *leading, width = codes.shape
        if padding := -width % self.per_word:
            codes = xp.pad(codes, [*[(0, 0)] * len(leading), (0, padding)])
        eights = codes.reshape(*leading, (width + padding) // self.per_word, self.per_word)
        nibbles = (eights[..., at].astype(np.uint32) << _nibble_shift(at) for at in range(8))
        words: Array = functools.reduce(xp.bitwise_or, nibbles)
        return words

    def unpack(self, words: jax.Array) -> jax.Array:
        if self.per_word == 1:
            return words
        # With the shifts in a table, a CPU would not use its vectors, and take five times as long.
        shifts = _nibble_shift(jnp.arange(8, dtype=jnp.uint32)).reshape(*[1] * words.ndim, -1)
        codes = ((words[..., None] >> shifts) & 15).astype(self.code_dtype)
        return codes.reshape(*words.shape[:-1], words.shape[-1] * self.per_word)

    def to_codes(self, values: jax.Array | np.ndarray) -> Any:
        if isinstance(values, np.ndarray):
            return (
                values.view(self.code_dtype) & 15
                if self.bits == 4
                else values.view(self.code_dtype)
            )
        if self.bits == 4:
            return self.encode(values.astype(jnp.float32))
        return lax.bitcast_convert_type(values, self.code_dtype)

    def to_values(self, codes: jax.Array) -> jax.Array:
        if self.bits == 4:
            return self.decode(codes).astype(self.dtype)
        return lax.bitcast_convert_type(codes, self.dtype)


def _fp8(dtype: DType) -> Format:
    return Format(
        dtype,
        8,
        lambda codes: widen(lax.bitcast_convert_type(codes, dtype), jnp.float32),
        lambda values: lax.bitcast_convert_type(narrow(values, dtype), jnp.uint8),
        jnp.dtype(jnp.uint8),
        float(jnp.finfo(dtype).max),
        has_nan=True,
    )


def _integer(dtype: DType) -> Format:
    limits = jnp.iinfo(dtype)
    byte = jnp.dtype(jnp.int8 if limits.min else jnp.uint8)
    code_dtype = byte if limits.bits == 8 else jnp.dtype(jnp.uint8)

    def decode(codes: jax.Array) -> jax.Array:
        if code_dtype == byte:
            return codes.astype(jnp.float32)
        return ((codes.astype(jnp.int32) ^ 8) - 8).astype(jnp.float32)

    def encode(values: jax.Array) -> jax.Array:
        nearest = jnp.clip(jnp.rint(values), int(limits.min), int(limits.max)).astype(jnp.int32)
        return (nearest if code_dtype == byte else nearest & 15).astype(code_dtype)

    return Format(
        dtype, limits.bits, decode, encode, code_dtype, float(limits.max), zero_point_dtype=byte
    )


def _decode_e2m1(codes: jax.Array) -> jax.Array:
    """The low three bits choose from 0, 0.5, 1, 1.5, 2, 3, 4 and 6.

    They become the low end of a float16's exponent and the top of its mantissa. A formula that used
    the codes twice would make XLA store them unpacked.
    """
    bits = ((codes.astype(jnp.int32) << 28) >> 19) & 0x8E00
    half = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16)
    return (half * 2.0**14).astype(jnp.float32)


def _encode_e2m1(values: jax.Array) -> jax.Array:
    magnitude = jnp.minimum(jnp.abs(values), 6)
    step = jnp.rint(
        jnp.where(magnitude < 2, 2 * magnitude, jnp.where(magnitude < 4, magnitude, magnitude / 2))
    )
    step += jnp.where(magnitude < 2, 0.0, jnp.where(magnitude < 4, 2.0, 4.0))
    return step.astype(jnp.uint8) | jnp.signbit(values).astype(jnp.uint8) << 3


FORMATS = {
    each.dtype: each
    for each in (
        *map(_fp8, FP8S),
        *(_integer(jnp.dtype(name)) for name in ("int8", "uint8", "int4", "uint4")),
        Format(
            jnp.dtype(jnp.float4_e2m1fn),
            4,
            _decode_e2m1,
            _encode_e2m1,
            jnp.dtype(jnp.uint8),
            6.0,
            scale_dtypes=(*KERNEL_FLOATS, E8M0, E4M3),
        ),
    )
}
CODES_BESIDE_FP8 = tuple(each for each in FORMATS if each not in FP8S)


def stored_scale_dtype(dtype: DType) -> DType:
    """Eight-bit scales are held as bytes, as eight-bit values are."""
    return jnp.dtype(jnp.uint8) if dtype.itemsize == 1 else dtype
