"""Goes between a `Quantized`'s leaves and arrays with an entry for each element."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import blocks, dequantize
from jaxops._core.dtypes import DType
from jaxops._core.formats import Format
from jaxops._core.gradient_guard import derived_from
from jaxops._core.shapes import with_rank
from jaxops._core.sharding import explicit
from jaxops._core.storage import Leaves, Storage, check_leaves


def pack_words(codes: Any, weights: Format) -> jax.Array:
    """NumPy's codes are packed on the host, so that only the words reach the device."""
    if weights.per_word > 1 and codes.ndim == 0:
        raise ValueError(f"{weights.dtype} values are packed along an axis, and a scalar has none.")
    if weights.per_word == 1 or not isinstance(codes, jax.Array):
        return jnp.asarray(weights.pack(codes))
    return _pack_words(codes, weights)


@functools.partial(jax.jit, static_argnums=1)
def _pack_words(codes: jax.Array, weights: Format) -> jax.Array:
    splits = codes.shape[-1] % (weights.per_word * explicit.shard_count(codes, -1)) == 0
    return weights.pack(codes if splits else explicit.gather_last_axis(codes))


@functools.partial(jax.jit, static_argnums=1)
def values(leaves: Leaves, storage: Storage) -> jax.Array:
    leaves = check_leaves(leaves, storage)
    plain = storage.format.to_values(as_seen(_codes(leaves, storage), leaves, storage))
    return guarded(plain, leaves)


@functools.partial(jax.jit, static_argnums=(1, 2))
def dequantized(leaves: Leaves, storage: Storage, dtype: DType) -> jax.Array:
    leaves = check_leaves(leaves, storage)
    codes, rank = _codes(leaves, storage), leaves.words.ndim
    operands = dequantize.Operands(codes, leaves.scale, leaves.zero_point, leaves.tensor_scale)
    operands = jax.tree.map(lambda each: with_rank(each, max(2, rank)), operands)
    options = dequantize.Options(storage.block(rank), storage.dtype, storage.scale_dtype, dtype)
    (result,) = dequantize.dequantize_p(jax.lax.stop_gradient(operands), options, None)
    return guarded(as_seen(result.reshape(codes.shape), leaves, storage), leaves)


def grid_as_seen(grid: jax.Array, leaves: Leaves, storage: Storage) -> jax.Array:
    """With a column order, a block's elements are no neighbours, so each gets an entry."""
    if leaves.column_order is not None:
        shape = storage.shape(leaves.words)
        grid = jnp.broadcast_to(blocks.spread_scale(grid, storage.block(len(shape)), shape), shape)
    return as_seen(grid, leaves, storage)


def as_seen(stored: jax.Array, leaves: Leaves, storage: Storage) -> jax.Array:
    if leaves.column_order is not None:
        stored = permute(stored, jnp.argsort(explicit.gather_last_axis(leaves.column_order)))
    return stored.mT if storage.transposed else stored


def permute(array: jax.Array, order: jax.Array) -> jax.Array:
    """`array[..., order]`, where the leading axes broadcast."""
    rank = max(array.ndim, order.ndim)
    array, order = (with_rank(explicit.gather_last_axis(each), rank) for each in (array, order))
    sharding = jax.typeof(jnp.zeros_like(array, bool) & jnp.zeros_like(order, bool)).sharding
    take = functools.partial(jnp.take_along_axis, axis=-1, mode="clip")
    return explicit.partitioned_by_xla(take, sharding.mesh, sharding.spec)(array, order)


def guarded(result: jax.Array, leaves: Leaves) -> jax.Array:
    """Refuses derivatives with respect to the leaves. Integers never have any."""
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result
    return derived_from(result, (leaves.scale, leaves.tensor_scale, leaves.gradient_guard))


def _codes(leaves: Leaves, storage: Storage) -> jax.Array:
    codes = storage.format.unpack(leaves.words)
    return explicit.gather_last_axis(codes)[..., : -storage.padding] if storage.padding else codes
