"""A large norm to fp8 whose blocks span rows, which takes two passes over its input."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops import Fp8
from jaxops._ops.rms_norm import fp8_blocks
from tests import oracle
from tests.support import normal

everywhere = pytest.mark.parametrize("implementation", ["pallas", None, "xla"])
SLACK = 2e-6


@pytest.fixture(autouse=True)
def _small_inputs_take_two_passes(monkeypatch):
    monkeypatch.setattr(fp8_blocks, "_LEAST_ELEMENTS", 1)


@everywhere
@pytest.mark.parametrize(
    ("shape", "recipe"),
    [
        ((2, 33, 200), Fp8(block="tensor")),
        ((2, 45, 72), Fp8("float8_e5m2", "column")),
        ((96, 1100), Fp8(block=(32, 128), scale_dtype="float8_e8m0fnu")),
        ((32, 8000), Fp8(block="tensor")),
        ((32, 9000), Fp8(block=(128, 128))),
    ],
    ids=str,
)
def test_each_block_gets_its_scale(run, shape, recipe):
    x, weight, bias = (normal(seed, shape[seed and -1 :], "bfloat16") for seed in range(3))
    x[..., 1, 3] = np.nan
    options = {"bias": bias, "weight_offset": 1.0}
    norm = functools.partial(jaxops.rms_norm, out_dtype=recipe, **options)
    assert [call.op for call in jaxops.explain(norm, x, weight)] == ["rms_norm_maxima", "rms_norm"]
    oracle.check_quantized(
        run(norm, x, weight), oracle.rms_norm(x, weight, **options), recipe, SLACK
    )


@everywhere
def test_zeros_and_tiny_columns_under_large_weights(run):
    x, weight = normal(0, (64, 64)), np.ones(64, "float32")
    x[:32, :32], x[32:, 0], weight[0], weight[1:32] = 0, 0, 1e30, 1e-20
    recipe = Fp8(block=(32, 32))
    q = run(jaxops.rms_norm, x, weight, out_dtype=recipe)
    oracle.check_quantized(q, oracle.rms_norm(x, weight), recipe, SLACK)


def test_the_sum_has_a_gradient_and_the_norm_refuses_one():
    x, recipe = normal(0, (32, 8), "bfloat16"), Fp8(block="column")

    def norm(x):
        return jaxops.add_rms_norm(x, x / 3, out_dtype=recipe)

    q, total = norm(x)
    oracle.check_quantized(q, oracle.rms_norm(total), recipe, SLACK)
    np.testing.assert_allclose(oracle.exact(jax.grad(lambda x: norm(x)[1].sum())(x)), 4 / 3, 0.01)
    with pytest.raises(TypeError, match="quanti"):
        jax.grad(lambda x: norm(x)[0].dequantize().sum())(x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P(None, "a", "b"), P("a", "b")], ids=str)
def test_under_vmap_on_a_mesh(kind, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    x, recipe = normal(0, (2, 64, 48)), Fp8(block="tensor")
    norm = jax.jit(jax.vmap(functools.partial(jaxops.rms_norm, out_dtype=recipe)))
    stack = jax.device_get(norm(jax.device_put(x, NamedSharding(mesh, spec))))
    for at, each in enumerate(x):
        oracle.check_quantized(stack[at], oracle.rms_norm(each), recipe, SLACK)
