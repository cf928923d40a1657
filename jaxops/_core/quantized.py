"""An fp8 array with its scales."""

import dataclasses
import functools
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import blocks, dequantize
from jaxops._core.blocks import Block
from jaxops._core.dtypes import E8M0, FP8S, KERNEL_FLOATS, DType, as_numpy, check_dtype
from jaxops._core.gradient_guard import derived_from
from jaxops._core.shapes import Shape, with_rank
from jaxops._core.sharding import explicit
from jaxops._core.sharding.axes import Labelling


@dataclasses.dataclass(frozen=True)
class _OfOneVector:
    """The block of a vector or a scalar. When `vmap` stacks these, each keeps its own scales."""

    block: Block
    rank: int

    def at_rank(self, rank: int) -> Block:
        if rank <= self.rank:
            return self.block
        return blocks.within_a_row(self.block) if self.rank else (1, 1)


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
    _block: Block | _OfOneVector
    _dtype: DType

    def __init__(self, values: ArrayLike, scale: ArrayLike, block: Block) -> None:
        values = values if isinstance(values, jax.Array) else as_numpy("values", values)
        dtype = check_dtype("the dtype of values", values.dtype, FP8S)
        block = blocks.check_block(block)
        packed_scale = fit_scale(scale, block, values.shape)
        if isinstance(values, jax.core.Tracer):
            packed_scale = derived_from(packed_scale, values)
        self._set(*_tidy(_as_bytes(values), packed_scale, block), dtype)

    @property
    def values(self) -> jax.Array:
        return derived_from(lax.bitcast_convert_type(self._codes, self._dtype), self._packed_scale)

    @property
    def scale(self) -> jax.Array:
        scale = self._packed_scale
        return lax.bitcast_convert_type(scale, E8M0) if scale.dtype == jnp.uint8 else scale

    @property
    def block(self) -> Block:
        block = self._block
        return block.at_rank(self.ndim) if isinstance(block, _OfOneVector) else block

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return tuple(self._codes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def at(self) -> "_Indexer":
        """`q.at[index].get(out_sharding=...)` is `q[index]`, with a sharding for the result."""
        return _Indexer(self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """`values * scale`, computed in float32 or wider and rounded to `dtype`."""
        return _dequantize(self, jnp.dtype(dtype))

    def shardings(self, sharding: NamedSharding | jax.P) -> "Quantized":
        """The sharding of each leaf, for values that are to have `sharding`.

        Pass the result to `jax.device_put`, `jit` or `shard_map`, in the place of one sharding.
        The scales are split with the values, except along an axis where shards would cut a block.
        A `PartitionSpec` needs a `jax.set_mesh` around the call.
        """
        is_named = isinstance(sharding, NamedSharding)
        mesh = (
            sharding.mesh
            if isinstance(sharding, NamedSharding)
            else jax.sharding.get_abstract_mesh()
        )
        spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
        if not isinstance(spec, jax.P) or len(spec) > self.ndim or mesh.empty:
            raise ValueError(
                f"sharding={sharding!r} must be a NamedSharding, or a PartitionSpec under "
                f"jax.set_mesh, for the shape {self.shape}."
            )
        leaves = (self._codes, self._packed_scale)
        operands = dequantize.Operands._make(
            jax.ShapeDtypeStruct(blocks.as_matrix_shape(leaf.shape), leaf.dtype) for leaf in leaves
        )
        axes = dequantize.axes(operands, dequantize.Options(self.block, self.dtype, self.dtype))
        labelling = Labelling(axes, operands, operands[:1])
        parts = zip(range(-self.ndim, 0), spec, strict=False)
        split: Any = {label: tuple(jax.tree.leaves(part)) for label, part in parts if part}
        grid = labelling.specs(labelling.inputs, split, mesh.shape)[1]
        scale_spec = jax.P(*grid[len(grid) - self.ndim :])
        scale_sharding = sharding.update(spec=scale_spec) if is_named else scale_spec
        return self.tree_unflatten(self.tree_flatten()[1], (sharding, scale_sharding))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A Quantized becomes a NumPy array only by a copy.")
        return np.array(self.dequantize(), dtype, copy=copy)

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes all axes but the last, with integers, slices or integer arrays."""
        return self.at[index].get()

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        if not hasattr(self._codes, "shape"):
            return f"Quantized({self.dtype}, values={self._codes!r}, scale={self._packed_scale!r})"
        described = f"{self.dtype}, shape={self.shape}, block={self.block!r}"
        return f"Quantized({described}, scale shape={self._packed_scale.shape})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        leaves = ((key("values"), self._codes), (key("scale"), self._packed_scale))
        return leaves, (self._block, self._dtype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._codes, self._packed_scale), (self._block, self._dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Quantized":
        quantized = object.__new__(cls)
        quantized._set(*leaves, *static)
        return quantized

    def _set(self, codes: Any, packed_scale: Any, block: Any, dtype: DType) -> None:
        self._codes, self._packed_scale, self._block, self._dtype = (
            codes,
            packed_scale,
            block,
            dtype,
        )


@dataclasses.dataclass(frozen=True)
class _Indexer:
    quantized: Quantized
    index: Any = None

    def __getitem__(self, index: Any) -> "_Indexer":
        return _Indexer(self.quantized, index)

    def get(self, *, out_sharding: NamedSharding | jax.P | None = None) -> Quantized:
        quantized = self.quantized
        entries = self.index if isinstance(self.index, tuple) else (self.index,)
        if len(entries) >= quantized.ndim or any(each is None or each is ... for each in entries):
            raise IndexError(
                f"A Quantized of shape {quantized.shape} takes at most {quantized.ndim - 1} "
                f"indices, without None or an ellipsis, and got {self.index!r}. For others, index "
                "its dequantize()."
            )
        codes, scale = unpack(quantized)
        block, rows = quantized.block, 1
        if len(entries) == quantized.ndim - 1:
            block, rows = blocks.within_a_row(block), blocks.block_sizes(block, codes.shape)[0]
        sharding = out_sharding or _sharding_of_rows(codes, entries)
        picked = codes.at[entries].get(out_sharding=sharding)
        # The scales are sharded as the values are, except along the axes of a block.
        block_rank = 1 if block == blocks.within_a_row(block) else 2
        places = _places(scale.shape[: len(entries)], codes.shape[: len(entries)], rows)
        picked_rank = picked.ndim - codes.ndim + len(entries)
        places = places.at[entries].get(out_sharding=_leading_sharding(picked, picked_rank))
        picked_scale = scale.at[jnp.unravel_index(places, scale.shape[: len(entries)])].get(
            out_sharding=_leading_sharding(picked, picked.ndim - block_rank)
        )
        return pack(picked, picked_scale, block, quantized.dtype)


def _sharding_of_rows(codes: jax.Array, entries: tuple[Any, ...]) -> NamedSharding | None:
    """The rows that one array picks are sharded as it is, and their own axes as they were."""
    if len(entries) != 1 or not isinstance(entries[0], jax.Array | np.ndarray):
        return None
    index, table = jax.typeof(entries[0]), jax.typeof(codes)
    mesh = explicit.mesh_of([index, table])
    if not mesh.explicit_axes or index.dtype == bool:
        return None
    leading = explicit.spec_of(index)
    taken = set(jax.tree.leaves(leading))
    trailing = [tuple(a for a in axes if a not in taken) for axes in explicit.spec_of(table)[1:]]
    return NamedSharding(mesh, jax.P(*leading, *trailing))


def _places(grid: Shape, shape: Shape, rows: int) -> jax.Array:
    """Where in `grid` each entry of `shape` has its scales. Along the last axis, `rows` share."""
    places = jnp.arange(math.prod(grid)).reshape(grid)
    return jnp.broadcast_to(jnp.take(places, jnp.arange(shape[-1]) // rows, -1, mode="clip"), shape)


def _leading_sharding(array: jax.Array, rank: int) -> NamedSharding | None:
    """The explicit sharding of the first `rank` axes, if the array has any."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*sharding.spec.partitions[:rank])
    return sharding.update(spec=spec) if sharding.mesh.explicit_axes else None


def pack(codes: jax.Array, packed_scale: jax.Array, block: Block, dtype: DTypeLike) -> Quantized:
    codes, packed_scale, static = _tidy(codes, packed_scale, block)
    return Quantized.tree_unflatten((static, jnp.dtype(dtype)), (codes, packed_scale))


def _tidy(codes: jax.Array, scale: jax.Array, block: Block) -> tuple[jax.Array, jax.Array, Any]:
    """Fits the leaves and the block for `vmap` and `scan`, which add or remove leading axes."""
    if scale.shape[:-2] != codes.shape[:-2]:
        scale = _for_each_matrix(scale, codes)
    stacks_as_it_is = codes.ndim > 1 or (codes.ndim == 1 and block == blocks.within_a_row(block))
    return codes, scale, block if stacks_as_it_is else _OfOneVector(block, codes.ndim)


@jax.jit
def _for_each_matrix(scale: jax.Array, codes: jax.Array) -> jax.Array:
    shape = (*codes.shape[:-2], *scale.shape[-2:])
    return jnp.broadcast_to(scale, shape, out_sharding=_leading_sharding(codes, codes.ndim - 2))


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


def fit_scale(scale: Any, block: Block, shape: Shape) -> jax.Array:
    """Gives scales, as a checkpoint stores them, the form that operands have."""
    if not isinstance(scale, jax.Array):
        scale = jnp.asarray(scale) if isinstance(scale, list | tuple) else as_numpy("scale", scale)
    if scale.dtype == E8M0:
        scale = derived_from(_as_bytes(scale), scale)
    elif scale.dtype not in (*KERNEL_FLOATS, jnp.uint8):
        if not jnp.isdtype(scale.dtype, ("real floating", "signed integer")):
            raise TypeError(f"scale is {scale.dtype}; use a float dtype, or uint8 for e8m0.")
        scale = scale.astype(jnp.float32)
    expected = blocks.scale_shape(block, shape)
    whole_axes = {"tensor": (-2, -1), "row": (-1,), "column": (-2,)}.get(block, ())  # type: ignore[arg-type]
    without_whole = tuple(
        expected[axis] for axis in range(-len(shape), 0) if axis not in whole_axes
    )
    if scale.size == 1 and (block == "tensor" or math.prod(expected) == 1):
        scale = scale.reshape((1,) * len(shape))
    elif scale.shape == without_whole:
        scale = scale.reshape(expected)
    return _check_grid(jnp.asarray(scale), block, shape)


def _check_grid(scale: jax.Array, block: Block, shape: Shape) -> jax.Array:
    expected = blocks.scale_shape(block, shape)
    fits = len(expected) == scale.ndim and scale.shape[-2:] == expected[-2:]
    if not fits or any(
        size not in (1, full) for size, full in zip(scale.shape, expected, strict=True)
    ):
        raise ValueError(
            f"scale has shape {scale.shape}, but values of shape {shape} with block={block!r} "
            f"need the shape {expected}. Check the block, and that no index splits one."
        )
    return scale


def _as_bytes(array: Any) -> jax.Array:
    if isinstance(array, np.ndarray):
        return jnp.asarray(array.view(np.uint8))
    return lax.bitcast_convert_type(array, jnp.uint8)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(quantized: Quantized, dtype: DType) -> jax.Array:
    rank = max(2, quantized.ndim)
    operands = dequantize.Operands._make(with_rank(leaf, rank) for leaf in unpack(quantized))
    options = dequantize.Options(
        quantized.block, quantized.dtype, jax.dtypes.canonicalize_dtype(dtype)
    )
    return dequantize.dequantize_p(operands, options, None)[0].reshape(quantized.shape)


def _serialize(static: tuple[Block | _OfOneVector, DType]) -> bytes:
    block, dtype = static
    fields = dataclasses.asdict(block) if isinstance(block, _OfOneVector) else {"block": block}
    return json.dumps(fields | {"dtype": dtype.name}).encode()


def _deserialize(text: bytes) -> tuple[Block | _OfOneVector, DType]:
    fields = json.loads(text)
    block = blocks.check_block(fields["block"])
    return _OfOneVector(block, fields["rank"]) if "rank" in fields else block, jnp.dtype(
        fields["dtype"]
    )


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxops.Quantized",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)
