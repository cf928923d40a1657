"""gemv's ways onto the tensor cores: pipelines, TF32 parts, many vectors and grouped experts."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.chip import Instructions, requested_chip, target_chip
from jaxops._core.mosaic.plans import override_plans
from jaxops._ops.gemv.pallas import experts
from jaxops._ops.gemv.pallas.decoding_wgmma import DecodingWgmmaMainloop
from jaxops._ops.gemv.pallas.mainloop import Scaling
from jaxops._ops.gemv.pallas.mma import MmaMainloop, needs_tf32
from tests import oracle
from tests.support import ON_GPU, full, keeps_subnormals, normal

pytestmark = pytest.mark.parametrize("implementation", ["pallas"])
quantize = functools.partial(jaxops.quantize, implementation="xla")


@pytest.fixture
def check(run):
    """Checks a float32 result against the bound, and gives the kernel's plan."""

    def call(a, x, trans="N", **options):
        plans = []
        with override_plans(lambda plan: plans.append(plan) or plan):
            result = run(jaxops.gemv, a, x, trans=trans, out_dtype="float32", **options)
        oracle.check_gemv(result, a, x, trans=trans, **options)
        return plans[0]

    return call


def matrix(outputs, terms, trans):
    return normal(0, (outputs, terms) if trans == "N" else (terms, outputs))


@pytest.mark.parametrize(
    ("recipe", "trans", "terms", "scaling"),
    [
        (jaxops.Int4(), "N", 2048, Scaling.SUMS),
        # These scales and zero points are not aligned for copies, and the last step is short.
        (jaxops.Int4(), "N", 1152, Scaling.SUMS),
        (jaxops.Int4(), "T", 264, Scaling.VECTORS),
        (jaxops.Nvfp4(), "N", 1088, Scaling.VALUES),
        (jaxops.Int8("column"), "N", 1100, Scaling.VECTORS),
        (jaxops.Int8((3, 5), symmetric=False), "N", 1100, Scaling.VALUES),
        (jaxops.Int8("row"), "T", 302, Scaling.VECTORS),
        (jaxops.Int4((32, 8)), "T", 288, Scaling.SUMS),
        (jaxops.Mxfp4(), "T", 300, Scaling.VALUES),
    ],
    ids=str,
)
def test_every_scaling_through_the_pipeline(check, recipe, trans, terms, scaling):
    outputs = 512 if recipe.block == (1, 128) and trans == "T" else 136
    plan = check(
        quantize(matrix(outputs, terms, trans), recipe), normal(1, (3, terms), "bfloat16"), trans
    )
    assert plan.mainloop.stages
    assert plan.mainloop.scaling is scaling


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    "size", [1.0, 2.0 ** (-125 if keeps_subnormals("pallas") else -100), 2.0**110]
)
def test_tf32_parts_hold_values_whose_low_bits_are_all_set(check, size, trans):
    bits = np.random.default_rng(0).uniform(1, 1.2, 69).astype(np.float32).view(np.uint32)
    worst = (bits | 0x1FFF).view(np.float32)[:, None].repeat(4096, 1)
    a = worst[:64] / np.float32(size)
    plan = check(a if trans == "N" else a.T, worst[64:] * np.float32(size), trans)
    assert isinstance(plan.mainloop, MmaMainloop)
    assert needs_tf32(plan.problem, plan.mainloop.scaling)


@pytest.mark.parametrize("recipe", [None, jaxops.Int8((1, 3))], ids=str)
def test_an_infinity_stays_one_in_tf32(run, recipe):
    a, x = full((16, 256), 1), full((5, 256), 1)
    x[1, 7], x[2, 9] = np.inf, np.nan
    result = run(jaxops.gemv, quantize(a, recipe) if recipe else a, x)
    np.testing.assert_allclose(result[:, 3], [256, np.inf, np.nan, 256, 256], rtol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "trans", "vectors", "terms", "dtype"),
    [
        (jaxops.Int4(), "N", 17, 1152, "bfloat16"),
        (jaxops.Int4((1, 32), symmetric=True), "N", 40, 224, "float16"),
        (jaxops.Nvfp4(), "N", 131, 80, "bfloat16"),
        (jaxops.Int8(symmetric=False), "N", 128, 200, "bfloat16"),
        (jaxops.Int8((128, 128)), "T", 24, 392, "bfloat16"),
        (jaxops.Mxfp4(), "T", 33, 136, "bfloat16"),
        (jaxops.Int4((1, 16)), "T", 70, 136, "bfloat16"),
        (jaxops.Int8("column"), "N", 19, 136, "bfloat16"),
    ],
    ids=str,
)
def test_many_vectors_take_few_passes(check, recipe, trans, vectors, terms, dtype):
    a, x = quantize(matrix(128, terms, trans), recipe), normal(1, (vectors, terms), dtype)
    plan = check(a, x, trans, y=normal(2, 128), alpha=0.5)
    if Instructions.WGMMA in plan.chip.instructions:
        assert isinstance(plan.mainloop, DecodingWgmmaMainloop)
        assert plan.problem.matrices <= -(-vectors // 64)


@pytest.mark.parametrize("trans", "NT")
def test_a_plain_matrix_takes_any_number_of_vectors_for_a_float32_result(check, trans):
    if Instructions.WGMMA not in target_chip().instructions and (ON_GPU or requested_chip()):
        pytest.skip("the chip has no wgmma")
    check(matrix(72, 264, trans).astype("float16"), normal(1, (260, 264), "float16"), trans)


def test_many_vectors_keep_the_bound_on_long_rows_of_one_value(check):
    a = jaxops.Quantized(np.full((64, 8192), 127, np.int8), 0.3, "tensor")
    check(a, full((24, 8192), 2 - 2.0**-7, "bfloat16"))


@pytest.mark.parametrize(
    ("shares", "recipe"),
    [((1, 1, 1, 1, 1), None), ((1, 0, 20, 6, 0), jaxops.Int4()), ((0, 0, 0, 0, 1), None)],
    ids=str,
)
def test_vectors_that_pick_one_expert_share_its_reading(run, monkeypatch, shares, recipe):
    monkeypatch.setattr(experts, "_LEAST_SAVED_BYTES", 0)
    stack, x = normal(0, (5, 64, 128), "bfloat16"), normal(1, (9, 1, 128), "bfloat16")
    stack, y = quantize(stack, recipe) if recipe else stack, normal(2, (9, 3, 64))
    routes = np.random.default_rng(0).choice(5, (9, 3), p=np.divide(shares, sum(shares)))
    plans = []
    with override_plans(lambda plan: plans.append(plan) or plan):
        result = run(jaxops.gemv, stack, x, y, index=jnp.asarray(routes - 5), beta=2.0)
    oracle.check_gemv(result, oracle.exact(stack)[routes], x, y, beta=2.0)
    assert plans[0].problem.matrices <= 5 + routes.size // plans[0].problem.vectors < routes.size
