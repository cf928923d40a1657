"""Mosaic GPU, as the supported JAX versions spell it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops._core.dtypes import narrow


def store(ref: jax.Ref, value: jax.Array) -> None:
    """JAX 0.12 refuses a narrow plain store, and 0.11 has no `plgpu.store`."""
    value = narrow(value, ref.dtype)
    if value.size == 1:
        ref[(0,) * len(ref.shape)] = _as_scalar(value)
    elif hasattr(plgpu, "store"):
        plgpu.store(ref.at[...], value, optimized=False)
    else:
        ref[...] = value


def _as_scalar(value: jax.Array) -> jax.Array:
    """Mosaic stores a lone element only from a scalar, and reduces no 8-bit dtype."""
    bits_dtype = jnp.dtype(f"uint{8 * value.dtype.itemsize}")
    bits = lax.bitcast_convert_type(value, bits_dtype).astype(jnp.uint32)
    while bits.ndim:
        bits = bits.max(axis=0)
    return lax.bitcast_convert_type(bits.astype(bits_dtype), value.dtype)


def input_ref_type() -> plgpu.RefType:
    """JAX 0.12 lets `inline_mgpu` take a kernel's input only with a promise not to write to it."""
    promise: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**promise)
