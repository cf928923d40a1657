import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops import Quantized
from tests import oracle
from tests.support import FP8_ON_EACH, normal

each_fp8 = pytest.mark.parametrize(("implementation", "dtype"), FP8_ON_EACH)
everywhere = pytest.mark.parametrize("implementation", ["pallas", "ffi", "xla"])


def weights(shape, block, scale_dtype="float32", dtype="float8_e4m3fn"):
    sizes = {"tensor": shape[-2:], "row": (1, shape[-1]), "column": (shape[-2], 1)}.get(
        block, block
    )
    grid = (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], sizes, strict=True)))
    scale = (4.0 ** normal(5, grid)).astype(scale_dtype)
    return Quantized(normal(0, shape, dtype, 30), scale, block)


@each_fp8
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32"])
def test_all_codes_decode_exactly(run, dtype, trans, x_dtype):
    a = np.zeros((256, 256), np.uint8)
    np.fill_diagonal(a, np.arange(256))
    a = a.view(dtype)
    result = run(jaxops.gemv, a, np.ones(256, x_dtype), trans=trans, out_dtype="float32")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result, np.diag(a).astype(float))


@everywhere
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("size", [2.0**-100, 1.0, 65535.0, 65536.0, 2.0**100])
def test_finite_codes_times_any_size(run, trans, size):
    codes = np.arange(256, dtype=np.uint8).view("float8_e4m3fn")
    codes = codes[np.isfinite(codes)]
    x = np.full(len(codes), size, "float32")
    result = run(jaxops.gemv, np.diag(codes), x, trans=trans)
    np.testing.assert_array_equal(result, codes.astype(float) * size)


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
@pytest.mark.parametrize("trans", "NT")
def test_one_nan_in_a_large_matrix_spoils_one_output(run, trans):
    a = np.ones((1500, 1500), "float8_e4m3fn")
    a[1499, 1499] = np.nan
    result = run(jaxops.gemv, a, np.ones(1500, "float32"), trans=trans)
    np.testing.assert_array_equal(result, [1500] * 1499 + [np.nan])


@everywhere
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("shape", "block", "scale_dtype", "vectors", "x_dtype"),
    [
        ((260, 320), "tensor", "float32", 1, "bfloat16"),
        ((260, 320), "row", "bfloat16", 3, "bfloat16"),
        ((260, 320), "column", "float32", 2, "float16"),
        ((320, 576), (128, 128), "float32", 1, "bfloat16"),
        ((320, 576), (128, 128), "float32", 11, "float16"),
        ((130, 301), (128, 128), "float32", 16, "bfloat16"),
        ((130, 300), (128, 128), "float32", 1, "float32"),
        ((70, 4360), (128, 128), "float32", 1, "float32"),
        ((260, 1100), (16, 12), "float32", 5, "float32"),
        ((72, 512), (1, 128), "float32", 8, "bfloat16"),
        ((260, 288), (1, 32), "float8_e8m0fnu", 4, "bfloat16"),
        ((11, 50), (3, 7), "float8_e8m0fnu", 2, "float32"),
        ((9, 40), "row", "float32", 35, "bfloat16"),
    ],
    ids=str,
)
def test_scales_are_applied(run, shape, block, scale_dtype, vectors, x_dtype, trans):
    a, x = weights(shape, block, scale_dtype), normal(1, (vectors, shape[trans == "N"]), x_dtype)
    y = normal(2, shape[trans == "T"])
    options = {"alpha": 0.5, "trans": trans}
    oracle.check_gemv(run(jaxops.gemv, a, x, y, **options), a, x, y, **options)


@pytest.mark.parametrize("implementation", ["ffi"])
@pytest.mark.parametrize(
    ("shape", "block", "dtype", "vectors", "x_dtype"),
    [
        ((37, 1168), (16, 64), "float8_e4m3fnuz", 8, "bfloat16"),
        ((16, 16), "row", "float8_e5m2fnuz", 3, "float16"),
        ((21, 16400), (1, 128), "float8_e5m2", 11, "bfloat16"),
    ],
    ids=str,
)
def test_several_vectors_along_rows(run, shape, block, dtype, vectors, x_dtype):
    a, x = weights(shape, block, dtype=dtype), normal(1, (vectors, shape[1]), x_dtype)
    a = Quantized(a.values.at[9, -1].set(np.nan), a.scale, block)
    oracle.check_gemv(run(jaxops.gemv, a, x, out_dtype="float32"), a, x)


@everywhere
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 600)),
    st.sampled_from(["row", "column", (128, 128), (1, 32), (64, 16)]),
    st.integers(1, 16),
    st.sampled_from("NT"),
)
def test_any_shape(run, shape, block, vectors, trans):
    a, x = weights(shape, block), normal(1, (vectors, shape[trans == "N"]), "bfloat16")
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans), a, x, trans=trans)


