"""Loads an fp8 matrix and its scales from a safetensors file, as DeepSeek and Qwen store them.

python examples/load_fp8.py --file model.safetensors --tensor model.layers.0.mlp.up_proj.weight

Without --file, it writes a small checkpoint and reads that.
"""

import pathlib

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl import app, flags, logging

import jaxops

_FILE = flags.DEFINE_string("file", None, "A safetensors file.")
_TENSOR = flags.DEFINE_string("tensor", "weight", "The matrix. Its scales add _scale_inv.")
_BLOCK = (128, 128)
_DTYPES = {"F8_E4M3": jnp.float8_e4m3fn, "BF16": jnp.bfloat16, "F32": jnp.float32}


def load(checkpoint: bytes, name: str) -> jaxops.Quantized:
    # safetensors.numpy.load knows no fp8, so the bytes get their dtype here.
    tensors = dict(safetensors.deserialize(checkpoint))
    names = [name, f"{name}_scale_inv"]
    if missing := [each for each in names if tensors.get(each, {}).get("dtype") not in _DTYPES]:
        raise app.UsageError(f"The file has no {missing[0]} in one of {list(_DTYPES)}.")
    values, scale = (
        np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for tensor in map(tensors.__getitem__, names)
    )
    return jaxops.Quantized(values, scale, _BLOCK)


def save(matrix: jaxops.Quantized, name: str) -> bytes:
    tensors = {name: np.asarray(matrix.values), f"{name}_scale_inv": np.asarray(matrix.scale)}
    return bytes(safetensors.numpy.save(tensors))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if _FILE.value:
        checkpoint = pathlib.Path(_FILE.value).read_bytes()
    else:
        ramp = jnp.linspace(0, 1, 200 * 256).reshape(200, 256)
        checkpoint = save(jaxops.quantize(ramp, jaxops.Fp8(block=_BLOCK)), _TENSOR.value)
    matrix = load(checkpoint, _TENSOR.value)
    print(f"{matrix.dtype} {matrix.shape}, with {matrix.scale.shape} scales")
    print("the last row sums:", jaxops.gemv(matrix, jnp.ones(matrix.shape[-1]))[-3:])


if __name__ == "__main__":
    app.run(main)
