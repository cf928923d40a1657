import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests import oracle
from tests.support import DTYPES, full, keeps_subnormals, normal

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "float32"), ((7,), "float16"), ((205, 35), "bfloat16"), ((10, 10, 100), "float16")]
    + [((150001,), dtype) for dtype in DTYPES],
    ids=str,
)
def test_finds_one_mismatch_anywhere(run, shape, dtype):
    a = normal(0, shape, dtype)

    def verdicts(a, positions, **options):
        def with_mismatch_at(position):
            b = a.ravel().at[position].add(1, mode="drop").reshape(shape)
            return jaxops.allclose(a, b, **options)

        return jax.lax.map(with_mismatch_at, positions)

    positions = np.array([0, a.size // 2, max(a.size - 2, 0), a.size - 1, a.size])
    assert run(verdicts, a, positions).tolist() == [False, False, False, False, True]


# a, b, rtol, atol
PAIRS = [
    (3e38, -3e38, 1.5, 0),
    (3e38, -3e38, 2, 0),
    (3e38, -3e38, 1, 3.1e38),
    (1.5, 1, 0.5, 0),
    (1.5, 1, 0.25, 0.25),
    (1.5, 1, 0, 0.49999),
    (1, 1.5, 0.4, 0),
    (1.5, 1, 0.4, 0),
    (0, -0.0, 0, 0),
    (3e-36, 1e-36, 1.99, 0),
    (INF, INF, 0, 0),
    (INF, -INF, 1, 1),
    (1, INF, 1, 1),
    (INF, 3e38, 3e38, 1),
    (INF, 1, 0, INF),
    (1, 0, INF, 0),
    (NAN, NAN, 1, 1),
    (NAN, 1, 1, INF),
    (1, 1, NAN, 0),
]
SUBNORMAL_PAIRS = [(2.8e-45, 1.4e-45, 0.6, 0), (2.8e-45, 1.4e-45, 1, 0), (1.4e-45, 0, 0, 0)]


@pytest.mark.parametrize("equal_nan", [False, True])
def test_hard_pairs(run, implementation, equal_nan):
    pairs = np.float32(PAIRS + SUBNORMAL_PAIRS * keeps_subnormals(implementation))

    def verdicts(pairs, **options):
        return jax.vmap(lambda pair: jaxops.allclose(*pair, equal_nan, **options))(pairs)

    assert run(verdicts, pairs).tolist() == [oracle.allclose(*pair, equal_nan) for pair in pairs]


def test_does_not_round_in_the_input_dtype(run):
    a, b = full(40, 1.1015625, "bfloat16"), full(40, 1, "bfloat16")
    assert not run(jaxops.allclose, a, b, rtol=0, atol=0.1014)
    assert run(jaxops.allclose, a, b, rtol=0, atol=0.1015625)


@given(st.integers(1, 40000), st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.floats(0.5, 1.5))
def test_agrees_with_float64(run, size, a_dtype, b_dtype, factor):
    b = normal(0, size, b_dtype)
    a = (b + normal(1, size, scale=0.01)).astype(a_dtype)
    excess = np.max(abs(oracle.exact(a) - oracle.exact(b)) - 1e-3 * abs(oracle.exact(b)))
    atol = np.float32(abs(excess) * (factor + 1e-3))
    assert run(jaxops.allclose, a, b, 1e-3, atol) == oracle.allclose(a, b, 1e-3, atol)


def test_infinities_do_not_end_the_search(run):
    a = full(100000, -INF)
    assert run(jaxops.allclose, a, a)
    assert not run(jaxops.allclose, a, np.append(a[1:], np.float32(0)))


def test_against_a_scalar(run):
    a = full((30, 70), 2, "bfloat16")
    assert run(jaxops.allclose, a, 2.0)
    a[29, 69] = 3
    assert not run(jaxops.allclose, 2.0, a)


def test_a_tolerance_for_each_element(run):
    a, atol = np.arange(300, dtype="float32"), np.arange(300, dtype="float32")
    assert run(jaxops.allclose, a, 0.0, 0.0, atol)
    assert not run(jaxops.allclose, a, 0.0, 0.0, atol[::-1])


def test_broadcasts_as_numpy_does():
    assert jaxops.allclose(np.float32([[1, 2]] * 3), np.float32([1, 2]))
    assert not jaxops.allclose(np.float32([[1], [2]]), np.float32([1, 2]))


def test_empty_arrays_are_close(run):
    assert run(jaxops.allclose, full((0, 3), 1), full(3, 2))


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        (np.int32(2**24 + 1), np.int32(2**24), {"rtol": 0, "atol": 0}, False),
        (np.int64(2**62 + 1), np.int64(2**62), {"rtol": 0, "atol": 0}, False),
        (np.int64(2**62 + 1), np.uint64(2**62), {"rtol": 0, "atol": 1}, True),
        (np.uint64(2**64 - 1), np.int8(-1), {}, False),
        (np.int8(127), np.int8(-128), {"atol": 2}, False),
        (np.array([True]), 1, {}, True),
        (np.array([1e300]), np.array([2e300]), {}, False),
        (np.array([1 + 1e-12]), jnp.ones(1), {"rtol": 0, "atol": 1e-13}, False),
        (np.array([1e-60]), np.array([2e-60]), {"atol": 1e-59}, True),
        (jnp.float32(0.1), 0.1, {"rtol": 0, "atol": 0}, False),
        (jnp.float32(3e38), jnp.float32(-3e38), {"atol": 4e38}, False),
        (jnp.float8_e4m3fn(1), jnp.float32(1), {}, True),
        (np.complex64(3e38 + 3e38j), np.complex64(3e38 - 3e38j), {"rtol": 1.4}, False),
        (np.complex64(3 + 4j), 0, {"atol": 5}, True),
        ([1, 2.0], (1.0, 2), {}, True),
    ],
)
@pytest.mark.parametrize("transform", [lambda call: call, jax.jit], ids=["eager", "jit"])
def test_other_dtypes_keep_their_precision(transform, a, b, options, expected):
    verdict = transform(lambda: jaxops.allclose(a, b, **options))()
    assert (verdict.dtype, verdict.shape, bool(verdict)) == (bool, (), expected)


def test_a_traced_array_against_numpy_float64():
    check = jax.jit(jax.vmap(lambda a: jaxops.allclose(a, np.array([1 + 1e-9]), 0, 5e-10)))
    assert check(jnp.ones((2, 1))).tolist() == [False, False]


def test_has_no_derivative(run):
    def gradient(a, **options):
        return jax.grad(lambda a: jnp.where(jaxops.allclose(a, 1.0, **options), a.sum(), 0))(a)

    np.testing.assert_array_equal(run(gradient, full(3, 1)), 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.ones(4)}, ValueError, r"a \(3,\), b \(4,\)"),
        ({"b": None}, TypeError, "got None"),
        ({"b": "one"}, TypeError, "got 'one'"),
        ({"atol": 1j}, TypeError, "atol is complex"),
        ({"equal_nan": np.ones(2)}, TypeError, "equal_nan="),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxops.allclose(**{"a": np.ones(3), "b": np.ones(3)} | arguments)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sees_a_cast_in_the_same_program(run, dtype):
    def is_unchanged(a, **options):
        return jaxops.allclose(a.astype(dtype), a, 0.0, 0.0, **options)

    assert not run(is_unchanged, full(8, 1 + 2.0**-20))
