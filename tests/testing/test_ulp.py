import fractions
import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxops
from jaxops.testing import UlpReport, assert_max_ulp, ulp_error, ulp_report

INF, NAN = np.inf, np.nan
SMALL_DTYPES = ["float16", "bfloat16", "float4_e2m1fn"] + [
    f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
]


@np.errstate(invalid="ignore")
def finite_values(dtype):
    dtype = jnp.dtype(dtype)
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"uint{8 * dtype.itemsize}")
    values = codes.view(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("dtype", SMALL_DTYPES)
def test_all_neighbours_are_one_apart(dtype):
    values = finite_values(dtype)
    low, high = values[:-1], values[1:]
    np.testing.assert_array_equal(ulp_error(low.astype(dtype), high), 1)
    np.testing.assert_array_equal(ulp_error(high.astype(dtype), low), 1)
    np.testing.assert_array_equal(ulp_error(low.astype(dtype), 0.75 * low + 0.25 * high), 0.25)
    assert ulp_error(values[0].astype(dtype), values[-1]) == len(values) - 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_neighbours_are_one_apart(dtype):
    limits = np.finfo(dtype)
    values = np.array(
        [0, limits.smallest_subnormal, limits.tiny, 1, -1, 2, 3.3, -limits.max], dtype
    )
    np.testing.assert_array_equal(ulp_error(values, np.nextafter(values, dtype(INF))), 1)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(ulp_error(values, np.nextafter(values, dtype(-INF))), 1)


def test_correct_rounding_scores_at_most_half():
    reference = np.exp(np.random.default_rng(0).uniform(-110, 88, 10000))
    assert 0.49 < ulp_report(reference.astype(np.float32), reference).max <= 0.5


@pytest.mark.parametrize(
    ("actual", "reference", "expected"),
    [
        (np.float16(NAN), NAN, 0),
        (np.float16(NAN), 1, INF),
        (np.float16(1), NAN, INF),
        (np.float16(NAN), INF, INF),
        (np.float16(INF), INF, 0),
        (np.float16(INF), 65504, 1),
        (np.float16(INF), 1e9, 0),
        (np.float16(65504), 1e9, 1),
        (np.float64(-INF), -INF, 0),
        (np.float16(-0.0), 0, 0),
        (jnp.float8_e4m3fn(448), 464, 0.5),
        (np.int64(2**62 + 1), np.int64(2**62), 1),
        (np.uint64(2**63 + 2), np.int64(2**63 - 1), 3),
        (np.int8(-128), 127.5, 255.5),
        (np.int32(1), NAN, INF),
        (np.complex64(1 + 2.0**-23 * 1j), 1, 1),
        (np.complex64(complex(1, NAN)), 1, INF),
    ],
)
def test_special_values(actual, reference, expected):
    assert ulp_error(actual, reference) == expected


def test_magnitude_sets_the_gap():
    assert ulp_error(np.float32(2.0**-20), 0, magnitude=-1.5) == 8
    assert ulp_error(np.float32(-(2.0**-20)), 2.0**-20, magnitude=1) == 16
    assert ulp_error(np.float64(1e300), 1e300, magnitude=0) == 0


def test_reports_merge():
    first = ulp_report(np.float16([[1, 2], [2048, 4]]), [[1, 2], [2049, 4]])
    second = ulp_report(np.float16([2048, 2048]), [2048, 2054])
    merged = UlpReport() + first + second
    assert (first.worst_index, merged.worst_index) == ((1, 0), (1,))
    assert (merged.count, merged.max, merged.mean) == (6, 3, pytest.approx(3.5 / 6))
    assert {edge: n for edge, n in merged.histogram.items() if n} == {0: 4, 0.5: 1, 4: 1}


def test_a_report_never_drops_nan():
    report = ulp_report(np.float32([1, NAN]), 1)
    assert (report.max, report.mean, report.histogram[INF]) == (INF, INF, 1)
    assert ulp_report(np.float32([]), []).max == 0


def test_a_report_takes_bounded_memory():
    actual = np.ones((2000, 2000), np.float32)
    actual[1999, 1998] = 2
    tracemalloc.start()
    report = ulp_report(actual, 1.0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.worst_index == (1999, 1998)
    assert peak < actual.nbytes


def test_a_failed_assertion_says_what_and_where():
    actual = {"good": np.float16([1]), "bad": np.float16([2048, 2048, 2048])}
    reference = {"good": [1], "bad": [2048, 2052, 2054]}
    assert_max_ulp(actual, reference, 3)
    message = r"^actual\['bad'\]: 2 of 3 .* 1 ULP: max 3 ULP at \(2,\), where 2048.0 should be 2054"
    with pytest.raises(AssertionError, match=message):
        assert_max_ulp(actual, reference, 1)
    assert_max_ulp(actual, reference, 1, magnitude=8192)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones(3), np.ones((3, 1)), 1), ValueError, r"reference has shape \(3, 1\)"),
        ((np.ones(1), [fractions.Fraction(1, 3)], 1), TypeError, "dtype object"),
        ((np.ones(1), 1j, 1), TypeError, "reference is complex"),
        ((np.ones(1), 1, NAN), ValueError, "max_ulp=nan"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        assert_max_ulp(*arguments)


def test_a_quantized_is_compared_by_its_values():
    def quantized(values, scale):
        return jaxops.Quantized(np.array(values, "float8_e4m3fn"), scale, "row")

    with pytest.raises(AssertionError, match=r"\['w'\]: 1 of 1 .* nan should be 448"):
        assert_max_ulp({"w": quantized([np.nan], 1)}, {"w": quantized([448], 1)}, 1)
    assert_max_ulp(quantized([1, 3], 4), quantized([4, 12], 1), 0)
    assert_max_ulp(np.float32([4, 12]), quantized([1, 3], 4), 0)
    errors = ulp_error(quantized([[1], [1], [1], [1]], [4, 4, 0, 0]), [[4.25], [-4], [0], [1]])
    assert errors.ravel().tolist() == [0.5, 112, 0, np.inf]
