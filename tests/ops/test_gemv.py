import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests import oracle
from tests.support import DTYPES, KERNELS, assert_same_bits, full, normal


def operands(outputs, terms, trans, dtype="float32", vectors=()):
    shape = (outputs, terms) if trans == "N" else (terms, outputs)
    return normal(0, shape, dtype), normal(1, (*vectors, terms), dtype)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("outputs", "terms", "dtype"),
    [(1, 1, "float32"), (10, 7, "float16"), (33, 225, "bfloat16"), (5, 4099, "float32")]
    + [(72, 1088, dtype) for dtype in DTYPES]
    + [(128, 1088, "bfloat16"), (1, 70000, "bfloat16"), (300, 2, "float32")],
)
def test_one_vector(run, outputs, terms, dtype, trans):
    a, x = operands(outputs, terms, trans, dtype)
    result = run(jaxops.gemv, a, x, trans=trans)
    assert result.dtype == dtype
    oracle.check_gemv(result, a, x, trans=trans)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("outputs", "terms", "vectors", "dtype"),
    [
        (24, 576, 2, "bfloat16"),
        (41, 1161, 3, "float16"),
        (70, 322, 8, "bfloat16"),
        (72, 600, 13, "bfloat16"),
        (64, 4160, 5, "float16"),
        (128, 4224, 16, "bfloat16"),
        (5, 9, 4, "bfloat16"),
        (20, 700, 3, "float32"),
        (20, 700, 16, "float32"),
    ],
)
def test_several_vectors(run, outputs, terms, vectors, dtype, trans):
    a, x = operands(outputs, terms, trans, dtype, (vectors,))
    y, alpha = normal(2, (vectors, outputs), dtype), normal(3, vectors)
    options = {"alpha": alpha, "beta": -0.5, "trans": trans}
    oracle.check_gemv(run(jaxops.gemv, a, x, y, out_dtype="float32", **options), a, x, y, **options)


@given(
    st.integers(1, 100),
    st.integers(1, 3000),
    st.integers(1, 16),
    st.sampled_from("NT"),
    st.sampled_from(DTYPES),
)
def test_any_shape(run, outputs, terms, vectors, trans, dtype):
    a, x = operands(outputs, terms, trans, dtype, (vectors,))
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans), a, x, trans=trans)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    "batches",
    [
        ((3,), (3,), (3,), (3,)),
        ((3,), (), (), ()),
        ((3,), (5, 3), (), ()),
        ((2, 1), (2, 3), (3,), (2, 1)),
        ((2,), (3, 1), (), (3, 2)),
        ((1, 2, 1), (2, 1, 1), (2,), ()),
        ((), (), (), (4,)),
    ],
    ids=str,
)
def test_batches_broadcast(run, batches, trans):
    a, x = normal(0, (*batches[0], 12, 12), "bfloat16"), normal(1, (*batches[1], 12), "bfloat16")
    y, alpha = normal(2, (*batches[2], 12)), normal(3, batches[3])
    options = {"alpha": alpha, "beta": 2 * alpha, "trans": trans}
    oracle.check_gemv(run(jaxops.gemv, a, x, y, **options), a, x, y, **options)


def test_a_batch_of_large_matrices(run):
    a, x = normal(0, (2, 1024, 64), "bfloat16"), normal(1, 1024, "bfloat16")
    oracle.check_gemv(run(jaxops.gemv, a, x, trans="T"), a, x, trans="T")


def test_more_vectors_become_a_matrix_product():
    a, x = operands(9, 50, "N", "bfloat16", (17,))
    oracle.check_gemv(np.asarray(jaxops.gemv(a, x)), a, x)


@pytest.mark.parametrize(
    ("a_dtype", "x_dtype", "expected"),
    [
        ("bfloat16", "float32", "float32"),
        ("float32", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
    ],
)
def test_mixed_dtypes(run, a_dtype, x_dtype, expected):
    a, x = normal(0, (9, 520), a_dtype), normal(1, (2, 520), x_dtype)
    result = run(jaxops.gemv, a, x)
    assert result.dtype == expected
    oracle.check_gemv(result, a, x)


@pytest.mark.parametrize("trans", "NTC")
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_wide_and_complex_dtypes(dtype, trans):
    unit = 1j if "complex" in dtype else 1
    a, x, y = (
        (normal(i, s, "float64") + unit * normal(i + 5, s, "float64")).astype(dtype)
        for i, s in enumerate([(30, 30), 30, 30])
    )
    options = {"alpha": 1.5 + 0.5 * unit, "beta": -0.5 * unit, "trans": trans}
    with jax.enable_x64(True):
        result = np.asarray(jaxops.gemv(a, x, y, **options))
    assert result.dtype == dtype
    oracle.check_gemv(result, a, x, y, **options)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(("dtype", "vectors"), [("float32", 1), ("float16", 2)])
def test_long_sums_of_one_value(run, dtype, vectors, trans):
    a, x = (
        full((8, 2**17) if trans == "N" else (2**17, 8), 1.1, dtype),
        full((vectors, 2**17), 1.1, dtype),
    )
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans, out_dtype="float32"), a, x, trans=trans)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 3])
def test_an_infinity_in_the_overlap_counts_once(run, vectors, trans):
    a, x = operands(16, 200, trans, "bfloat16", (vectors,))
    (a if trans == "N" else a.T)[3, 120] = x[0, 126] = np.inf
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans), a, x, trans=trans)


