"""Seeded draws of values at the edges of each contract."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import DTYPES, FP8_ON_EACH, KERNELS, keeps_subnormals

seeds, dtypes = st.integers(0, 2**32), st.sampled_from(DTYPES)
# Few shapes, so that the time goes to values and not to compiling.
SHAPE = (12, 333)
few = settings(max_examples=6)


def hard_rows(seed, dtype, subnormals, exponents=None, spread=60):
    """Rows of any magnitude: plain, of mixed sizes, constant, cancelling, spiked, and zero."""
    rng, limits = np.random.default_rng(seed), jnp.finfo(dtype)
    low, high = exponents or (limits.minexp - (limits.nmant if subnormals else 0), limits.maxexp)
    rows = rng.uniform(-1, 1, SHAPE)
    rows[1::6] *= 2 ** -rng.uniform(0, spread, rows[1::6].shape)
    rows[2::6] = rows[2::6, :1]
    rows[3::6, 1::2] = -rows[3::6, :-1:2]
    rows[4::6, 1:] *= 2.0**-spread
    rows[5] = 0
    sizes = 2.0 ** np.append(rng.uniform(low, high, len(rows) - 2), [low + 2, high])
    rows = np.clip(rows * rng.permutation(sizes)[:, None], -float(limits.max), float(limits.max))
    if not subnormals:
        rows[abs(rows) < float(limits.smallest_normal)] = 0
    return rows.astype(jnp.dtype(dtype))


@few
@given(seeds, dtypes, st.sampled_from([0, 1e-35, 1e-6, 1e6]))
def test_rms_norm(run, implementation, seed, dtype, eps):
    x = hard_rows(seed, dtype, keeps_subnormals(implementation))
    x[0, 7], x[6, -1] = np.nan, np.inf
    y = run(jaxops.rms_norm, x, eps=eps)
    # A normalised value below float32's normal range may count as zero.
    expected = oracle.rms_norm(x, eps=eps)
    counts = ~((abs(expected) < 2.0**-126) & (y == 0))
    jaxops.testing.assert_max_ulp(y[counts], expected[counts], 8 if dtype == "float32" else 0.51)


@few
@given(seeds, st.sampled_from(["float32", "bfloat16"]))
def test_rms_norm_gradients(run, seed, dtype):
    x = hard_rows(seed, dtype, False, (-30, 90), spread=12)
    dy, weight = (hard_rows(seed + 1, dtype, False, (0, 9), spread=12)[at] for at in (..., 0))
    dx, dweight, _ = run(gradients, x, weight, dy)
    oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight)


# On constant rows XLA's own order of summation is past the bound, which the contract allows.
@pytest.mark.parametrize("implementation", KERNELS)
@few
@given(seeds, dtypes, st.sampled_from("NT"), st.sampled_from([2, slice(8)]))
def test_gemv(run, implementation, seed, dtype, trans, vectors):
    # The bound holds while the terms are in float32's normal range.
    exponents = (-14, 15) if dtype == "float16" else (-20, 55)
    a, x = (hard_rows(seed + i, dtype, False, exponents, spread=20) for i in range(2))
    a[0, 7], a[6, -1] = np.nan, np.inf
    a = a if trans == "N" else a.T
    result = run(jaxops.gemv, a, x[vectors], trans=trans, out_dtype="float32")
    oracle.check_gemv(result, a, x[vectors], trans=trans)


@few
@given(seeds, dtypes, st.integers(-8, 8))
def test_allclose_at_and_just_past_a_tie(run, seed, dtype, exponent):
    rng = np.random.default_rng(seed)
    b = (rng.integers(-16, 17, SHAPE) * 2.0**exponent).astype(jnp.dtype(dtype))
    rtol, atol = 0.25, 2.0**exponent
    sides = rng.choice([-1, 1], SHAPE)
    a = (oracle.exact(b) + sides * (atol + rtol * abs(oracle.exact(b)))).astype(b.dtype)
    assert run(jaxops.allclose, a, b, rtol, atol)
    at = tuple(rng.integers(SHAPE))
    a[at] += sides[at] * atol / 4
    assert not run(jaxops.allclose, a, b, rtol, atol)


@pytest.mark.parametrize(("implementation", "fp8"), FP8_ON_EACH[::3])
@few
@given(seeds, st.sampled_from(["float32", "bfloat16"]))
def test_quantize(run, implementation, fp8, seed, dtype):
    x, recipe = hard_rows(seed, dtype, keeps_subnormals(implementation)), jaxops.Fp8(fp8)
    x[0, 7], x[6, -1] = np.nan, -np.inf
    oracle.check_quantized(run(jaxops.quantize, x, recipe=recipe), x, recipe)
