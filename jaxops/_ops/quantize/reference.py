"""Quantisation in `jax.numpy`. It gives the kernels' bits on every device."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, fp8, subnormals
from jaxops._core.dtypes import arithmetic_dtype, widen
from jaxops._core.fp8 import Fp8
from jaxops._ops.quantize.signature import Operands, Options


def quantize(operands: Operands, options: Options) -> list[jax.Array]:
    x, given = operands
    scale = find_scale(x, options) if given is None else given
    wide = widen(x, arithmetic_dtype(x.dtype))

    def spread(scale: jax.Array) -> jax.Array:
        return blocks.spread_scale(scale, options.recipe.block, x.shape)

    def divide(scale: jax.Array) -> jax.Array:
        return (wide / spread(scale.astype(wide.dtype))).astype(jnp.float32)

    def divide_on_cpu(scale: jax.Array) -> jax.Array:
        is_tiny, scale = subnormals.magnify_tiny(scale)
        magnified = jnp.where(spread(is_tiny), subnormals.magnify(wide), wide)
        return (magnified / spread(scale.astype(wide.dtype))).astype(jnp.float32)

    def divide_on_gpu(scale: jax.Array) -> jax.Array:
        # There XLA's float32 division is not correctly rounded.
        with jax.enable_x64(True):
            quotient = wide.astype(jnp.float64) / spread(scale.astype(jnp.float64))
            return quotient.astype(jnp.float32)

    quotient = lax.platform_dependent(
        fp8.unpack_scale(scale), cpu=divide_on_cpu, cuda=divide_on_gpu, default=divide
    )
    codes = fp8.encode(quotient, options.recipe.dtype)
    return [codes, scale] if given is None else [codes]


def find_scale(x: jax.Array, options: Options) -> jax.Array:
    """The packed scales."""
    return scale_of(largest_bits(x, options), options.recipe)


def largest_bits(x: jax.Array, options: Options) -> jax.Array:
    """Each block's largest finite absolute value, as the bits of a float32."""
    wide, block = widen(x, arithmetic_dtype(x.dtype)), options.recipe.block
    if wide.dtype != jnp.float32:
        limit = float(jnp.finfo(jnp.float32).max)
        wide = jnp.where(jnp.isfinite(wide), jnp.clip(wide, -limit, limit), 0).astype(jnp.float32)
    bits = jnp.where(jnp.isfinite(wide), subnormals.magnitude_bits(wide), 0)
    if block == "tensor":
        return jnp.max(bits, tuple(range(-options.core_rank, 0)), keepdims=True, initial=0)
    *batch, rows, columns = blocks.scale_shape(block, x.shape)
    height, width = blocks.block_sizes(block, x.shape)
    ragged = [(0, rows * height - x.shape[-2]), (0, columns * width - x.shape[-1])]
    padded = jnp.pad(bits, [(0, 0)] * len(batch) + ragged)
    return padded.reshape(*batch, rows, height, columns, width).max((-3, -1), initial=0)


def scale_of(bits: jax.Array, recipe: Fp8) -> jax.Array:
    """The packed scales for `largest_bits`."""
    largest = lax.bitcast_convert_type(bits, jnp.float32)
    return fp8.pack_scale(fp8.scale_for(largest, recipe), recipe)