@pytest.mark.parametrize("implementation", ["pallas", "ffi"])
@pytest.mark.parametrize("trans", "NT")
def test_long_sums_of_one_value(run, trans):
    shape = (8, 140000) if trans == "N" else (140000, 8)
    a = Quantized(np.full(shape, 1.125, "float8_e4m3fn"), 1.1, "tensor")
    x = np.full(140000, 1.1, "float32")
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans), a, x, trans=trans)


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
class TestSumsThatOverflowBeforeTheirScales:
    def test_ones_times_large_values(self, run):
        a = jaxops.quantize(jnp.ones((2, 32)), jaxops.Fp8("float8_e5m2"))
        np.testing.assert_allclose(run(jaxops.gemv, a, np.full(32, 1e34, "float32")), 3.2e35, 1e-6)

    @pytest.mark.parametrize("trans", "NT")
    @pytest.mark.parametrize("block", ["tensor", "row", "column", (1, 32), (16, 12)], ids=str)
    @pytest.mark.parametrize(
        ("dtype", "shape", "vectors"),
        [("float8_e4m3fn", (2, 1040, 64), 1), ("float8_e5m2", (2, 35, 301), 5)],
        ids=str,
    )
    def test_every_block(self, run, dtype, shape, vectors, block, trans):
        stack = jaxops.quantize(normal(0, shape, scale=1e-6), jaxops.Fp8(dtype, block))
        # Only the last vector is large.
        x = normal(1, (vectors, shape[1 + (trans == "N")]))
        x[-1] *= 3e37
        y, options = normal(2, shape[1 + (trans == "T")]), {"alpha": 0.5, "trans": trans}
        result = run(jaxops.gemv, stack, x, y, index=1, **options)
        oracle.check_gemv(result, oracle.exact(stack)[1], x, y, **options)

    @pytest.mark.parametrize("trans", "NT")
    def test_a_large_scale_times_a_large_vector(self, run, trans):
        block = "column" if trans == "N" else "row"
        a = Quantized(np.full((32, 32), 2.0**-14, "float8_e5m2"), np.full(32, 100.0), block)
        x = np.full(32, 1e37, "float32")
        oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans), a, x, trans=trans)

    @pytest.mark.parametrize("trans", "NT")
    def test_nans_and_infinities_come_through(self, run, trans):
        values = np.full((32, 32), 57344, "float8_e5m2")
        values[0, 5], values[1, 5] = np.nan, -np.inf
        a = Quantized(values if trans == "N" else values.T, 1 / 57344, "tensor")
        x = np.full((4, 32), 1e34, "float32")
        x[1, 9], x[2, 9], x[3] = np.nan, -np.inf, 1e38
        result = run(jaxops.gemv, a, x, trans=trans)
        nan, inf = np.nan, np.inf
        expected = [[nan, -inf, 3.2e35], [nan, nan, nan], [nan, -inf, -inf]]
        np.testing.assert_allclose(result[:3, :3], expected, 1e-6)
        assert np.all(result[3, 2:] == inf)


@everywhere
def test_fp8_on_both_sides_gives_bfloat16(run):
    result = run(jaxops.gemv, jnp.ones((2, 512), "float8_e4m3fn"), jnp.ones(512, "float8_e4m3fn"))
    assert (result.dtype, result.tolist()) == ("bfloat16", [512, 512])


@everywhere
@pytest.mark.parametrize("block", ["tensor", "row", (1, 128)], ids=str)
def test_quantised_vectors(run, block):
    a, x = weights((16, 256), "row"), weights((3, 256), block, dtype="float8_e5m2")
    oracle.check_gemv(run(jaxops.gemv, a, x, alpha=np.float32([1, 2, 3])), a, x, alpha=[1, 2, 3])


@everywhere
@pytest.mark.parametrize("trans", "NT")
def test_gradient_for_x(run, trans):
    a, x, cotangent = weights((256, 256), (128, 128)), normal(1, (2, 256)), normal(2, (2, 256))

    def gradient(a, x, **options):
        return jax.vjp(lambda x: jaxops.gemv(a, x, trans=trans, **options), x)[1](cotangent)[0]

    oracle.check_gemv(run(gradient, a, x), a, cotangent, trans="T" if trans == "N" else "N")


@pytest.mark.parametrize("trans", "NT")
def test_many_vectors_widen_one_tile_at_a_time(trans):
    a = weights((4100, 4000), (128, 128))
    x = normal(1, (17, a.shape[trans == "N"]))
    program = jax.jit(lambda a, x: jaxops.gemv(a, x, trans=trans, implementation="xla"))
    oracle.check_gemv(np.asarray(program(a, x)), a, x, trans=trans)
    # cuBLAS's workspace counts too.
    assert program.lower(a, x).compile().memory_analysis().temp_size_in_bytes < 4 * 4100 * 4000


@everywhere
@pytest.mark.parametrize("block", ["tensor", (4, 16)], ids=str)
def test_index_picks_the_scales_too(run, block):
    stack, x, index = weights((3, 10, 40), block), normal(1, 40, "bfloat16"), np.array([2, 0, -2])
    oracle.check_gemv(run(jaxops.gemv, stack, x, index=index), oracle.exact(stack)[index], x)


@everywhere
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 1)], ids=str)
def test_vmap(run, axes):
    stack, xs = weights((3, 10, 40), (4, 16)), normal(1, (3, 40))
    a = stack if axes[0] == 0 else stack[0]
    x = {0: xs, None: xs[0], 1: xs.T}[axes[1]]
    mapped = run(lambda a, x, **o: jax.vmap(lambda a, x: jaxops.gemv(a, x, **o), axes)(a, x), a, x)
    oracle.check_gemv(mapped, a, xs[0] if axes[1] is None else xs)
