import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Fp8
from tests import oracle
from tests.support import FP8_ON_EACH, ON_GPU, assert_same_bits, full, keeps_subnormals, normal

each_fp8 = pytest.mark.parametrize(("implementation", "dtype"), FP8_ON_EACH)
everywhere = pytest.mark.parametrize("implementation", ["pallas", "ffi", "xla"])
E8M0 = jnp.float8_e8m0fnu


def varied(shape, dtype="float32"):
    """Neighbouring blocks get very different scales."""
    return (
        normal(0, shape) * 8.0 ** normal(1, (*shape[:-1], 1)) * 4.0 ** normal(2, shape[-1])
    ).astype(dtype)


@each_fp8
@pytest.mark.parametrize("source", ["bfloat16", "float16"])
def test_every_16_bit_value_rounds_as_the_oracle_says(run, dtype, source):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(source)).reshape(64, 1024)
    q = run(jaxops.quantize, x, recipe=Fp8(dtype, "tensor"), scale=1.0)
    np.testing.assert_array_equal(oracle.exact(q.values), oracle.to_fp8(x, dtype))


@each_fp8
def test_float32_next_to_a_tie_rounds_once(run, dtype):
    sizes = np.unique(oracle.to_fp8(2.0 ** np.linspace(-18, 16, 2000), dtype))
    ties = np.float32((sizes[1:] + sizes[:-1]) / 2)
    x = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    q = run(jaxops.quantize, x, recipe=Fp8(dtype, "tensor"), scale=1.0)
    np.testing.assert_array_equal(oracle.exact(q.values), oracle.to_fp8(x, dtype))


@everywhere
@pytest.mark.parametrize(
    ("shape", "block", "scale_dtype"),
    [
        ((2, 5, 70), "tensor", "float32"),
        ((2, 5, 70), "row", "float32"),
        ((1,), "row", E8M0),
        ((2, 9000), "row", "float32"),
        ((2, 5, 70), "column", "float32"),
        ((130, 300), (128, 128), "float32"),
        ((5, 384), (1, 128), "float32"),
        ((300,), (1, 128), "float32"),
        ((3, 96), (1, 32), E8M0),
        ((3, 100), (1, 32), E8M0),
        ((11, 50), (3, 7), E8M0),
    ],
    ids=str,
)
def test_finds_each_blocks_scale(run, shape, block, scale_dtype):
    x, recipe = varied(shape, "bfloat16"), Fp8(block=block, scale_dtype=scale_dtype)
    oracle.check_quantized(run(jaxops.quantize, x, recipe=recipe), x, recipe)


@each_fp8
@pytest.mark.parametrize("scale_dtype", ["float32", E8M0])
def test_hard_rows(run, implementation, dtype, scale_dtype):
    largest = float(jnp.finfo(dtype).max)
    rows = [[0, 0, 0], [np.inf, -np.inf, 2], [np.nan, 3, -1], [np.nan] * 3, [3e38, 1e38, -1]]
    rows += [[largest, 1, 0], [np.nextafter(np.float32(largest), np.inf), 1, 0], [2e-38, -3e-38, 0]]
    rows += [[1e-40, -3e-39, 0]] * keeps_subnormals(implementation)
    x, recipe = np.float32(rows), Fp8(dtype, "row", scale_dtype)
    oracle.check_quantized(run(jaxops.quantize, x, recipe=recipe), x, recipe)


@everywhere
@pytest.mark.parametrize(
    ("block", "scale"), [("row", [0.5, 3, 1e-3]), ("column", [2.0] * 39 + [0.1])]
)
def test_given_scales(run, block, scale):
    x = normal(0, (3, 40))
    q = run(jaxops.quantize, x, recipe=Fp8(block=block), scale=np.float32(scale))
    np.testing.assert_array_equal(q.scale.ravel(), np.float32(scale))
    quotient = np.clip(x / oracle.spread(oracle.exact(q.scale), block, x.shape), -448, 448)
    jaxops.testing.assert_max_ulp(np.asarray(q.values), quotient, 0.5001)


@everywhere
def test_a_round_trip_in_one_program_keeps_its_rounding(run):
    def round_trip(x, **options):
        return jaxops.quantize(x, Fp8(block="tensor"), scale=1.0, **options).dequantize()

    np.testing.assert_array_equal(run(round_trip, np.float32([1.01, 500])), [1, 448])


