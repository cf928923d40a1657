"""gemv in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import fp8
from jaxops._core.dtypes import DType, arithmetic_dtype, widen
from jaxops._core.quantized import dequantize
from jaxops._core.shapes import ceil_div
from jaxops._ops.gemv import math
from jaxops._ops.gemv.batches import vector_count
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

# The most elements of an fp8 matrix that are widened at once.
_TILE_ELEMENTS = 2**22


def gemv(operands: Operands, options: Options) -> list[jax.Array]:
    dtype = arithmetic_dtype(options.out_dtype, *(a.dtype for a in jax.tree.leaves(operands)))
    extras = jax.tree.map(
        lambda each: widen(each, dtype), (operands.y, operands.alpha, operands.beta)
    )
    a, scale = jax.tree.map(lambda stack: pick(stack, operands.index), (operands.a, operands.scale))
    a, x = a.conj() if options.conjugate else a, operands.x
    vectors = vector_count(Operands(a, x, scale=scale))
    if a.dtype.itemsize == 1 and vectors > MOST_VECTORS and a.size > _TILE_ELEMENTS:
        product = _in_tiles(a, scale, x, options, dtype)
    else:
        # A dot of these would first widen the whole matrix in memory.
        widens = a.dtype != dtype and (vectors == 1 or a.dtype != x.dtype)
        multiply = _multiply_and_sum if widens and vectors <= MOST_VECTORS else _dot
        product = multiply(_value(a, scale, options.block, options, dtype), x, options, dtype)
    return [math.combine(product, *extras).astype(options.out_dtype)]


def pick(stack: jax.Array, index: jax.Array | None) -> jax.Array:
    if index is None:
        return stack
    position = math.position_in_stack(index, stack.shape[-3])[..., None, None]
    return jnp.take_along_axis(stack, position, axis=-3, mode="promise_in_bounds").squeeze(-3)


def _value(
    a: jax.Array, scale: jax.Array | None, block: fp8.Block, options: Options, dtype: DType
) -> jax.Array:
    if scale is None or options.code_type is None:
        return a
    return dequantize(a, scale, block, options.code_type, dtype)


def _multiply_and_sum(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    terms = widen(a, dtype) * jnp.expand_dims(widen(x, dtype), -1 if options.transpose else -2)
    return jnp.sum(terms, axis=-2 if options.transpose else -1)


def _dot(a: jax.Array, x: jax.Array, options: Options, dtype: DType) -> jax.Array:
    if a.dtype != x.dtype:
        a, x = widen(a, dtype), widen(x, dtype)
    # With the matrix first, XLA would transpose it on a CPU, which takes 18 times as long.
    spelling = ("...k,...ko->...o", x, a) if options.transpose else ("...ok,...k->...o", a, x)
    return jnp.einsum(*spelling, precision=lax.Precision.HIGHEST, preferred_element_type=dtype)


def _in_tiles(
    a: jax.Array, scale: jax.Array | None, x: jax.Array, options: Options, dtype: DType
) -> jax.Array:
    """A matrix product that widens one tile of outputs at a time. The last tile steps back."""
    axis = -1 if options.transpose else -2
    outputs = a.shape[axis]
    size = max(1, _TILE_ELEMENTS * outputs // a.size)
    rows, columns = fp8.block_sizes(options.block, a.shape)

    def tile(start: jax.Array) -> jax.Array:
        blocks = (start + jnp.arange(size, dtype=start.dtype)) // (rows, columns)[axis]
        own_scale = None if scale is None else jnp.take(scale, blocks, axis, mode="clip")
        block = (rows, 1) if options.transpose else (1, columns)
        part = lax.dynamic_slice_in_dim(a, start, size, axis)
        return _dot(_value(part, own_scale, block, options, dtype), x, options, dtype)

    starts = jnp.minimum(jnp.arange(ceil_div(outputs, size)) * size, outputs - size)
    tiles = jnp.moveaxis(lax.map(tile, starts), 0, -2)
    whole = tiles[..., :-1, :].reshape(*tiles.shape[:-2], -1)
    return jnp.concatenate([whole, tiles[..., -1, whole.shape[-1] - outputs :]], axis=-1)
