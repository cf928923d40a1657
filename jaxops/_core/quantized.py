"""An fp8 array with its scales."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import fp8
from jaxops._core.dtypes import E8M0, FP8S, KERNEL_FLOATS, DType, check_dtype, narrow, widen
from jaxops._core.shapes import Shape


@jax.custom_jvp
def refuse_gradient(value: Any) -> Any:
    return value


@functools.partial(refuse_gradient.defjvp, symbolic_zeros=True)
def _raise_on_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Quantisation, and the values and scales of a Quantized, have no gradient. "
        "Put jax.lax.stop_gradient on what is quantised, or keep it out of the differentiated "
        "arguments."
    )


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """An array whose value is `values * scale`, with one scale for each block. It is a pytree.

    Args:
      values: An fp8 array.
      scale: One entry for each block, with the rank of `values`. As in checkpoints it may also be
        a scalar for "tensor", a vector for "row" or "column", or uint8 for e8m0.
      block: "tensor", "row", "column", or the sizes along the last two axes.

    Example:
      >>> values = jnp.array([[1, 2], [3, 4]], jnp.float8_e4m3fn)
      >>> print(jaxops.Quantized(values, [10.0, 100.0], "row").dequantize())
      [[ 10.  20.]
       [300. 400.]]
    """

    # The leaves are bytes wherever they are fp8: XLA's CPU backend converts a whole fp8 stack to
    # float16 before it lets `scan` take a slice.
    __slots__ = ("_block", "_codes", "_dtype", "_packed_scale")
    _codes: Any
    _packed_scale: Any
    _block: fp8.Block
    _dtype: DType

    def __init__(self, values: ArrayLike, scale: ArrayLike, block: fp8.Block) -> None:
        values = values if isinstance(values, jax.Array) else np.asarray(values)
        self._dtype = check_dtype("the dtype of values", values.dtype, FP8S)
        self._block = fp8.check_block(block)
        self._packed_scale = fit_scale(scale, self._block, values.shape)
        self._codes = _as_bytes(values)

    @property
    def values(self) -> jax.Array:
        return lax.bitcast_convert_type(self._codes, self._dtype)

    @property
    def scale(self) -> jax.Array:
        scale = self._packed_scale
        return lax.bitcast_convert_type(scale, E8M0) if scale.dtype == jnp.uint8 else scale

    @property
    def block(self) -> fp8.Block:
        return self._block

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return tuple(self._codes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """`values * scale`, computed in float32 or wider and rounded to `dtype`."""
        return _dequantize(self, jnp.dtype(dtype))

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes all axes but the last, with integers, slices or integer arrays."""
        codes, scale = unpack(self)
        entries = index if isinstance(index, tuple) else (index,)
        if len(entries) >= self.ndim or any(each is None or each is ... for each in entries):
            raise IndexError(
                f"A Quantized of shape {self.shape} takes at most {self.ndim - 1} indices, without "
                f"None or an ellipsis, and got {index!r}. For others, index its dequantize()."
            )
        depth, block = len(entries), self._block
        places = np.arange(math.prod(scale.shape[:depth])).reshape(scale.shape[:depth])
        if depth == self.ndim - 1:
            rows, columns = fp8.block_sizes(block, self.shape)
            places = places[..., np.arange(self.shape[-2]) // rows]
            block = "row" if block in ("tensor", "row") else (1, columns)
        picked = jnp.broadcast_to(places, self.shape[:depth])[index]
        return pack(
            codes[index], scale.reshape(-1, *scale.shape[depth:])[picked], block, self.dtype
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        shape, scales = (getattr(leaf, "shape", leaf) for leaf in (self._codes, self._packed_scale))
        return f"Quantized({self.dtype}, shape={shape}, block={self.block!r}, scale shape={scales})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        leaves = ((key("values"), self._codes), (key("scale"), self._packed_scale))
        return leaves, (self._block, self._dtype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._codes, self._packed_scale), (self._block, self._dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Quantized":
        return pack(*leaves, *static)


def pack(codes: Any, packed_scale: Any, block: fp8.Block, dtype: DTypeLike) -> Quantized:
    quantized = object.__new__(Quantized)
    quantized._codes, quantized._packed_scale = codes, packed_scale
    quantized._block, quantized._dtype = block, jnp.dtype(dtype)
    return quantized


def unpack(quantized: Quantized) -> tuple[jax.Array, jax.Array]:
    """The bytes and the scales, checked again because a transformation may have cut them."""
    codes = jnp.asarray(quantized._codes)
    if codes.dtype != jnp.uint8:
        raise TypeError(
            f"The values of a Quantized were cast to {codes.dtype}. They are held as uint8, so "
            "leave them out of a tree-wide cast."
        )
    return codes, _check_grid(jnp.asarray(quantized._packed_scale), quantized.block, codes.shape)


def as_plain(value: Any) -> Any:
    return value.dequantize() if isinstance(value, Quantized) else value


def fit_scale(scale: Any, block: fp8.Block, shape: Shape) -> jax.Array:
    """Gives scales, as a checkpoint stores them, the form that operands have."""
    if not isinstance(scale, jax.Array):
        scale = jnp.asarray(scale) if isinstance(scale, list | tuple) else np.asarray(scale)
    if scale.dtype == E8M0:
        scale = _as_bytes(scale)
    elif scale.dtype not in (*KERNEL_FLOATS, jnp.uint8):
        if not jnp.isdtype(scale.dtype, ("real floating", "signed integer")):
            raise TypeError(f"scale is {scale.dtype}; use a float dtype, or uint8 for e8m0.")
        scale = scale.astype(jnp.float32)
    expected = fp8.scale_shape(block, shape)
    whole_axes = {"tensor": (-2, -1), "row": (-1,), "column": (-2,)}.get(block, ())  # type: ignore[arg-type]
    without_whole = tuple(
        expected[axis] for axis in range(-len(shape), 0) if axis not in whole_axes
    )
    if scale.size == 1 and (block == "tensor" or math.prod(expected) == 1):
        scale = scale.reshape((1,) * len(shape))
    elif scale.shape == without_whole:
        scale = scale.reshape(expected)
    return _check_grid(jnp.asarray(scale), block, shape)


def _check_grid(scale: jax.Array, block: fp8.Block, shape: Shape) -> jax.Array:
    expected = fp8.scale_shape(block, shape)
    fits = len(expected) == scale.ndim and scale.shape[-2:] == expected[-2:]
    if not fits or any(
        size not in (1, full) for size, full in zip(scale.shape, expected, strict=True)
    ):
        raise ValueError(
            f"scale has shape {scale.shape}, but values of shape {shape} with block={block!r} "
            f"need the shape {expected}. Check the block, and that no index splits one."
        )
    return refuse_gradient(scale) if isinstance(scale, jax.core.Tracer) else scale


def _as_bytes(array: Any) -> jax.Array:
    if isinstance(array, np.ndarray):
        return jnp.asarray(array.view(np.uint8))
    return lax.bitcast_convert_type(refuse_gradient(array), jnp.uint8)


def dequantize(
    codes: jax.Array, scale: jax.Array, block: fp8.Block, code_type: DType, dtype: DType
) -> jax.Array:
    values = widen(lax.bitcast_convert_type(codes, code_type), dtype)
    return values * fp8.spread_scale(fp8.unpack_scale(scale).astype(dtype), block, codes.shape)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(quantized: Quantized, dtype: DType) -> jax.Array:
    wide = jnp.dtype(dtype if dtype.itemsize > 4 else jnp.float32)
    return narrow(dequantize(*unpack(quantized), quantized.block, quantized.dtype, wide), dtype)
