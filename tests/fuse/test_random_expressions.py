"""`fuse(f)` against `f`, in values and gradients."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.fuse.expressions import draw
from tests.support import normal

SEEDS = [pytest.param(n, marks=[] if 4 <= n < 8 else pytest.mark.slow) for n in range(200)]


def assert_close(actual, expected):
    for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(own, other, rtol=0, atol=2e-4 * max(1, np.abs(other).max()))


def with_gradients(fn):
    def both(arguments, matrices):
        results, pull_back = jax.vjp(lambda own: fn(own, matrices), arguments)
        return results, pull_back([normal(at, each.shape) for at, each in enumerate(results)])

    return both


@pytest.mark.parametrize("seed", SEEDS)
def test_norms(seed, capfd):
    program = draw(seed, has_products=False)
    fused = functools.partial(program.fn, implementation="pallas")
    # Fusing around the gradient meets other programs than fusing inside it.
    fused = (
        jaxops.fuse(with_gradients(fused)) if seed % 4 == 3 else with_gradients(jaxops.fuse(fused))
    )
    plain = with_gradients(functools.partial(program.fn, implementation="xla"))
    assert_close(jax.jit(fused)(*program.arguments), jax.jit(plain)(*program.arguments))
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize("seed", SEEDS)
def test_products(seed, capfd):
    program = draw(seed, has_products=True)
    fused = jaxops.fuse(functools.partial(program.fn, implementation="pallas"))
    plain = functools.partial(program.fn, implementation="xla")
    if seed % 8 == 7:
        fused, plain = with_gradients(fused), with_gradients(plain)
    assert_close(jax.jit(fused)(*program.arguments), jax.jit(plain)(*program.arguments))
    assert "RACE DETECTED" not in capfd.readouterr().out
