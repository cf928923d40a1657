import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import llama
from examples.solve import solve
from tests.support import normal

CONFIG = llama.Config(2, 4, 2, 32, 1e-5, 1e4)
MATRICES = {"qkv": (64, 32), "out": (32, 32), "gate_up": (96, 32), "down": (32, 48)}


def logits_of(ops, weights, stacked):
    layers = [
        {
            name: llama.store(normal(seed, shape, scale=0.2), weights)
            for name, shape in MATRICES.items()
        }
        | {"attention_norm": normal(seed, 32), "mlp_norm": normal(seed + 2, 32)}
        for seed in range(2)
    ]
    model = {
        "embedding": normal(4, (10, 32)),
        "layers": jax.tree.map(lambda *each: jnp.stack(each), *layers) if stacked else layers,
        "norm": normal(5, 32),
        "head": llama.store(normal(6, (10, 32)), weights),
    }
    step, cache = (
        jax.jit(functools.partial(llama.step, CONFIG, ops)),
        llama.empty_cache(CONFIG, 4, stacked),
    )
    for position, token in enumerate([3, 1, 4]):
        logits, cache = step(model, cache, token, position)
    return logits


@pytest.mark.parametrize("weights", ["f32", "bf16", "fp8"])
@pytest.mark.parametrize("stacked", [False, True])
def test_the_llama_matches_plain_jax(weights, stacked):
    expected = logits_of(llama.PLAIN[1], weights, stacked=False)
    np.testing.assert_allclose(logits_of(llama.JAXOPS, weights, stacked), expected, atol=1e-4)


def test_the_solver_converges_or_stops_at_its_cap():
    a, b = normal(0, (20, 20)) + 30 * np.eye(20, dtype="float32"), normal(1, 20)
    x, steps = solve(a, b, 1e-5, 50)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-5)
    assert 3 < steps < 50
    assert solve(a, b, 1e-5, 3)[1] == 3
