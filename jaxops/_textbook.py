"""The ops as people write them in plain JAX: the peers of the self-check and the benchmarks."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.quantized import Quantized


def rms_norm(x: jax.Array, weight: jax.Array, axis: Any = -1, eps: float = 1e-6) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse_rms = jax.lax.rsqrt(jnp.mean(wide * wide, axis, keepdims=True) + eps)
    return (wide * inverse_rms * weight.astype(jnp.float32)).astype(x.dtype)


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, axis: Any = -1, out_dtype: Any = None
) -> Any:
    """`out_dtype` is None or a recipe by row."""
    total = x + residual
    if out_dtype is None:
        return rms_norm(total, weight, axis), total
    return quantize(rms_norm(total.astype(jnp.float32), weight, axis), out_dtype.dtype), total


def quantize(x: jax.Array, dtype: Any = jnp.float8_e4m3fn) -> Quantized:
    scale = jnp.max(jnp.abs(x), -1, keepdims=True).astype(jnp.float32) / float(jnp.finfo(dtype).max)
    return Quantized((x / scale).astype(dtype), scale, "row")
