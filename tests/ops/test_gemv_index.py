import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.support import KERNELS, normal


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("stack_shape", "index", "x_batch"),
    [
        ((4,), 2, ()),
        ((4,), -1, (3,)),
        ((4,), [3, 0, 9, -9], ()),
        ((4,), [[1, 2], [3, 0], [0, 0]], (3, 1)),
        ((4, 2), [1, 7, -2], (2,)),
    ],
    ids=str,
)
def test_equals_indexing_first(run, stack_shape, index, x_batch, trans):
    stack, x = normal(0, (*stack_shape, 24, 24), "bfloat16"), normal(1, (*x_batch, 24), "bfloat16")

    def indexed(stack, x, index, **options):
        return jaxops.gemv(stack, x, index=index, trans=trans, **options)

    picked = jnp.asarray(stack)[jnp.array(index)]
    oracle.check_gemv(run(indexed, stack, x, np.array(index)), picked, x, trans=trans)


@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (1, 0, 20, 6), (0, 0, 0, 1)], ids=str)
def test_the_reference_groups_any_routing(shares):
    experts, tokens, dy = normal(0, (4, 6, 8)), normal(1, (200, 8)), normal(2, (200, 6))
    routes = np.random.default_rng(0).choice(4, 200, p=np.divide(shares, sum(shares)))
    result, pull_back = jax.vjp(
        lambda experts: jaxops.gemv(experts, tokens, index=routes, implementation="xla"), experts
    )
    oracle.check_gemv(np.asarray(result), experts[routes], tokens)
    for number, gradient in enumerate(np.asarray(pull_back(dy)[0])):
        oracle.check_gemv(gradient, tokens[routes == number].T, dy[routes == number].T)


def test_the_gradient_for_crowded_experts_has_a_gradient():
    experts, tokens, dy = normal(0, (4, 6, 8)), normal(1, (50, 8)), normal(2, (50, 6))
    routes = np.minimum(np.arange(50), 2)

    def overlap(tokens):
        route = functools.partial(jaxops.gemv, x=tokens, index=routes)
        return jnp.sum(jax.vjp(route, experts)[1](dy)[0] * experts)

    oracle.check_gemv(np.asarray(jax.grad(overlap)(tokens)), experts[routes], dy, trans="T")


@pytest.mark.parametrize("index", [np.uint32(2**32 - 1), np.int8(-1), np.int32(2**31 - 1)])
def test_any_integer_dtype(index):
    stack = normal(0, (3, 4, 4))
    oracle.check_gemv(
        np.asarray(jaxops.gemv(stack, stack[0, 0], index=index)), stack[2], stack[0, 0]
    )


@pytest.mark.parametrize("implementation", KERNELS[-1:])
def test_a_scan_over_layers_copies_no_weights(implementation):
    stack, x = normal(0, (6, 512, 512), "bfloat16", 512**-0.5), normal(1, 512, "bfloat16")

    @jax.jit
    def layers(stack, x):
        return jax.lax.scan(lambda x, i: (jaxops.gemv(stack, x, index=i), x), x, jnp.arange(6))[1]

    inputs = np.asarray(layers(stack, x))
    oracle.check_gemv(inputs[5], stack[4], inputs[4])
    assert layers.lower(stack, x).compile().memory_analysis().temp_size_in_bytes < stack[0].nbytes


def test_a_stack_that_a_loop_updates_is_not_copied():
    def add_row(at, carry):
        cache, x = carry
        cache = cache.at[at, :, at].set(x)
        return cache, jaxops.gemv(cache, x, index=at)

    cache, x = normal(0, (50, 3, 64, 64)), normal(1, (3, 64))
    program = jax.jit(lambda *carry: jax.lax.fori_loop(0, 4, add_row, carry), donate_argnums=0)
    memory = program.lower(cache, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.nbytes / 10


def test_routing_under_vmap_and_grad(run):
    experts, tokens, routes = normal(0, (4, 6, 8)), normal(1, (5, 8)), np.array([3, 0, 3, 1, 0])

    def gradients(experts, tokens, **options):
        def loss(experts, tokens):
            route = jax.vmap(lambda x, i: jaxops.gemv(experts, x, index=i, **options))
            return route(tokens, routes).sum()

        return jax.grad(loss, (0, 1))(experts, tokens)

    dexperts, dtokens = run(gradients, experts, tokens)
    oracle.check_gemv(dtokens, experts[routes], np.ones(6), trans="T")
    routed = (routes == np.arange(4)[:, None]) @ oracle.exact(tokens)
    np.testing.assert_allclose(dexperts, np.repeat(routed[:, None], 6, 1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "index", "error", "message"),
    [
        ((4, 4), 0, ValueError, "index needs a stack"),
        ((0, 4, 4), 0, ValueError, "index needs a stack"),
        ((2, 4, 4), 1.0, TypeError, "index is float32"),
        ((2, 4, 4), [0, 1], ValueError, r"a\[index\] \(2,\), x \(3,\)"),
    ],
)
def test_bad_input(shape, index, error, message):
    with pytest.raises(error, match=message):
        jaxops.gemv(np.ones(shape), np.ones((3, 4)), index=index)
