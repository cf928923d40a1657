"""An array of narrow values with their scales."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import blocks, conversions, leaf_sharding
from jaxops._core.blocks import Block
from jaxops._core.dtypes import E8M0, DType, as_numpy, check_dtype
from jaxops._core.formats import FORMATS
from jaxops._core.gradient_guard import derived_from
from jaxops._core.indexing import index_leaves
from jaxops._core.shapes import Shape
from jaxops._core.sharding import explicit
from jaxops._core.storage import (
    Leaves,
    Storage,
    check_leaves,
    fit_scale,
    fit_tensor_scale,
    fit_zero_point,
)


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """An array whose value is `(values - zero_point) * scale * tensor_scale`. It is a pytree.

    Args:
      values: An array of fp8, int8, uint8, int4, uint4 or float4_e2m1fn.
      scale: One entry for each block, with the rank of `values`. As in checkpoints it may also be
        a scalar for "tensor", a vector for "row" or "column", or uint8 for e8m0.
      block: "tensor", "row", "column", or the sizes along the last two axes.
      zero_point: For integer values, integers that are shaped like `scale`, or a scalar.
      tensor_scale: A scalar, or one for each matrix or row.

    Example:
      >>> values = jnp.array([[1, 2], [3, 4]], jnp.uint4)
      >>> print(jaxops.Quantized(values, [10.0, 100.0], "row", zero_point=1).dequantize())
      [[  0.  10.]
       [200. 300.]]
    """

    __slots__ = ("_leaves", "_storage")
    _leaves: Leaves
    _storage: Storage
    # NumPy then leaves `x @ q` to this class.
    __array_priority__ = 100

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        block: Block,
        *,
        zero_point: ArrayLike | None = None,
        tensor_scale: ArrayLike | None = None,
    ) -> None:
        values = values if isinstance(values, jax.Array) else as_numpy("values", values)
        weights = FORMATS[check_dtype("the dtype of values", values.dtype, tuple(FORMATS))]
        block, shape = blocks.check_block(block), values.shape
        grid, scale_dtype = fit_scale(scale, block, shape, weights)
        leaves = Leaves(
            conversions.pack_words(weights.to_codes(values), weights),
            grid,
            None if zero_point is None else fit_zero_point(zero_point, grid, block, shape, weights),
            None if tensor_scale is None else fit_tensor_scale(tensor_scale, shape),
        )
        sources = [values, scale] if scale_dtype.itemsize == 1 else [values]
        traced = [each for each in sources if isinstance(each, jax.core.Tracer)]
        built = assemble(leaves, weights.dtype, scale_dtype, block, shape, traced)
        self._leaves, self._storage = built._leaves, built._storage

    @property
    def values(self) -> jax.Array:
        return conversions.values(self._leaves, self._storage)

    @property
    def scale(self) -> jax.Array:
        leaves, storage = unpack(self)
        scale = conversions.grid_as_seen(leaves.scale, leaves, storage)
        if scale.dtype != jnp.uint8:
            return scale
        return conversions.guarded(
            lax.bitcast_convert_type(scale, self._storage.scale_dtype), self._leaves
        )

    @property
    def zero_point(self) -> jax.Array | None:
        grid = self._leaves.zero_point
        return None if grid is None else conversions.grid_as_seen(grid, self._leaves, self._storage)

    @property
    def tensor_scale(self) -> jax.Array | None:
        grid = self._leaves.tensor_scale
        return grid.mT if grid is not None and self._storage.transposed else grid

    @property
    def block(self) -> Block:
        """With the activation order of some checkpoints it is (1, 1), as `scale` then shows."""
        if self._leaves.column_order is not None:
            return (1, 1)
        block = self._storage.block(self.ndim)
        return blocks.transposed(block) if self._storage.transposed else block

    @property
    def dtype(self) -> DType:
        return self._storage.dtype

    @property
    def shape(self) -> Shape:
        shape = self._storage.shape(self._leaves.words)
        return (*shape[:-2], *shape[:-3:-1]) if self._storage.transposed else shape

    @property
    def ndim(self) -> int:
        return len(self._leaves.words.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of all that it stores, scales included."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._leaves))

    @property
    def T(self) -> "Quantized":
        """The transpose, without a copy."""
        if self.ndim > 2:
            raise ValueError(
                f"A Quantized of shape {self.shape} swaps only its last axes: use .mT."
            )
        return self.mT if self.ndim == 2 else self

    @property
    def mT(self) -> "Quantized":
        """The transpose of each matrix, without a copy."""
        if self.ndim < 2:
            raise ValueError(f".mT needs two axes, and this Quantized has shape {self.shape}.")
        flipped = dataclasses.replace(self._storage, transposed=not self._storage.transposed)
        return _wrap(self._leaves, flipped)

    @property
    def at(self) -> "_Indexer":
        """`q.at[index].get(out_sharding=...)` is `q[index]`, with a sharding for the result."""
        return _Indexer(self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The value, computed in float32 or wider and rounded to `dtype`."""
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return conversions.dequantized(self._leaves, self._storage, dtype)

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """The same as `dequantize`."""
        return self.dequantize(dtype)

    def shardings(self, sharding: NamedSharding | jax.P) -> "Quantized":
        """The sharding of each leaf, for values that are to have `sharding`.

        Pass the result to `jax.device_put`, `jit` or `shard_map`, in the place of one sharding.
        The scales are split with the values, except along an axis where shards would cut a block.
        A `PartitionSpec` needs a `jax.set_mesh` around the call.
        """
        return _wrap(leaf_sharding.shardings(self._leaves, self._storage, sharding), self._storage)

    def __matmul__(self, other: Any) -> jax.Array:
        # gemv takes a Quantized, so its module imports this one.
        from jaxops._ops.gemv.matmul import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        from jaxops._ops.gemv.matmul import matmul

        return matmul(other, self)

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
        if not hasattr(self._leaves.words, "shape"):
            return (
                f"Quantized({dict(zip(self._storage.keys, self.tree_flatten()[0], strict=True))})"
            )
        return f"Quantized({self.dtype}, shape={self.shape}, block={self.block!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"storage": self._storage.to_json(), "leaves": list(self.tree_flatten()[0])}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            built = self.tree_unflatten(Storage.from_json(state["storage"]), state["leaves"])
        else:
            # Version 0.1.0 pickled its slots.
            slots = state[1]
            leaves = Leaves(slots["_codes"], slots["_packed_scale"])
            scale_dtype = E8M0 if leaves.scale.dtype == jnp.uint8 else leaves.scale.dtype
            shape = leaves.words.shape
            built = assemble(leaves, slots["_dtype"], scale_dtype, slots["_block"], shape)
        self._leaves, self._storage = built._leaves, built._storage

    def tree_flatten(self) -> tuple[list[Any], Storage]:
        return [getattr(self._leaves, name) for name in self._storage.leaf_names], self._storage

    def tree_flatten_with_keys(self) -> tuple[Any, Storage]:
        keys = map(jax.tree_util.GetAttrKey, self._storage.keys)
        return list(zip(keys, self.tree_flatten()[0], strict=True)), self._storage

    @classmethod
    def tree_unflatten(cls, storage: Storage, leaves: Any) -> "Quantized":
        return _wrap(Leaves(**dict(zip(storage.leaf_names, leaves, strict=True))), storage)


