"""gemv adds up fp8 codes times the vectors before it scales them, and those sums can overflow."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.mosaic.plans import override_plans
from jaxops._core.mosaic.split_k import SplitK
from jaxops._ops.gemv.pallas.fma import FmaMainloop
from jaxops._ops.gemv.pallas.mma import MmaMainloop
from jaxops._ops.gemv.pallas.plan import GemvPlan
from tests import oracle
from tests.support import assert_same_bits, full, normal

pytestmark = pytest.mark.parametrize("implementation", ["pallas"])


def quantized(shape, block, dtype="float8_e5m2"):
    weights = normal(0, shape, scale=1e-6)
    return jaxops.quantize(weights, jaxops.Fp8(dtype, block), implementation="xla")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ones_times_large_values(run, dtype):
    a, x = jaxops.quantize(jnp.ones((2, 32)), jaxops.Fp8("float8_e5m2")), full(32, 1e34, dtype)
    result = run(jaxops.gemv, a, x, out_dtype="float32")
    np.testing.assert_allclose(result, 32 * float(x[0]), rtol=1e-6)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("block", ["row", "column", (128, 128)], ids=str)
@pytest.mark.parametrize(("dtype", "vectors"), [("float32", 1), ("bfloat16", 3)])
def test_every_mainloop(run, dtype, vectors, block, trans):
    a = quantized((64, 640) if trans == "N" else (640, 64), block)
    x = normal(1, (vectors, 640), dtype, scale=3e37)
    plans = []
    with override_plans(lambda plan: plans.append(plan) or plan):
        result = run(jaxops.gemv, a, x, trans=trans, out_dtype="float32")
    oracle.check_gemv(result, a, x, trans=trans)
    assert isinstance(plans[0].mainloop, FmaMainloop if vectors == 1 else MmaMainloop)


@pytest.mark.parametrize("sharing", [{"cluster_size": 2}, {"splits": 2}], ids=str)
def test_sums_that_overflow_only_when_the_blocks_add_them_up(run, sharing):
    # Each block's sum of codes times x is below 2^128, and that of two is above it.
    a = jaxops.quantize(jnp.ones((2, 16384)), jaxops.Fp8("float8_e5m2"))
    x, y = full(16384, 0.75 * 2.0**128 / 57344 / 8192), full(2, 1e33)

    def share_terms(plan):
        if not isinstance(plan, GemvPlan):
            return plan
        split_k = SplitK(plan.split_k.step_terms, **sharing)
        if split_k.cluster_size > plan.chip.largest_cluster:
            pytest.skip("the chip has no clusters")
        return dataclasses.replace(plan, split_k=split_k)

    with override_plans(share_terms):
        oracle.check_gemv(run(jaxops.gemv, a, x, y, alpha=0.5), a, x, y, alpha=0.5)


def test_other_vectors_keep_their_bits(run):
    a, x = quantized((16, 1027), "row"), normal(1, (3, 1027), "bfloat16", scale=1e-28)
    product = functools.partial(run, jaxops.gemv, a)
    large = np.concatenate([x[:2], normal(2, (1, 1027), "bfloat16", scale=1e37)])
    assert_same_bits(product(large)[:2], product(x)[:2])
    oracle.check_gemv(product(large), a, large)


def test_nans_and_infinities_come_through(run):
    values = np.full((4, 32), 57344, "float8_e5m2")
    values[0, 5], values[1, 5], values[2, 6] = np.nan, -np.inf, np.inf
    x = full((3, 32), 1e34)
    x[0, 6], x[1, 9], x[2] = 1e-37, np.nan, 1e38
    result = run(jaxops.gemv, jaxops.Quantized(values, 1 / 57344, "tensor"), x)
    nan, inf = np.nan, np.inf
    expected = [[nan, -inf, inf, 3.1e35], [nan] * 4, [nan, -inf, inf, inf]]
    np.testing.assert_allclose(result, expected, rtol=1e-6)
