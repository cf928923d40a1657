import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests import oracle
from tests.support import DTYPES, KERNELS, assert_same_bits, full, keeps_subnormals, normal

# Fewer threads than a warp, a warp, a block and a cluster for a row, each whole and ragged.
SHAPES = [(1, 1), (5, 3), (37, 128), (9, 225), (6, 576), (3, 1025), (2, 3, 4096), (2, 9000)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_meets_its_bound(run, shape, dtype):
    x, weight = normal(0, shape, dtype, 3), normal(1, shape[-1], dtype)
    y = run(jaxops.rms_norm, x, weight)
    assert y.dtype == x.dtype
    oracle.check_rms_norm(y, x, weight)


@given(st.integers(1, 20), st.integers(1, 3000), st.sampled_from(DTYPES), st.integers(0, 99))
def test_meets_its_bound_on_any_shape(run, rows, length, dtype, seed):
    x = normal(seed, (rows, length), dtype)
    oracle.check_rms_norm(run(jaxops.rms_norm, x), x)


@pytest.mark.parametrize("out_dtype", DTYPES)
def test_bias_offset_and_mixed_dtypes(run, out_dtype):
    x, weight, bias = normal(0, (5, 640), "bfloat16"), normal(1, 640), normal(2, 640, "float16")
    options = {"bias": bias, "weight_offset": 1.0, "eps": 1e-2}
    y = run(jaxops.rms_norm, x, weight, out_dtype=out_dtype, **options)
    assert y.dtype == out_dtype
    oracle.check_rms_norm(y, x, weight, **options)


@pytest.mark.parametrize(
    ("axis", "weight_shape"),
    [(-1, (3, 64)), (-1, (5, 1, 64)), (-1, (5, 3, 1)), ((1, 2), (3, 64)), ([2, 1], (5, 3, 1))],
    ids=str,
)
def test_weights_that_broadcast(run, axis, weight_shape):
    x, weight = normal(0, (5, 3, 64)), normal(1, weight_shape)
    y = run(jaxops.rms_norm, x, weight, axis=axis)
    oracle.check_rms_norm(y, x, weight, axis=tuple(np.atleast_1d(axis)))


@pytest.mark.parametrize(
    ("dtype", "value", "eps", "expected"),
    [
        ("float16", 300, 0, 1),
        ("float16", 0, 1e-8, 0),
        ("float16", 0, 1e-44, 0),
        ("bfloat16", 1e20, 0, 1),
        ("bfloat16", 1e-25, 0, 1),
        ("float32", 1e-3, 1e-6, 0.70710678),
        ("float32", 3e38, 1e-6, 1),
    ],
)
def test_constant_rows(run, dtype, value, eps, expected):
    y = run(jaxops.rms_norm, full((2, 96), value, dtype), eps=eps)
    np.testing.assert_allclose(y.astype(float), expected, rtol=1e-6)


@pytest.mark.parametrize("eps", [0, 1e-36, 1e-6, 1e38])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_of_every_magnitude(run, implementation, dtype, eps):
    lowest = -148 if keeps_subnormals(implementation) else -115
    exponents = np.arange(lowest, 126, 3)[:, None]
    x = np.ldexp(np.random.default_rng(0).uniform(1, 2, (len(exponents), 64)), exponents)
    x = x.astype(jnp.dtype(dtype))
    # A normalised value under 2^-126 may count as zero.
    x = x[abs(oracle.rms_norm(x, eps=eps)).min(-1) > 2.0**-126]
    oracle.check_rms_norm(run(jaxops.rms_norm, x, eps=eps), x, eps=eps)


def test_small_elements_of_a_huge_row(run):
    x = np.float32([[1e19, 3e19, 1.2345678e-18, 1.0]])
    oracle.check_rms_norm(run(jaxops.rms_norm, x), x)


@pytest.mark.parametrize("length", [4096, 65536])
def test_long_rows_of_one_value(run, length):
    x = full((1, length), 1.1)
    oracle.check_rms_norm(run(jaxops.rms_norm, x, eps=0), x, eps=0)


def test_rounds_once(run):
    y = run(jaxops.rms_norm, jnp.bfloat16([3, 4]), jnp.bfloat16([3, 3]), eps=0)
    assert y[1] == 3.390625


def test_nan_and_inf_spoil_their_own_row_only(run):
    x = normal(0, (7, 200))
    x[1, 199], x[4, 0] = np.nan, np.inf
    oracle.check_rms_norm(run(jaxops.rms_norm, x), x)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("length", [40, 225, 2048])
def test_a_row_has_the_same_bits_in_any_company(run, length):
    x = normal(0, (35, length))
    assert_same_bits(run(jaxops.rms_norm, x)[33], run(jaxops.rms_norm, x[33]))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_arrays(run, shape):
    assert run(jaxops.rms_norm, full(shape, 1), full(shape[1], 1)).shape == shape


@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "sum_dtype"),
    [(d, d, d) for d in DTYPES]
    + [("bfloat16", "float32", "float32"), ("bfloat16", "float16", "float32")],
)
def test_add_rms_norm_rounds_the_sum_first(run, implementation, dtype, residual_dtype, sum_dtype):
    x, residual = normal(0, (6, 1100), dtype), normal(1, (6, 1100), residual_dtype)
    weight = normal(2, 1100, dtype)
    y, total = run(jaxops.add_rms_norm, x, residual, weight)
    assert_same_bits(total, (x.astype("float32") + residual.astype("float32")).astype(sum_dtype))
    assert y.dtype == dtype
    oracle.check_rms_norm(y, total, weight)
    if implementation != "xla":
        assert_same_bits(y, run(jaxops.rms_norm, total, weight, out_dtype=dtype))


