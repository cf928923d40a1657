"""`quantize` rounds IEEE's float32 quotient, so its codes are the same on every device."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.support import ON_GPU, assert_same_bits

pytestmark = [
    pytest.mark.parametrize("implementation", ["pallas"]),
    pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"]),
]
ROWS = 4096 if ON_GPU else 8


def near_ties(dtype):
    """Rows whose quotients lie within two ULPs of each midpoint between codes, and the largest."""
    with np.errstate(invalid="ignore"):
        codes = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    codes = codes[np.isfinite(codes)]
    rng = np.random.default_rng(0)
    # XLA flushes subnormals on a CPU, and there it does the interpreter's arithmetic.
    scales = np.float32(2.0 ** rng.uniform(-125 if ON_GPU else -100, 110, (ROWS, 1)))
    ties = ((codes[1:] + codes[:-1]) / 2 * scales).view(np.int32)
    x = np.concatenate([ties + step for step in range(-2, 3)], 1).view(np.float32)
    x = np.concatenate([x, codes[-1] * scales, 0 * scales], 1)
    return x * rng.choice(np.float32([-1, 1]), x.shape)


def assert_codes_of_exact_quotient(q, x):
    with np.errstate(all="ignore"):
        expected = oracle.to_fp8(x / np.asarray(q.scale), q.dtype).astype(q.dtype)
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(q.values), is_nan)
    assert_same_bits(np.asarray(q.values)[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("block", ["row", "column"])
def test_quotients_near_ties(run, dtype, block):
    x = near_ties(dtype) if block == "row" else near_ties(dtype).T
    q = run(jaxops.quantize, x, recipe=jaxops.Fp8(dtype, block))
    largest = abs(x).max(1 if block == "row" else 0, keepdims=True)
    assert_same_bits(q.scale, largest * (1 / np.float32(jnp.finfo(dtype).max)))
    assert_codes_of_exact_quotient(q, x)


def test_extreme_values_and_given_scales(run, dtype):
    magnitudes = [0, 2.0**-126, 1e-30, 1, 3, 1e30, 2.0**126, np.inf, np.nan]
    magnitudes += [2.0**-149, 1e-40, 3e38] if ON_GPU else []
    values = np.float32([*magnitudes, *np.negative(magnitudes)])
    x = np.tile(values, (len(values), 1))

    def with_scales(x, scale, **options):
        return jaxops.quantize(x, jaxops.Fp8(dtype), scale=scale, **options)

    assert_codes_of_exact_quotient(run(with_scales, x, values[:, None]), x)
