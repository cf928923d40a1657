"""The formats that `--weights` names."""

from typing import Any

import jax.numpy as jnp

import jaxops

RECIPES: dict[str, Any] = {
    "f32": None,
    "bf16": None,
    "fp8": jaxops.Fp8(block=(128, 128)),
    "int8": jaxops.Int8(),
    "int4": jaxops.Int4(block=(1, 128)),
    "int4-32": jaxops.Int4(block=(1, 32)),
    "mxfp4": jaxops.Mxfp4(),
    "nvfp4": jaxops.Nvfp4(),
}


def float_dtype(weights: str) -> Any:
    """The dtype of the activations, and of the tensors that are not quantised."""
    return jnp.float32 if weights == "f32" else jnp.bfloat16


def cast(tensors: dict[str, Any], weights: str) -> dict[str, Any]:
    """The tensors in `float_dtype(weights)`, except those that are quantised already."""
    return {
        name: each if isinstance(each, jaxops.Quantized) else each.astype(float_dtype(weights))
        for name, each in tensors.items()
    }