@everywhere
@pytest.mark.parametrize("block", ["tensor", "row", "column", (2, 32)], ids=str)
def test_empty_arrays(run, block):
    assert run(jaxops.quantize, full((0, 64), 1), recipe=Fp8(block=block)).dequantize().shape == (
        0,
        64,
    )


@everywhere
def test_each_mapped_example_gets_its_own_scale(run):
    x, recipe = varied((3, 4, 64)), Fp8(block="tensor")
    qs = run(
        lambda x, **options: jax.vmap(lambda x: jaxops.quantize(x, recipe, **options), 1)(x), x
    )
    for example in range(4):
        oracle.check_quantized(qs[example], x[:, example], recipe)


@everywhere
@pytest.mark.parametrize(
    ("shape", "block", "scale_dtype"),
    [
        ((5, 576), "row", "float32"),
        ((2, 9000), "row", E8M0),
        ((5, 640), (1, 128), "float32"),
        ((2, 8320), (1, 128), "float32"),
        ((9, 96), (1, 32), E8M0),
        ((5, 200), (1, 128), "float32"),
        ((5, 200), "tensor", "float32"),
    ],
    ids=str,
)
def test_the_norm_quantises_its_float32_result(run, implementation, shape, block, scale_dtype):
    x, residual, weight = (
        normal(0, shape, "bfloat16"),
        normal(1, shape, "bfloat16"),
        varied(shape[1:]),
    )
    recipe = Fp8(block=block, scale_dtype=scale_dtype)
    if implementation == "ffi" and jax.default_backend() == "gpu" and shape[1] == 200:
        pytest.skip("the float32 norm that comes first has no CUDA handler")
    q, total = run(jaxops.add_rms_norm, x, residual, weight, out_dtype=recipe)
    np.testing.assert_array_equal(total, x + residual)
    oracle.check_quantized(q, oracle.rms_norm(total, weight), recipe, slack=1e-6)


def test_the_quantising_norm_is_one_call():
    calls = jaxops.explain(
        jaxops.add_rms_norm, *[full((4, 256), 1)] * 2, out_dtype=Fp8(block=(1, 128))
    )
    assert [call.op for call in calls] == ["rms_norm"]


@each_fp8
def test_the_norm_takes_and_gives_plain_fp8(run, dtype):
    x, weight = normal(0, (3, 200), dtype), normal(1, 200, scale=1e5) * (np.arange(200) % 2 + 1e-4)
    weight = weight.astype("float32")
    oracle.check_rms_norm(run(jaxops.rms_norm, x, weight, out_dtype="float32"), x, weight)
    y, largest = run(jaxops.rms_norm, x, weight), float(jnp.finfo(dtype).max)
    assert y.dtype == dtype
    jaxops.testing.assert_max_ulp(y, np.clip(oracle.rms_norm(x, weight), -largest, largest), 0.5001)


def test_the_norm_and_allclose_take_a_quantized():
    q = jaxops.quantize(normal(0, (3, 64)))
    y = np.asarray(jaxops.rms_norm(q))
    assert y.dtype == "bfloat16"
    oracle.check_rms_norm(y, q)
    assert jaxops.allclose(q, oracle.exact(q))
    assert not jaxops.allclose(q, normal(0, (3, 64)))


THROUGH_QUANTISATION = [
    lambda x: jaxops.quantize(x).dequantize(),
    lambda x: jaxops.quantize(x).values.astype("float32"),
    lambda x: jaxops.quantize(x)[::-1].scale,
    lambda x: jaxops.quantize(x, scale=np.ones(2)).dequantize(),
    lambda x: jaxops.quantize(jnp.ones((2, 4)), scale=x[:, 0]).dequantize(),
    lambda x: jaxops.gemv(jaxops.quantize(x), jnp.full((4, 4), 0.25)).T,
    lambda x: jaxops.gemv(jnp.full((4, 4), 0.25), jaxops.quantize(x)),
    lambda x: jaxops.rms_norm(x, out_dtype=Fp8()).dequantize(),
    lambda x: jaxops.rms_norm(x, out_dtype=jnp.float8_e5m2).astype("float32"),
    lambda x: jaxops.Quantized(x.astype(jnp.float8_e5m2), 1.0, "tensor").dequantize(),
]