def test_float16_sums_overflow_and_stay_subnormal(run):
    x = np.float16([[6e4, 1], [6e-8, 1.2e-7]])
    y, total = run(jaxops.add_rms_norm, x, x, eps=0)
    with np.errstate(over="ignore"):
        assert_same_bits(total, x + x)
    oracle.check_rms_norm(y, total, eps=0)


def test_float64_keeps_its_precision():
    x = normal(0, (3, 100), "float64")
    with jax.enable_x64(True):
        oracle.check_rms_norm(np.asarray(jaxops.rms_norm(x, eps=2.0**-20)), x, eps=2.0**-20)
        np.testing.assert_allclose(
            jaxops.rms_norm(x * 1e200), oracle.rms_norm(x, eps=0), rtol=1e-14
        )


def test_input_as_users_have_it():
    clean = jaxops.rms_norm(jnp.float32([[3, 4]]), jnp.float32([1, 2]), eps=0.5)
    options = {"axis": np.int64(1), "eps": jnp.float32(0.5)}
    assert_same_bits(jaxops.rms_norm([[3, 4]], np.array([1.0, 2.0]), **options), clean)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": 1.0}, ValueError, r"x\[None\]"),
        ({"x": np.ones(8, "complex64")}, TypeError, "complex64; use one of float32"),
        ({"weight": np.ones(7)}, ValueError, r"weight has shape \(7,\).*\(8,\)"),
        ({"weight": 2.0}, ValueError, r"weight has shape \(\).*\(8,\)"),
        ({"weight": np.ones((4, 8))}, ValueError, r"axis=-1 .* axis=\(-2, -1\)"),
        ({"bias": np.ones(8), "axis": (0, 1)}, ValueError, r"bias has shape \(8,\).*\(4, 8\)"),
        ({"bias": np.ones((2, 4, 8)), "axis": 1}, ValueError, r"\(2, 4, 8\)"),
        ({"axis": 2}, ValueError, "axis=2 .* from -2 to 1"),
        ({"axis": (1, -1)}, ValueError, "different axes"),
        ({"axis": ()}, ValueError, "one or more"),
        ({"axis": 1.5}, TypeError, "axis=1.5"),
        ({"eps": -1}, ValueError, "eps=-1.0"),
        ({"eps": np.nan}, ValueError, "eps=nan"),
        ({"eps": None}, TypeError, "eps=None"),
        ({"weight_offset": 1}, ValueError, "needs a weight"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is int8"),
        ({"implementation": "triton"}, ValueError, "'triton' is unknown"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxops.rms_norm(**{"x": np.ones((4, 8))} | arguments)


def test_bad_residual_and_traced_eps():
    with pytest.raises(ValueError, match=r"residual has shape \(8,\) and x has \(4, 8\)"):
        jaxops.add_rms_norm(np.ones((4, 8)), np.ones(8))
    with pytest.raises(TypeError, match="mark it static"):
        jax.jit(lambda eps: jaxops.rms_norm(np.ones(8), eps=eps))(1e-6)
