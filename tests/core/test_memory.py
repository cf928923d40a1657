"""A compiled call's temporary memory follows its operands and results, at any size."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.ops.test_rms_norm_gradients import gradients

pytestmark = pytest.mark.parametrize("times", [1, 10], ids=["usual", "tenfold"])
# The interpreter works in a callback, which hides its memory.
either = pytest.mark.parametrize("implementation", [None, "xla"])


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


RECIPES = {
    "fp8": jaxops.Fp8(block=(128, 128)),
    "int4": jaxops.Int4(),
    "nvfp4": jaxops.Nvfp4(),
    "mxfp4": jaxops.Mxfp4(),
}


def quantized(*shape, weights="fp8"):
    return jax.eval_shape(lambda a: jaxops.quantize(a, RECIPES[weights]), array(*shape))


def size_in_bytes(tree):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def temporary_bytes(fn, *args, **options):
    compiled = jax.jit(functools.partial(fn, **options)).lower(*args).compile()
    # cuBLAS's workspace has one size for all products.
    workspace = 2**25 if jax.default_backend() == "gpu" else 0
    return compiled.memory_analysis().temp_size_in_bytes - workspace


def assert_follows_operands(fn, *args, factor=3, **options):
    results = jax.eval_shape(functools.partial(fn, **options), *args)
    assert temporary_bytes(fn, *args, **options) <= factor * size_in_bytes((args, results))


@either
@pytest.mark.parametrize("make", [array, quantized])
def test_the_gradient_of_a_loop_over_layers_copies_no_stack(times, make, implementation):
    def loss(x, stack):
        def layer(index, x):
            return jnp.sin(jaxops.gemv(stack, x, index=index, implementation=implementation))

        return jax.lax.fori_loop(0, len(stack), layer, x).sum()

    stack = make(80 * times, 512, 512)
    assert temporary_bytes(jax.grad(loss), array(512), stack) < size_in_bytes(stack) / 4


def routed(experts, tokens, routes, **options):
    return jaxops.gemv(experts, tokens, index=routes, **options)


def routed_gradients(experts, tokens, routes, **options):
    result, pull_back = jax.vjp(lambda *args: routed(*args, routes, **options), experts, tokens)
    return pull_back(result)


def routed_tangent(experts, tokens, routes, **options):
    arguments = (experts, tokens)
    return jax.jvp(lambda *args: routed(*args, routes, **options), arguments, arguments)


def routed_second_order(experts, tokens, routes, **options):
    def squares(*args):
        return sum(jnp.sum(abs(each) ** 2) for each in routed_gradients(*args, routes, **options))

    return jax.grad(squares, (0, 1))(experts, tokens)


def routed_one_by_one(experts, tokens, routes, **options):
    return jax.vmap(functools.partial(routed, **options), (None, 0, 0))(experts, tokens, routes)


@either
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    ("program", "factor"),
    [
        (routed, 3),
        (routed_one_by_one, 3),
        (routed_tangent, 3),
        (routed_gradients, 4),
        (routed_second_order, 10),
    ],
)
def test_experts_are_not_copied_for_each_token(times, program, factor, dtype, implementation):
    experts, tokens = array(8, 1024, 1024, dtype=dtype), array(8000 * times, 1024, dtype=dtype)
    routes = array(len(tokens), dtype="int32")
    assert_follows_operands(
        program, experts, tokens, routes, factor=factor, implementation=implementation
    )


@either
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("program", [routed, routed_gradients])
def test_experts_on_a_mesh(times, program, kind, implementation):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])
    arguments = [
        array(*shape, dtype=dtype).update(sharding=NamedSharding(mesh, P(axis)))
        for shape, dtype, axis in (
            ((8, 1024, 1024), "float32", "model"),
            ((8000 * times, 1024), "float32", "data"),
            ((8000 * times,), "int32", "data"),
        )
    ]
    assert_follows_operands(program, *arguments, implementation=implementation)


@either
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 40])
@pytest.mark.parametrize("weights", [*RECIPES, "int8", "float16", "bfloat16", "float32"])
def test_no_matrix_is_widened(times, weights, vectors, trans, implementation):
    shape = (16384 * times, 4096)
    a = quantized(*shape, weights=weights) if weights in RECIPES else array(*shape, dtype=weights)
    x = array(vectors, shape[trans == "N"], dtype=weights if "float" in weights else "bfloat16")
    options = {"trans": trans, "implementation": implementation}
    assert_follows_operands(jaxops.gemv, a, x, factor=1, **options)


@pytest.mark.parametrize("weights", RECIPES)
def test_a_prefill_widens_one_matrix_at_a_time(times, weights):
    matrix = array(8192, 4096, dtype="bfloat16")
    a, x = (
        quantized(4 * times, *matrix.shape, weights=weights),
        array(512, 1, 4096, dtype="bfloat16"),
    )
    result = jax.eval_shape(jaxops.gemv, a, x)
    # Besides, there are the matrix's own words and the result in another order.
    most = 2 * size_in_bytes(matrix) + size_in_bytes(result)
    assert temporary_bytes(jaxops.gemv, a, x, implementation="xla") <= most


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_conjugate_matrix_is_not_copied(times, dtype):
    with jax.enable_x64(True):
        a, x = array(8000 * times, 2000, dtype=dtype), array(8000 * times, dtype=dtype)
        assert_follows_operands(jaxops.gemv, a, x, factor=0.1, trans="C")


@either
def test_the_norm_and_its_derivatives(times, implementation):
    x, weight, options = array(2048 * times, 1024), array(1024), {"implementation": implementation}

    def tangent(x, weight, **options):
        return jax.jvp(functools.partial(jaxops.rms_norm, **options), (x, weight), (x, weight))

    assert_follows_operands(jaxops.rms_norm, x, weight, factor=1.1, **options)
    assert_follows_operands(gradients, x, weight, x, factor=2, **options)
    assert_follows_operands(tangent, x, weight, factor=2, **options)


@either
@pytest.mark.parametrize("block", ["tensor", "column", (1, 32), (128, 128), (100, 100)], ids=str)
def test_quantize(times, block, implementation):
    options = {"recipe": jaxops.Fp8(block=block), "implementation": implementation}
    assert_follows_operands(jaxops.quantize, array(2048 * times, 1024), **options)


@pytest.mark.parametrize("atol", [1e-8, 0.0])
def test_allclose_of_a_row_and_a_column(times, atol):
    column, row = array(4000 * times, 1), array(1, 4000 * times)
    assert temporary_bytes(jaxops.allclose, column, row, atol=atol) < 2**25
