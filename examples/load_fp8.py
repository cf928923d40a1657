"""Loads an fp8 matrix and its scales from a safetensors file, as DeepSeek and Qwen store them.

python examples/load_fp8.py --file model.safetensors --tensor model.layers.0.mlp.up_proj.weight

Without --file, it writes a small checkpoint and reads that.
"""

import pathlib
import tempfile

import jax.numpy as jnp
from absl import app, flags, logging

import jaxops

_FILE = flags.DEFINE_string("file", None, "A safetensors file, or a model's folder.")
_TENSOR = flags.DEFINE_string("tensor", "weight", "The matrix. Its scales add _scale_inv.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        path = _FILE.value or pathlib.Path(folder, "model.safetensors")
        if not _FILE.value:
            ramp = jnp.linspace(0, 1, 200 * 256).reshape(200, 256)
            small = jaxops.quantize(ramp, jaxops.Fp8(block=(128, 128)))
            jaxops.save_safetensors(path, {_TENSOR.value: small})
        matrix = jaxops.load_safetensors(path, prefix=_TENSOR.value).get(_TENSOR.value)
    if not isinstance(matrix, jaxops.Quantized):
        raise app.UsageError(f"The checkpoint has no quantised {_TENSOR.value}.")
    print(f"{matrix.dtype} {matrix.shape}, with {matrix.scale.shape} scales")
    print("the last row sums:", jaxops.gemv(matrix, jnp.ones(matrix.shape[-1]))[-3:])


if __name__ == "__main__":
    app.run(main)
