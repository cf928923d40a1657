"""Each operation that a kernel can take in, against NumPy float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._core.elementwise import OPERATIONS
from jaxops.testing import assert_max_ulp
from tests import oracle
from tests.fuse.support import run_fused
from tests.support import normal


def every_operation(y, z, library, special):
    """Each result is one operation on exact operands."""
    size = abs(y)
    chosen = ((y < z) & ~(y <= -1)) | ((y > 1) & (z >= 0)) | (y == z)
    return [
        *(y + z, y - z, y * z, y / z, -y, library.square(y), y**3, y**-2),
        *(library.exp(y), library.exp2(y), library.log(size), library.sqrt(size)),
        *(library.sin(y), library.cos(y), library.tanh(y)),
        *(library.maximum(y, z), library.minimum(y, z), library.where(chosen & (y != 0), y, z)),
        *(each(y) for each in special),
    ]


IN_JAX = [
    jax.lax.logistic,
    jax.lax.erf,
    lambda y: jax.lax.rsqrt(abs(y)),
    lambda y: jax.lax.clamp(-0.5, y, 0.25),
    lambda y: y.astype(jnp.bfloat16).astype(jnp.float32),
    jax.lax.one_minus_square,
]
IN_NUMPY = [
    lambda y: 1 / (1 + np.exp(-y)),
    np.vectorize(math.erf),
    lambda y: abs(y) ** -0.5,
    lambda y: np.clip(y, -0.5, 0.25),
    lambda y: oracle.exact(y.astype(jnp.bfloat16)),
    lambda y: 1 - y * y,
]


def norm_and_every_operation(x, z):
    # Without the rounding, the norm's last product could contract with an addition, as in XLA.
    y = jaxops.rms_norm(x, out_dtype="float16", implementation="pallas").astype(jnp.float32)
    return y, *every_operation(y, z, jnp, IN_JAX)


def test_each_is_within_a_few_ulps(capfd):
    x, z = normal(0, (4, 256)), normal(1, (4, 256))
    y, *results = run_fused(
        norm_and_every_operation, x, z, capfd=capfd, expected=["fused_rms_norm"]
    )
    expected = every_operation(oracle.exact(y), oracle.exact(z), np, IN_NUMPY)
    assert_max_ulp(results, expected, 6)
    (call,) = jaxops.explain(jaxops.fuse(norm_and_every_operation), x, z)
    assert OPERATIONS.keys() - set(call.fused) == {"add_any"}
