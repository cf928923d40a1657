"""The ops in plain JAX: the peers of the self-check, the benchmarks and the examples.

Which spelling XLA runs fastest depends on the dtype, the layout and the device, often by a factor
of ten. So a comparison times every spelling, and takes the fastest. Nothing here may call an op of
jaxops, and `Quantized.dequantize` is one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.blocks import Block, block_sizes
from jaxops._core.dtypes import arithmetic_dtype
from jaxops._core.quantized import Quantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unpacked:
    """A quantised matrix as plain JAX would hold it, with its values in their own dtype."""

    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    tensor_scale: jax.Array | None
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})


type Matrix = jax.Array | Quantized | Unpacked

# A matrix's axes for einsum: o runs over the outputs, and k over the terms of a sum. In a matrix
# that is cut into blocks, O and K count the blocks, and o and k run within one.
_AXES = {"N": "ok", "T": "ko"}
_BLOCK_AXES = {"N": "OoKk", "T": "KkOo"}


def rms_norm(
    x: jax.Array, weight: jax.Array, axis: Any = -1, eps: float = 1e-6, out_dtype: Any = None
) -> Any:
    """`out_dtype` is None or an `Fp8` with float32 scales."""
    wide = x.astype(jnp.float32)
    inverse_rms = jax.lax.rsqrt(jnp.mean(wide * wide, axis, keepdims=True) + eps)
    y = wide * inverse_rms * weight.astype(jnp.float32)
    return y.astype(x.dtype) if out_dtype is None else quantize(y, out_dtype.dtype, out_dtype.block)


def add_rms_norm(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    axis: Any = -1,
    eps: float = 1e-6,
    out_dtype: Any = None,
) -> Any:
    total = x + residual
    return rms_norm(total, weight, axis, eps, out_dtype), total


def quantize(x: jax.Array, dtype: Any = jnp.float8_e4m3fn, block: Block = "row") -> Quantized:
    largest = float(jnp.finfo(dtype).max)
    if isinstance(block, str):
        axes = {"tensor": None, "row": -1, "column": -2}[block]
        scale = jnp.max(jnp.abs(x), axes, keepdims=True).astype(jnp.float32) / largest
        return Quantized((x / scale).astype(dtype), scale, block)
    rows, columns = block_sizes(block, x.shape)
    blocks = _split_axis(_split_axis(x, -2, rows), -1, columns)
    scale = jnp.max(jnp.abs(blocks), (-3, -1)).astype(jnp.float32) / largest
    values = (blocks / scale[..., None, :, None]).astype(dtype)
    values = values.reshape(*x.shape[:-2], -1, scale.shape[-1] * columns)
    return Quantized(values[..., : x.shape[-2], : x.shape[-1]], scale, block)


def _float32_allclose(a: jax.Array, b: jax.Array) -> jax.Array:
    """On a CPU this is twice as fast for bfloat16, because no step is rounded back to it."""
    return jnp.allclose(a.astype(jnp.float32), b.astype(jnp.float32))


ALLCLOSE_SPELLINGS: tuple[Callable[..., jax.Array], ...] = (jnp.allclose, _float32_allclose)


def gemv_spellings(
    *, quantized: bool, vectors: int = 1, for_cpu: bool = True
) -> list[Callable[..., jax.Array]]:
    """Functions of `(a, x, trans="N", dtype=x.dtype)`, where `vectors` vectors meet each matrix.

    Some only work around XLA's CPU backend, and on a GPU they take seconds to compile.
    """
    # The likeliest winner comes first, so that a benchmark can soon give up on the slow ones.
    spellings: list[Callable[..., jax.Array]] = [_dot, *[_float32_dot] * for_cpu]
    spellings += [_widened_dot] * (for_cpu and vectors > 1)
    if vectors == 1:
        spellings = [multiply_and_sum, *[_two_row_dot] * for_cpu, *spellings]
    if quantized:
        spellings += [_scale_the_vector, _scale_the_sums] if vectors == 1 else [_scale_the_sums]
    return spellings


def unpack(a: Quantized) -> Unpacked:
    """Call this outside the timed function, so that XLA need not undo jaxops's order of nibbles."""
    return Unpacked(a.values, a.scale, a.zero_point, a.tensor_scale, block_sizes(a.block, a.shape))


def widen(a: Matrix, dtype: Any = jnp.float32) -> jax.Array:
    """The matrix's value."""
    if not isinstance(a, Quantized | Unpacked):
        return a.astype(dtype)
    a = _with_one_scale(a)
    (rows, columns), (height, width) = a.block, a.values.shape[-2:]
    if height % rows or width % columns:

        def spread(grid: jax.Array) -> jax.Array:
            return grid.repeat(rows, -2).repeat(columns, -1)[..., :height, :width]

        values = a.values.astype(jnp.float32)
        if a.zero_point is not None:
            values -= spread(a.zero_point.astype(jnp.float32))
        return (values * spread(a.scale)).astype(dtype)
    # XLA fuses a reshape and a broadcast better than it does a repeat.
    scaled = _blocks(a, jnp.float32) * a.scale[..., None, :, None]
    return scaled.reshape(a.values.shape).astype(dtype)