def test_zero_factors_ignore_nan(run):
    def traced(a, y, alpha, beta, **options):
        return jaxops.gemv(a, np.ones(2), y, alpha=alpha, beta=beta, **options)

    a, nan = np.float32([[1, 2], [3, 4]]), np.float32([np.nan, np.nan])
    np.testing.assert_array_equal(run(traced, a, nan, 1.0, 0.0), [3, 7])
    np.testing.assert_array_equal(run(traced, a * nan, a[0], 0.0, 2.0), [2, 4])
    np.testing.assert_array_equal(run(jaxops.gemv, a * nan, nan, nan, alpha=0, beta=0), [0, 0])


def test_empty_arrays(run):
    np.testing.assert_array_equal(
        run(jaxops.gemv, full((2, 0), 1), full(0, 1), full(2, 3), beta=2), 6
    )
    assert run(jaxops.gemv, full((0, 2), 1), full(2, 1)).shape == (0,)
    assert run(jaxops.gemv, full((0, 3, 2), 1), full(2, 1)).shape == (0, 3)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("alpha", [0.0, 1.5])
def test_gradients(run, alpha, trans):
    a, x = operands(6, 40, trans, vectors=(3,))
    y, cotangent, beta = normal(2, 6), normal(3, (3, 6)), alpha / 2

    def gradients(*primals, **options):
        def call(a, x, y, alpha, beta):
            return jaxops.gemv(a, x, y, alpha=alpha, beta=beta, trans=trans, **options)

        return jax.vjp(call, *primals)[1](cotangent)

    da, dx, dy, dalpha, dbeta = run(gradients, a, x, y, alpha, beta)
    oracle.check_gemv(dx, a, cotangent, alpha=alpha, trans="T" if trans == "N" else "N")
    g = oracle.exact(cotangent)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    close(da if trans == "N" else da.T, alpha * g.T @ oracle.exact(x))
    close(dy, beta * g.sum(0))
    close(dalpha, np.sum(g * oracle.gemv(a, x, trans=trans)))
    close(dbeta, np.sum(g * y))


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("size", [8, 64])
def test_jacobian_is_exact(jacobian, size):
    a = full((size, size), 1 + 2.0**-12)
    assert_same_bits(jacobian(functools.partial(jaxops.gemv, a))(jnp.ones(size)), a)


def test_input_as_users_have_it():
    clean = jaxops.gemv(jnp.float32([[1, 2], [3, 4]]), jnp.float32([1, 1]), alpha=jnp.float32(2))
    assert_same_bits(jaxops.gemv([[1, 2], [3, 4]], np.ones(2), alpha=2), clean)
    assert (
        jaxops.gemv(jnp.bfloat16([[1]]), jnp.bfloat16([1]), alpha=np.float32(2)).dtype == "bfloat16"
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.ones(4)}, ValueError, r"a has shape \(4,\)"),
        (
            {"x": np.ones(5)},
            ValueError,
            r"x has shape \(5,\), but a has shape \(3, 4\).*\(\.\.\., 4\)",
        ),
        ({"x": 1.0}, ValueError, r"x has shape \(\)"),
        ({"trans": "T"}, ValueError, r"trans='T', so x must have shape \(\.\.\., 3\)"),
        ({"y": np.ones(4)}, ValueError, r"y has shape \(4,\)"),
        ({"x": np.ones((2, 4)), "alpha": np.ones(3)}, ValueError, r"x \(2,\), alpha \(3,\)"),
        ({"trans": "H"}, ValueError, "'H' is unknown; use 'N'"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype is int32"),
        ({"alpha": 1j, "out_dtype": "float32"}, TypeError, "complex operands is float32"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxops.gemv(**{"a": np.ones((3, 4)), "x": np.ones(4)} | arguments)
