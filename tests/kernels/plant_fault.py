"""A kernel that writes past the end of its result, which compute-sanitizer must report."""

import jax
import jax.numpy as jnp

from jaxops._core.mosaic.launch import launch
from jaxops._core.mosaic.plans import LaunchConfig
from jaxops._core.mosaic.ptx import run_ptx


def overrun(x):
    def body(at, cluster, inputs, output):
        run_ptx(f"st.global.u32 [$0 + {x.nbytes + 512}], 1;", output)

    return launch("planted", body, x, jax.ShapeDtypeStruct(x.shape, x.dtype), LaunchConfig((1,)))


if __name__ == "__main__":
    jax.jit(overrun)(jnp.ones(1024)).block_until_ready()