def _with_one_scale(a: Quantized | Unpacked) -> Unpacked:
    """The same matrix, with float32 scales that include the tensor scale."""
    a = unpack(a) if isinstance(a, Quantized) else a
    scale, zero_point, block = a.scale.astype(jnp.float32), a.zero_point, list(a.block)
    if a.tensor_scale is None:
        return dataclasses.replace(a, scale=scale)
    for axis in (-2, -1):
        if (extent := a.tensor_scale.shape[axis]) > 1:
            own_block = functools.partial(
                jnp.take, indices=np.arange(extent) // block[axis], axis=axis
            )
            (scale, zero_point), block[axis] = jax.tree.map(own_block, (scale, zero_point)), 1
    return Unpacked(a.values, scale * a.tensor_scale, zero_point, None, (block[0], block[1]))


def _dot(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """The usual spelling."""
    spelling, matrix = f"...k,...{_AXES[trans]}->...o", widen(a, x.dtype)
    precision = None if x.dtype == jnp.float64 else "highest"
    return jnp.einsum(spelling, x, matrix, precision=precision, preferred_element_type=dtype)


def _float32_dot(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """The operands come in the order in which XLA's CPU backend transposes neither."""
    matrix = widen(a, x.dtype)
    if trans == "N":
        return _wide_einsum("...ok,...k->...o", matrix, x).astype(dtype or x.dtype)
    return _wide_einsum("...k,...ko->...o", x, matrix).astype(dtype or x.dtype)


def _widened_dot(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """On a CPU without bfloat16 instructions, XLA's float32 product is worth the copies."""
    return _float32_dot(a, x.astype(arithmetic_dtype(x.dtype)), trans, dtype or x.dtype)


def multiply_and_sum(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """XLA fuses the widening into this sum. A transpose before it would be a slow copy on a CPU."""
    outputs_axis, terms_axis = (-2, -1) if trans == "N" else (-1, -2)
    wide = arithmetic_dtype(x.dtype)
    terms = widen(a, wide) * jnp.expand_dims(x.astype(wide), outputs_axis)
    return jnp.sum(terms, terms_axis).astype(dtype or x.dtype)


def _two_row_dot(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """On a CPU, XLA reads a bfloat16 matrix without widening it only if there are two vectors."""
    pair = jnp.stack([x, x])
    products = _wide_einsum(f"v...k,...{_AXES[trans]}->v...o", pair, widen(a, x.dtype))
    return products[0].astype(dtype or x.dtype)


def _scale_the_vector(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """Each block of outputs gets its own scaled copy of the vector, and the matrix is only cast."""
    if not isinstance(a, Quantized | Unpacked):
        return multiply_and_sum(a, x, trans, dtype)
    a = _with_one_scale(a)
    vector, scale = _vector_blocks(a, x, trans)
    scaled = vector[..., None, :, :].astype(jnp.float32) * scale.mT[..., None]
    spelling = f"...{_BLOCK_AXES[trans]},...OKk->...Oo"
    return _unblock(
        _wide_einsum(spelling, _blocks(a, jnp.float32), scaled), a, dtype or x.dtype, trans
    )


def _scale_the_sums(a: Matrix, x: jax.Array, trans: str = "N", dtype: Any = None) -> jax.Array:
    """A two-row dot for each block of terms, whose results are then scaled and added."""
    if not isinstance(a, Quantized | Unpacked):
        return multiply_and_sum(a, x, trans, dtype)
    a = _with_one_scale(a)
    vector, scale = _vector_blocks(a, x, trans)
    if vector.shape[-1] == 1:
        # With a scale for each term, there would be as many sums as products.
        return _float32_dot(a, x, trans, dtype)
    rows = jnp.stack([vector] * (2 if x.ndim < a.values.ndim else 1))
    sums = _wide_einsum(f"v...Kk,...{_BLOCK_AXES[trans]}->v...KOo", rows, _blocks(a, x.dtype))
    return _unblock(jnp.sum(sums[0] * scale[..., None], -3), a, dtype or x.dtype, trans)


def _wide_einsum(spelling: str, left: jax.Array, right: jax.Array) -> jax.Array:
    wide = arithmetic_dtype(left.dtype)
    return jnp.einsum(spelling, left, right, precision="highest", preferred_element_type=wide)


def _split_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Cuts an axis into blocks of `size`, and fills the last one up with zeros."""
    axis %= array.ndim
    padding = [(0, -extent % size * (at == axis)) for at, extent in enumerate(array.shape)]
    return jnp.pad(array, padding).reshape(*array.shape[:axis], -1, size, *array.shape[axis + 1 :])


def _blocks(a: Unpacked, dtype: Any) -> jax.Array:
    """The values less their zero points, as `[..., blocks down, rows, blocks across, columns]`."""
    rows, columns = a.block
    values = _split_axis(_split_axis(a.values.astype(dtype), -2, rows), -1, columns)
    return (
        values if a.zero_point is None else values - a.zero_point.astype(dtype)[..., None, :, None]
    )


def _vector_blocks(a: Unpacked, x: jax.Array, trans: str) -> tuple[jax.Array, jax.Array]:
    """The vector as `[..., K, k]`, and the scales as `[..., K, O]`."""
    rows, columns = a.block
    if trans == "N":
        return _split_axis(x, -1, columns), a.scale.mT
    return _split_axis(x, -1, rows), a.scale


def _unblock(products: jax.Array, a: Unpacked, dtype: Any, trans: str) -> jax.Array:
    outputs = a.values.shape[-2 if trans == "N" else -1]
    return products.reshape(*products.shape[:-2], -1)[..., :outputs].astype(dtype)
