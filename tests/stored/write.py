"""Writes what a release stores, for later versions to open. Run it with that release installed:

python tests/stored/write.py tests/stored/0.1.0
"""

import pathlib
import pickle
import sys

import numpy as np
import orbax.checkpoint as ocp

import jaxops

RECIPES = {
    "by_row": ((4, 8), jaxops.Fp8()),
    "e5m2_blocks": ((5, 8), jaxops.Fp8("float8_e5m2", (2, 4))),
    "mxfp8": ((2, 64), jaxops.Fp8(block=(1, 32), scale_dtype="float8_e8m0fnu")),
    "stack": ((3, 2, 8), jaxops.Fp8("float8_e4m3fnuz", "tensor")),
    "vector": ((8,), jaxops.Fp8(block="column")),
}

if __name__ == "__main__":
    folder, rng = pathlib.Path(sys.argv[1]).resolve(), np.random.default_rng(0)
    folder.mkdir()
    weights = {
        name: jaxops.quantize(rng.standard_normal(shape), recipe)
        for name, (shape, recipe) in RECIPES.items()
    }
    np.savez(folder / "values.npz", **{name: q.dequantize() for name, q in weights.items()})
    (folder / "weights.pickle").write_bytes(pickle.dumps(weights))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(folder / "orbax", {"weights": weights, "step": np.int32(7)})
