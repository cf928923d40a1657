"""A transformer block with FSDP and tensor parallelism on automatic axes, beside plain JAX."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.core.test_sharding import kernels_in, placer, run_sharded
from tests.support import normal

WIDTH, HEADS, HIDDEN = 64, 4, 128
# Matrices are (out, in). "i" is the data axis, and "j" the model axis.
PARAMETERS = {
    "attention_norm": ((WIDTH,), ("i",)),
    "query": ((WIDTH, WIDTH), ("j", "i")),
    "key": ((WIDTH, WIDTH), ("j", "i")),
    "value": ((WIDTH, WIDTH), ("j", "i")),
    "out": ((WIDTH, WIDTH), ("i", "j")),
    "mlp_norm": ((WIDTH,), ("i",)),
    "gate": ((HIDDEN, WIDTH), ("j", "i")),
    "up": ((HIDDEN, WIDTH), ("j", "i")),
    "down": ((WIDTH, HIDDEN), ("i", "j")),
}


def plain_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def plain_project(a, x):
    return jnp.matmul(x, a.T, precision="highest")


def training_step(norm, project, shardings):
    def loss(parameters, x):
        h = norm(x, parameters["attention_norm"])
        heads = (
            project(parameters[name], h).reshape(*x.shape[:2], HEADS, -1)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x = jax.lax.with_sharding_constraint(x + project(parameters["out"], attended), shardings[1])
        h = norm(x, parameters["mlp_norm"])
        h = jax.nn.silu(project(parameters["gate"], h)) * project(parameters["up"], h)
        x = jax.lax.with_sharding_constraint(x + project(parameters["down"], h), shardings[1])
        return jnp.mean(x * x)

    return jax.jit(jax.grad(loss, (0, 1)), out_shardings=shardings)


def placed_arguments(tokens):
    place = placer(AxisType.Auto)
    parameters = {
        name: place(normal(seed, shape, scale=WIDTH**-0.5) + (len(shape) == 1), *spec)
        for seed, (name, (shape, spec)) in enumerate(PARAMETERS.items())
    }
    arguments = parameters, place(normal(99, (4, tokens, WIDTH)), "i")
    return arguments, jax.tree.map(lambda array: array.sharding, arguments)


@pytest.mark.parametrize(("tokens", "has_gemv_kernel"), [(4, True), (64, False)])
def test_the_block_runs_kernels_and_has_plain_jaxs_gradients(tokens, has_gemv_kernel):
    arguments, shardings = placed_arguments(tokens)
    ours = training_step(jaxops.rms_norm, jaxops.gemv, shardings)
    expected = training_step(plain_norm, plain_project, shardings)(*arguments)
    for own, true in zip(*map(jax.tree.leaves, (ours(*arguments), expected)), strict=True):
        np.testing.assert_allclose(own, true, rtol=0, atol=1e-5 * np.max(abs(true)))
    kernels = collections.Counter(kernels_in(ours, *arguments))
    assert (kernels["rms_norm"], kernels["rms_norm_backward"]) == (2, 2)
    assert kernels["gemv"] == (14 if has_gemv_kernel else 0)


@pytest.mark.parametrize("project", [plain_project, jaxops.gemv])
@pytest.mark.parametrize("tokens", [8, 64], ids=["larger weights", "larger activations"])
def test_the_block_needs_no_more_collectives_than_plain_jax(project, tokens):
    arguments, shardings = placed_arguments(tokens)
    ours, plain = (
        collections.Counter(run_sharded(training_step(*ops, shardings), *arguments)[1])
        for ops in ((jaxops.rms_norm, project), (plain_norm, plain_project))
    )
    assert ours <= plain
