"""What the assertions share: a walk over a leaf's elements, and the form of a failure."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxops._core.quantized import Quantized
from jaxops.testing._ulp import Array

_CHUNK_ELEMENTS = 2**16


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def chunks(arrays: Sequence[Array]) -> Iterator[tuple[int, list[Array]]]:
    """Flat pieces of arrays of one shape, with their start. No whole array is copied."""
    flats = [array.reshape(-1) if array.flags.c_contiguous else array.flat for array in arrays]
    for start in range(0, arrays[0].size, _CHUNK_ELEMENTS):
        yield start, [flat[start : start + _CHUNK_ELEMENTS] for flat in flats]


def fail(failures: Iterable[str], err_msg: str) -> None:
    """Raises if any of the failures is not empty."""
    if text := "\n".join(filter(None, failures)):
        raise AssertionError(f"{err_msg}\n{text}" if err_msg else text)
