"""Runs the recipes of docs/models.md as they stand there."""

import pathlib
import re

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
from tests import oracle
from tests.support import normal

PAGE = pathlib.Path(__file__).parents[2] / "docs/models.md"
RECIPE, X = jaxops.Int4(block=(1, 32)), normal(0, (3, 64))


@pytest.fixture
def page():
    names = {"eqx": eqx, "jax": jax, "jaxops": jaxops, "nn": nn, "nnx": nnx}
    for code in re.findall(r"```python\n(def .*?)```", PAGE.read_text(), re.DOTALL):
        exec(code, names)
    with jax.default_matmul_precision("highest"):
        yield names


def exact_rounded(matrix):
    return oracle.exact(jaxops.quantize(matrix, RECIPE))


def check_one_gemv(fn, matrix, bias):
    assert [call.op for call in jaxops.explain(fn, X)] == ["gemv"]
    expected = X @ exact_rounded(matrix).T + oracle.exact(bias)
    np.testing.assert_allclose(jax.jit(fn)(X), np.tanh(expected), atol=1e-5)


def test_linen(page):
    model = nn.Sequential([nn.Dense(8, bias_init=nn.initializers.ones), nn.tanh])
    variables = model.init(jax.random.key(0), X)
    quantized, dense = page["quantize_kernels"](variables, RECIPE), variables["params"]["layers_0"]
    check_one_gemv(lambda x: page["apply"](model, quantized, x), dense["kernel"].T, dense["bias"])


def test_equinox(page):
    linear = eqx.nn.Linear(64, 8, key=jax.random.key(0))
    model = eqx.nn.Sequential([linear, eqx.nn.Lambda(jax.nn.tanh)])
    check_one_gemv(jax.vmap(page["quantize_linears"](model, RECIPE)), linear.weight, linear.bias)


def test_straight_through(page):
    layer = nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0))
    before = np.array(layer.kernel[...])
    loss = nnx.value_and_grad(lambda layer: (page["rounded"](layer, RECIPE)(X) ** 2).sum() / 2)
    value, gradients = nnx.jit(loss)(layer)
    y = X @ exact_rounded(before.T).T
    np.testing.assert_allclose(value, (y**2).sum() / 2, 1e-5)
    np.testing.assert_allclose(gradients["kernel"][...], X.T @ y, atol=1e-5)
    np.testing.assert_array_equal(layer.kernel[...], before)
