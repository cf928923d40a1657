"""Turns a `Quantized` matrix or vector into operands of the gemv primitive."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, conversions
from jaxops._core.choice import Implementation
from jaxops._core.dtypes import FP8S, DType
from jaxops._core.fp8 import unpack_scale
from jaxops._core.gradient_guard import derived_from
from jaxops._core.quantized import Quantized, unpack
from jaxops._core.shapes import with_rank
from jaxops._core.sharding import explicit
from jaxops._ops.gemv import math
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.gemv.stacks import call_primitive


def multiply(
    operands: Operands, options: Options, implementation: Implementation | None
) -> jax.Array:
    """The primitive sees the matrix as it is stored, so the vectors are made to fit that."""
    leaves, storage = unpack(operands.a)
    block, transpose = storage.block(operands.a.ndim), options.transpose != storage.transposed
    options = dataclasses.replace(
        options, transpose=transpose, code_type=storage.dtype, block=block
    )
    if storage.scale_dtype.itemsize == 1:
        options = dataclasses.replace(options, scale_type=storage.scale_dtype)
    scale, zero_point, tensor_scale = leaves.scale, leaves.zero_point, leaves.tensor_scale
    if tensor_scale is not None and storage.dtype in FP8S:
        # No checkpoint has both, so the fp8 kernels take one scale.
        shape = storage.shape(leaves.words)
        if tensor_scale.shape[-2] > 1:
            block_rows, block_columns = blocks.block_sizes(block, shape)
            scale = blocks.take_scales(scale, {-2: jnp.arange(shape[-2]) // block_rows})
            options = dataclasses.replace(options, block=(1, block_columns))
        scale, tensor_scale = unpack_scale(scale) * tensor_scale, None

    along_columns = "y" if transpose else "x"
    vectors, order = getattr(operands, along_columns), leaves.column_order
    if order is not None:
        order = order[..., 0, :]
        if operands.index is not None:
            order = order[math.position_in_stack(operands.index, len(order))]
        vectors = None if vectors is None else conversions.permute(vectors, order)
    if storage.padding:
        width = options.matrix_shape(leaves.words)[-1]
        vectors = jax.tree.map(lambda each: _pad(each, width), vectors)
        grid_width = blocks.scale_shape(block, (1, width))[-1]
        scale, zero_point = jax.tree.map(lambda each: _pad(each, grid_width), (scale, zero_point))

    stored = operands._replace(
        a=leaves.words, scale=scale, zero_point=zero_point, tensor_scale=tensor_scale
    )
    result = call_primitive(stored._replace(**{along_columns: vectors}), options, implementation)
    if transpose and storage.padding:
        result = explicit.gather_last_axis(result)[..., : -storage.padding]
    if transpose and order is not None:
        result = conversions.permute(result, jnp.argsort(order))
    return result if leaves.gradient_guard is None else derived_from(result, leaves.gradient_guard)


def _pad(array: jax.Array, width: int) -> jax.Array:
    padding = [*[(0, 0)] * (array.ndim - 1), (0, width - array.shape[-1])]
    return jnp.pad(explicit.gather_last_axis(array), padding)


def widen_vectors(x: Any, alpha: Any, a_dtype: DType, wide: DType) -> tuple[jax.Array, Any]:
    """Gives fp8 vectors a dtype that the tensor cores take. A vector's scale joins alpha."""
    dtype = jnp.float16 if a_dtype == jnp.float16 else jnp.bfloat16
    if not isinstance(x, Quantized):
        return x.astype(dtype), alpha
    if x.dtype not in FP8S or x.block not in ("tensor", "row") or x.tensor_scale is not None:
        return x.dequantize(), alpha
    leaves, storage = unpack(x)
    values = x.values.astype(dtype)
    scale = unpack_scale(leaves.scale.mT if storage.transposed else leaves.scale)
    if dtype == jnp.bfloat16:
        # The codes alone could make the sums overflow, so they take the scale's power of two.
        # Within these limits, bfloat16 holds every code times that power.
        exponent = (lax.bitcast_convert_type(scale, jnp.int32) >> 23) & 0xFF
        power = lax.bitcast_convert_type(jnp.clip(exponent, 18, 238) << 23, jnp.float32)
        values, scale = values * power.astype(dtype), scale / power
    rank = scale.ndim if alpha is None else max(scale.ndim, alpha.ndim)
    alpha = None if alpha is None else with_rank(alpha, rank)
    return values, math.scale(alpha, with_rank(scale.astype(wide), rank))
