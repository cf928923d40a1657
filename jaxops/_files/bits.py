"""Fields of a few bits, packed low first into little-endian words."""

from collections.abc import Sequence

import numpy as np

WIDTHS = (2, 4, 8)


def unpack_columns(words: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each field. Each word holds neighbours in a row."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    fields = unpack_rows(octets.reshape(-1, 1), bits)
    return fields.reshape(*octets.shape[:-1], octets.shape[-1] * 8 // bits)


def unpack_rows(words: np.ndarray, bits: int, order: Sequence[int] = ()) -> np.ndarray:
    """A byte for each field. Each word holds neighbours in a column: field i is row `order[i]`."""
    *stack, rows, columns = words.shape
    count = 8 * words.itemsize // bits
    fields = np.empty((*stack, rows, count, columns), np.uint8)
    for field, row in enumerate(order or range(count)):
        np.right_shift(words, field * bits, out=fields[..., row, :], casting="unsafe")
    fields &= 2**bits - 1
    return fields.reshape(*stack, rows * count, columns)


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Two four-bit values a byte. A row of odd length ends in four zero bits."""
    codes = values.view(np.uint8)
    octets = codes[..., ::2] & 15
    octets[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return octets


def remove_offset(fields: np.ndarray, bits: int) -> np.ndarray:
    """Signed bytes from fields that hold them plus 2^(bits - 1)."""
    return (fields - 2 ** (bits - 1)).view(np.int8)