@dataclasses.dataclass(frozen=True)
class _Indexer:
    quantized: Quantized
    index: Any = None

    def __getitem__(self, index: Any) -> "_Indexer":
        return _Indexer(self.quantized, index)

    def get(self, *, out_sharding: NamedSharding | jax.P | None = None) -> Quantized:
        q = self.quantized
        entries = self.index if isinstance(self.index, tuple) else (self.index,)
        if len(entries) >= q.ndim or any(each is None or each is ... for each in entries):
            raise IndexError(
                f"A Quantized of shape {q.shape} takes at most {q.ndim - 1} indices, without None "
                f"or an ellipsis, and got {self.index!r}. For others, index its dequantize()."
            )
        if not entries:
            return q
        if len(entries) == q.ndim - 1 and (
            q._storage.transposed or q._leaves.column_order is not None
        ):
            # Its rows do not lie in memory as rows.
            q = Quantized(
                q.values, q.scale, q.block, zero_point=q.zero_point, tensor_scale=q.tensor_scale
            )
        leaves, storage = unpack(q)
        leaves, block = index_leaves(leaves, storage.block(q.ndim), entries, out_sharding)
        shape = storage.shape(leaves.words)
        picked = assemble(leaves, storage.dtype, storage.scale_dtype, block, shape)
        return picked.mT if storage.transposed else picked