@pytest.mark.parametrize("through", THROUGH_QUANTISATION)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.remat], ids=["eager", "jit", "remat"])
def test_gradients_are_refused_unless_stopped(wrap, through):
    ones, stop = jnp.ones((2, 4)), jax.lax.stop_gradient
    for derivative in (jax.grad, jax.jacfwd):
        with pytest.raises(TypeError, match="stop_gradient"):
            derivative(wrap(lambda x: through(x).sum()))(ones)
    for cut in (lambda x: through(stop(x)), lambda x: stop(wrap(through)(x))):
        gradient = jax.grad(wrap(lambda x, cut=cut: (x * cut(x)).sum()))(ones)
        np.testing.assert_allclose(gradient, ones * through(ones), rtol=1e-5)


def test_the_straight_through_estimator():
    def fake_quantize(w):
        return (w + jax.lax.stop_gradient(jaxops.quantize(w).dequantize() - w)).sum()

    w = normal(0, (3, 8))
    for derivative in (jax.grad(fake_quantize), jax.jit(jax.jacfwd(fake_quantize))):
        np.testing.assert_array_equal(derivative(w), np.ones_like(w))


def test_the_sum_of_a_quantising_norm_has_a_gradient():
    gradient = jax.grad(lambda x: jaxops.add_rms_norm(x, 2 * x, out_dtype=Fp8())[1].sum())
    np.testing.assert_array_equal(gradient(normal(0, (3, 8))), np.full((3, 8), 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [1, 1e-36], ids=["usual", "with subnormals"])
@pytest.mark.parametrize(
    "recipe",
    [
        Fp8(),
        Fp8("float8_e5m2", (1, 128)),
        Fp8(block=(128, 128)),
        Fp8(block="tensor"),
        Fp8(block=(1, 32), scale_dtype=E8M0),
    ],
    ids=str,
)
def test_every_implementation_gives_the_same_bits(recipe, size, dtype):
    x = normal(0, (4096, 256), dtype, size)
    x[0] *= x.dtype.type(2**-12)
    expected = jax.device_get(jaxops.quantize(x, recipe, implementation="xla"))
    for implementation in ("ffi", "pallas") if ON_GPU else ("ffi",):
        actual = jaxops.quantize(x, recipe, implementation=implementation)
        jax.tree.map(assert_same_bits, actual, expected)
    # NumPy's division is the one that they all give.
    scales = oracle.spread(np.asarray(expected.scale, "float32"), recipe.block, x.shape)
    codes = oracle.to_fp8(x.astype("float32") / scales, recipe.dtype)
    np.testing.assert_array_equal(oracle.exact(expected.values), codes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Fp8("float16"), TypeError, "dtype is float16; use one of float8_e4m3fn"),
        (lambda: Fp8(block="rows"), ValueError, "block='rows'"),
        (lambda: Fp8(block=(0, 128)), ValueError, "two positive sizes"),
        (lambda: Fp8(block=128), ValueError, "block=128"),
        (lambda: Fp8(scale_dtype="float16"), TypeError, "scale_dtype is float16"),
        (lambda: jaxops.quantize(jnp.ones(4), jnp.float8_e5m2), TypeError, "must be a jaxops.Fp8"),
        (lambda: jaxops.quantize(jnp.ones((2, 4)), scale=jnp.ones(4)), ValueError, r"\(2, 1\)"),
        (lambda: jaxops.quantize(jnp.ones(4), Fp8(scale_dtype=E8M0), scale=3.0), TypeError, "e8m0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("implementation", ["ffi"] * (not ON_GPU))
@pytest.mark.parametrize(
    ("shape", "block"), [((3, 900, 5), (64, 1)), ((3, 900, 5), (7, 2)), ((2, 41, 2500), (8, 700))]
)
def test_the_cpu_rounds_in_runs_that_cross_rows_and_blocks(run, shape, block):
    x, recipe = varied(shape, "bfloat16"), Fp8(block=block)
    q = run(jaxops.quantize, x, recipe=recipe)
    scale = np.asarray(q.scale).repeat(block[0], 1).repeat(block[1], 2)[:, : shape[1], : shape[2]]
    expected = oracle.to_fp8(x.astype("float32") / scale, recipe.dtype)
    np.testing.assert_array_equal(oracle.exact(q.values), expected)
