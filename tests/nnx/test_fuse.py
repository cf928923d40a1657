"""`fuse` around Flax's layers."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from tests.fuse.support import kernels
from tests.support import normal


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(256, rngs=rngs)
        self.gate, self.up = (nnx.Linear(256, 512, rngs=rngs) for _ in range(2))
        self.down = nnx.Linear(512, 256, rngs=rngs)
        self.calls = nnx.Cache(jax.numpy.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        h = self.norm(x)
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


def step(model, x):
    return model(x)


X = normal(0, (1, 1, 256))


@pytest.mark.parametrize("weights", [None, jaxops.Int4()])
def test_a_converted_block_takes_two_kernels(weights):
    model = jaxops.nnx.convert(Block(nnx.Rngs(0)), weights=weights)
    assert kernels(jaxops.fuse(step), model, X) == ["fused_gemv"] * 2


@pytest.mark.parametrize("outer", [nnx.jit, lambda fn: fn], ids=["under jit", "eager"])
def test_variables_are_updated(outer):
    model = Block(nnx.Rngs(0))
    expected, fused = model(X), outer(jaxops.fuse(step))
    for _ in range(2):
        np.testing.assert_allclose(fused(model, X), expected, rtol=0, atol=1e-5)
    assert model.calls[...] == 3


def test_a_shared_variable_stays_shared():
    def count_twice(model, calls, x):
        calls[...] += 10
        return model(x), model.calls[...]

    model = Block(nnx.Rngs(0))
    assert jaxops.fuse(count_twice)(model, model.calls, X)[1] == model.calls[...] == 11


def test_a_training_step():
    def train(model, x):
        gradients = nnx.grad(lambda own: (own(x) ** 2).mean())(model)
        parameters = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - g, parameters, gradients))

    fused, plain = (jaxops.nnx.convert(Block(nnx.Rngs(0))) for _ in range(2))
    nnx.jit(jaxops.fuse(train))(fused, X)
    nnx.jit(train)(plain, X)
    for own, other in zip(*map(jax.tree.leaves, (fused, plain)), strict=True):
        np.testing.assert_allclose(own, other, rtol=0, atol=1e-5)


def test_a_new_variable_is_an_error():
    with pytest.raises(TypeError, match="exists before the call"):
        jaxops.fuse(lambda model: setattr(model, "x", nnx.Cache(X)))(Block(nnx.Rngs(0)))
