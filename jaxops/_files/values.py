"""Takes a matrix from a file's packing to the kernels', a few rows at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._core import blocks, storage
from jaxops._core.blocks import Block
from jaxops._core.dtypes import DType
from jaxops._core.formats import FORMATS
from jaxops._core.quantized import Quantized, assemble, with_column_order
from jaxops._core.shapes import Shape, ceil_div
from jaxops._files import bits
from jaxops._files.buffers import aligned_empty

# A whole four-bit matrix, unpacked and packed again, would take seven times its size.
_SLAB_BYTES = 2**18


@dataclasses.dataclass(frozen=True)
class Values:
    """The rows of all the matrices in turn, with a byte for each element. They are read once."""

    dtype: DType
    shape: Shape
    slabs: Iterator[np.ndarray]

    def map(self, step: Callable[[np.ndarray], np.ndarray]) -> "Values":
        return dataclasses.replace(self, slabs=map(step, self.slabs))


def slabs_of(array: np.ndarray) -> Iterator[np.ndarray]:
    """After the last slab this lets go of the array, which frees it."""
    *leading, width = blocks.as_matrix_shape(array.shape)
    rows = array.reshape(math.prod(leading), width)
    step = ceil_div(_SLAB_BYTES, max(1, width * array.itemsize))
    for start in range(0, len(rows), step):
        yield rows[start : start + step]


def unpacked(array: np.ndarray) -> Values:
    return Values(array.dtype, array.shape, slabs_of(array))


def packed(words: np.ndarray, width: int, dtype: DTypeLike, shape: Shape) -> Values:
    """Values from fields of `width` bits, packed low first along the rows."""
    slabs = (bits.unpack_columns(slab, width)[:, : shape[-1]] for slab in slabs_of(words))
    return Values(jnp.dtype(dtype), shape, slabs)


def without_offset(values: Values, width: int) -> Values:
    """Signed values from fields that hold them plus 2^(width - 1)."""
    signed = dataclasses.replace(values, dtype=jnp.dtype(jnp.int8 if width > 4 else jnp.int4))
    return signed.map(lambda fields: bits.remove_offset(fields, width))


def build(
    values: Values,
    scale: np.ndarray,
    block: Block,
    zero_point: np.ndarray | None = None,
    tensor_scale: np.ndarray | None = None,
) -> Quantized:
    """As the constructor of `Quantized`, which would need all the values at once."""
    weights, shape = FORMATS[values.dtype], values.shape
    grid, scale_dtype = storage.fit_scale(scale, block, shape, weights)
    leaves = storage.Leaves(jax.device_put(_repack(values)), grid)
    if zero_point is not None:
        zeros = storage.fit_zero_point(zero_point, grid, block, shape, weights)
        leaves = leaves._replace(zero_point=zeros)
    if tensor_scale is not None:
        leaves = leaves._replace(tensor_scale=storage.fit_tensor_scale(tensor_scale, shape))
    return assemble(leaves, values.dtype, scale_dtype, block, shape)


def _repack(values: Values) -> np.ndarray:
    weights, (*leading, width) = FORMATS[values.dtype], blocks.as_matrix_shape(values.shape)
    rows, length, done = math.prod(leading), ceil_div(width, weights.per_word), 0
    words = aligned_empty((rows, length), weights.storage_dtype)
    for slab in values.slabs:
        words[done : done + len(slab)] = weights.pack(weights.to_codes(slab.view(values.dtype)))
        done += len(slab)
    if done != rows:
        raise ValueError(f"Values of shape {values.shape} have {rows} rows, and not {done}.")
    return words.reshape((*values.shape[:-1], length) if values.shape else ())


def build_by_index(
    values: Values, scale: np.ndarray, zero_point: np.ndarray | None, g_idx: np.ndarray
) -> Quantized:
    """A matrix whose column k has the scales and zero points of group `g_idx[k]`."""
    width, count = values.shape[-1], scale.shape[-1]
    if g_idx.shape != (width,) or g_idx.min() < 0 or g_idx.max() >= count:
        raise ValueError(f"g_idx must give each of {width} inputs one of {count} groups.")
    order = np.argsort(g_idx, kind="stable")
    groups = g_idx[order]
    # Groups of unequal sizes are cut into equal ones, which repeat their scales.
    size = int(np.gcd.reduce(np.flatnonzero(np.diff(groups)) + 1)) or width
    scale = scale.take(groups[::size], -1)
    zero_point = None if zero_point is None else zero_point.take(groups[::size], -1)
    if np.array_equal(groups, g_idx):
        return build(values, scale, (1, size), zero_point)
    by_group = values.map(lambda slab: slab.take(order, -1))
    return with_column_order(build(by_group, scale, (1, size), zero_point), order)
