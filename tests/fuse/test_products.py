"""gemv with a norm before it, work after it, and other products of its vector."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.mosaic.plans import override_plans
from tests import oracle
from tests.fuse.support import kernels, run_fused
from tests.support import ON_GPU, normal

norm = functools.partial(jaxops.rms_norm, implementation="pallas")
gemv = functools.partial(jaxops.gemv, implementation="pallas")
RECIPES = {
    "bfloat16": None,
    "fp8": jaxops.Fp8(block=(128, 128)),
    "int8": jaxops.Int8(),
    "int4": jaxops.Int4(),
    "nvfp4": jaxops.Nvfp4(),
}


def weights(seed, shape, recipe):
    a = normal(seed, shape, "bfloat16", 0.1)
    return jaxops.quantize(a, recipe, implementation="xla") if recipe else a


def decoder_layer(x, norms, q, k, v, out, gate, up, down):
    h = norms[0] * jaxops.rms_norm(x)
    heads = (jaxops.gemv(a, h).reshape(len(x), 1, -1, 128) for a in (q, k, v))
    x += jaxops.gemv(out, jax.nn.dot_product_attention(*heads).reshape(x.shape))
    h = norms[1] * jaxops.rms_norm(x)
    return x + jaxops.gemv(down, jax.nn.silu(jaxops.gemv(gate, h)) * jaxops.gemv(up, h))


def layer_types(vectors, recipe):
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    outputs = (4096, 1024, 1024, 4096, 14336, 14336)
    matrices = [*(array(each, 4096) for each in outputs), array(4096, 14336)]
    if recipe:
        matrices = jax.eval_shape(lambda own: [jaxops.quantize(a, recipe) for a in own], matrices)
    return array(vectors, 4096), [array(4096)] * 2, *matrices


@pytest.mark.parametrize("name", ["bfloat16", "fp8", "int4"])
def test_a_decoder_layer_takes_four_kernels(name):
    assert kernels(jaxops.fuse(decoder_layer), *layer_types(1, RECIPES[name])) == ["fused_gemv"] * 4


def test_for_many_vectors_the_norms_keep_kernels_of_their_own():
    half = ["fused_rms_norm", "fused_gemv", "fused_gemv"]
    assert kernels(jaxops.fuse(decoder_layer), *layer_types(32, RECIPES["int4"])) == half * 2


def test_for_a_prompt_the_norm_takes_the_residual():
    with jaxops.target("sm_90"):
        calls = jaxops.explain(jaxops.fuse(decoder_layer), *layer_types(2048, None))
    fused = [each.fused for each in calls if each.fused]
    assert fused == [("rms_norm", "mul"), ("add", "rms_norm", "mul")]


@pytest.mark.parametrize(
    ("name", "vectors", "terms", "trans"),
    [
        ("bfloat16", 1, 301, "N"),
        ("bfloat16", 3, 136, "T"),
        ("fp8", 1, 1152, "N"),
        ("int8", 2, 648, "N"),
        ("int4", 1, 1152, "N"),
        pytest.param("int4", 2, 256, "T", marks=pytest.mark.slow),
        pytest.param("nvfp4", 4, 544, "N", marks=pytest.mark.slow),
    ],
)
def test_products_of_a_normalised_vector_keep_their_bound(name, vectors, terms, trans, capfd):
    x, w = normal(0, (vectors, terms), "bfloat16"), normal(1, (terms,), "bfloat16")
    shapes = [(n, terms) if trans == "N" else (terms, n) for n in (64, 32)]
    q, k = (weights(2 + at, shape, RECIPES[name]) for at, shape in enumerate(shapes))
    bias = normal(4, (64,))

    def project(x, w, q, k, bias):
        h, options = norm(x, w), {"trans": trans, "out_dtype": "float32"}
        return gemv(q, h, bias, **options), -gemv(k, h, **options)

    query, key = run_fused(project, x, w, q, k, bias, capfd=capfd, expected=["fused_gemv"])
    h = norm(x, w)
    oracle.check_gemv(query, q, h, bias, trans=trans)
    oracle.check_gemv(-key, k, h, trans=trans)


@pytest.mark.parametrize(
    ("name", "vectors", "shape", "x_scale"),
    [
        ("bfloat16", 1, (7, 16400), 1),
        ("bfloat16", 11, (75, 520), 1),
        ("int4", 8, (40, 4224), 2.0**120),
        ("fp8", 21, (72, 384), 1),
    ],
)
def test_products_meet_after_their_roundings(name, vectors, shape, x_scale, capfd):
    gate, up = (weights(seed, shape, RECIPES[name]) for seed in range(2))
    x = normal(2, (vectors, shape[1]), "bfloat16", x_scale)
    residual = normal(3, (vectors, shape[0]), "bfloat16")

    def fn(gate, up, x, residual):
        first, second = gemv(gate, x), gemv(up, x)
        return first, second, jnp.maximum(first, second) + residual

    first, second, total = run_fused(
        fn, gate, up, x, residual, capfd=capfd, expected=["fused_gemv"]
    )
    oracle.check_gemv(first, gate, x)
    oracle.check_gemv(second, up, x)
    expected = oracle.exact(np.maximum(first, second)) + residual
    np.testing.assert_array_equal(total, expected.astype(jnp.bfloat16))


@pytest.mark.skipif(ON_GPU, reason="it plans for a chip of a given size")
@pytest.mark.parametrize(("target", "shared_by"), [("sm_80", "splits"), ("sm_90", "cluster_size")])
def test_products_whose_terms_several_blocks_share(target, shared_by, capfd):
    gate, up, x = normal(0, (2, 12000)), normal(1, (2, 12000)), normal(2, (12000,))
    blocks = []

    def fn(gate, up, x):
        first, second = gemv(gate, x, gate[:, 0], alpha=0.5), gemv(up, x)
        return first, second, first * second

    def note_blocks(plan):
        blocks.append(getattr(plan.products[0].split_k, shared_by))
        return plan

    with jaxops.target(target), override_plans(note_blocks):
        results = run_fused(fn, gate, up, x, capfd=capfd, expected=["fused_gemv"])
    assert min(blocks) > 1
    oracle.check_gemv(results[0], gate, x, gate[:, 0], alpha=0.5)
    oracle.check_gemv(results[1], up, x)
    np.testing.assert_array_equal(results[2], results[0] * results[1])


def test_the_body_of_a_scan_picks_its_layer_from_a_stack(capfd):
    stack, x = normal(0, (3, 64, 64), scale=0.1), normal(1, (64,))

    def layers(stack, x):
        def layer(x, index):
            return x + jnp.tanh(gemv(stack, norm(x), index=index)), None

        return jax.lax.scan(layer, x, jnp.arange(3))[0]

    result = run_fused(layers, stack, x, capfd=capfd, expected=["fused_gemv"])
    expected = oracle.exact(x)
    for a in stack:
        expected = expected + np.tanh(oracle.gemv(a, oracle.rms_norm(expected)))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)


def test_a_norm_that_others_need_keeps_its_kernel():
    def fn(a, x):
        h = jaxops.rms_norm(x)
        return h, jnp.tanh(jaxops.gemv(a, h))

    arguments = normal(0, (64, 256)), normal(1, (256,))
    assert kernels(jaxops.fuse(fn), *arguments) == ["rms_norm", "fused_gemv"]


def test_a_product_that_waits_for_another_gets_a_kernel_of_its_own():
    def fn(a, x):
        return jnp.tanh(jaxops.gemv(a, x, jnp.flip(jnp.tanh(jaxops.gemv(a, x)))))

    arguments = normal(0, (64, 256)), normal(1, (256,))
    assert kernels(jaxops.fuse(fn), *arguments) == ["fused_gemv"] * 2