def assemble(
    leaves: Leaves,
    dtype: DTypeLike,
    scale_dtype: DTypeLike,
    block: Block,
    shape: Shape,
    sources: Any = (),
) -> Quantized:
    """A `Quantized` of this stored shape, which refuses derivatives with respect to `sources`."""
    floats = [name for name, leaf in leaves._asdict().items() if _is_float(leaf)]
    if not floats:
        guard = jnp.zeros_like(leaves.scale, jnp.bfloat16).sum(-1 if shape else (), keepdims=True)
        leaves, floats = leaves._replace(gradient_guard=guard), ["gradient_guard"]
    if jax.tree.leaves(sources):
        leaves = leaves._replace(**{floats[0]: derived_from(getattr(leaves, floats[0]), sources)})
    # `vmap` and `scan` need the leading axes in every leaf.
    leaves = jax.tree.map(
        lambda leaf: (
            leaf if leaf.shape[:-2] == shape[:-2] else _for_each_matrix(leaf, leaves.words)
        ),
        leaves,
    )
    stacks_as_it_is = len(shape) > 1 or (len(shape) == 1 and block == blocks.within_a_row(block))
    storage = Storage(
        jnp.dtype(dtype),
        jnp.dtype(scale_dtype),
        block,
        tuple(name for name, leaf in leaves._asdict().items() if leaf is not None),
        padding=-shape[-1] % FORMATS[jnp.dtype(dtype)].per_word if shape else 0,
        given_rank=None if stacks_as_it_is else len(shape),
    )
    return _wrap(leaves, storage)


def unpack(quantized: Quantized) -> tuple[Leaves, Storage]:
    return check_leaves(quantized._leaves, quantized._storage), quantized._storage


def as_plain(value: Any) -> Any:
    return value.dequantize() if isinstance(value, Quantized) else value


def with_column_order(quantized: Quantized, order: ArrayLike) -> Quantized:
    """The matrices whose column `order[..., j]` is column `j` of `quantized`."""
    (leaves, storage), shape = unpack(quantized), quantized.shape
    order = as_numpy("order", order)
    is_permutation = (
        order.shape[-1:] == shape[-1:] and (np.sort(order) == np.arange(shape[-1])).all()
    )
    if (
        len(shape) < 2
        or storage.transposed
        or leaves.column_order is not None
        or not is_permutation
    ):
        raise ValueError(f"order must be a permutation of the stored columns of shape {shape}.")
    order = np.broadcast_to(order, (*shape[:-2], shape[-1]))[..., None, :]
    leaves = leaves._replace(column_order=jnp.asarray(order, jnp.int32))
    return assemble(leaves, storage.dtype, storage.scale_dtype, quantized.block, shape)


def as_stored(quantized: Quantized) -> tuple[Quantized, jax.Array | None, bool]:
    """The matrices as they lie in memory, their column order, and whether they are transposed."""
    leaves, storage = unpack(quantized)
    shape, order = storage.shape(leaves.words), leaves.column_order
    plain = assemble(
        leaves._replace(column_order=None),
        storage.dtype,
        storage.scale_dtype,
        storage.block(len(shape)),
        shape,
    )
    return plain, None if order is None else order[..., 0, :], storage.transposed


def _is_float(leaf: jax.Array | None) -> bool:
    return leaf is not None and jnp.issubdtype(leaf.dtype, jnp.floating)


@jax.jit
def _for_each_matrix(grid: jax.Array, words: jax.Array) -> jax.Array:
    shape = (*words.shape[:-2], *grid.shape[-2:])
    return jnp.broadcast_to(grid, shape, out_sharding=explicit.leading(words, words.ndim - 2))


def _wrap(leaves: Leaves, storage: Storage) -> Quantized:
    quantized = object.__new__(Quantized)
    quantized._leaves, quantized._storage = leaves, storage
    return quantized


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxops.Quantized",
    serialize_auxdata=Storage.to_json,
    deserialize_auxdata=Storage.from_json,
)
