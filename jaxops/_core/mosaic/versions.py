"""Mosaic GPU, as the supported JAX versions spell it."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu


def store(ref: Any, value: jax.Array) -> None:
    """JAX 0.12 refuses a narrow plain store, and 0.11 has no `plgpu.store`."""
    if value.size == 1:
        # Mosaic stores a lone element only from a scalar.
        while value.ndim:
            value = value.max(axis=0)
        ref[(0,) * len(ref.shape)] = value.astype(ref.dtype)
    elif hasattr(plgpu, "store"):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)
