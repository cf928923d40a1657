import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.testing import sweep
from tests.support import FP8S


def seen_by(dtype, **options):
    """The inputs of a sweep, one row an argument."""
    batches = []

    def reference(*arguments):
        batches.append(arguments)
        return arguments[0]

    report = sweep(lambda first, *_: first, reference, dtype, **options)
    inputs = np.concatenate(batches, axis=1)
    assert (report.count, report.max) == (inputs.shape[1], 0)
    return report, inputs


@pytest.mark.parametrize(
    ("dtype", "arity", "count"),
    [("float16", 1, 2**16), ("bfloat16", 1, 2**16), ("int8", 2, 2**16), ("float4_e2m1fn", 3, 2**12)]
    + [(dtype, 2, 2**16) for dtype in FP8S],
)
def test_small_dtypes_are_exhausted(dtype, arity, count):
    report, inputs = seen_by(dtype, arity=arity)
    assert (report.exhaustive, report.count) == (True, count)
    numbers = inputs[:, ~np.isnan(inputs).any(0)]
    assert np.unique(numbers.view(np.int64), axis=1).shape == numbers.shape


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_special_values_are_crossed_and_random_ones_are_seeded(dtype):
    report, (a, b) = seen_by(dtype, arity=2, samples=1000)
    assert not report.exhaustive
    assert np.any(np.isnan(a) & (b == -np.inf))
    assert np.any((a == 0) & np.signbit(a) & (b == float(jnp.finfo(dtype).max)))
    random = abs(a[-1000:])
    assert min(np.mean(random > 1e10), np.mean(random < 1e-10), np.mean(abs(random - 4) < 4)) > 0.1
    np.testing.assert_array_equal(seen_by(dtype, arity=2, samples=1000)[1][0], a)
    assert np.any(seen_by(dtype, arity=2, samples=1000, seed=1)[1][0, -1000:] != a[-1000:])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
def test_each_argument_stays_in_its_domain(dtype):
    domain = [(-300.1, -20.1), (0.1, np.inf), (-3, 3)]
    _, inputs = seen_by(dtype, arity=3, domain=domain, samples=5000)
    for values, (low, high) in zip(inputs, domain, strict=True):
        assert low <= values.min() < values.max() <= high


def off_at_three(x):
    return jnp.where(x == 3, 3.25, x)


def test_the_report_and_the_failure_name_the_worst_input():
    report = sweep(off_at_three, np.positive, "bfloat16", domain=(1, 8))
    assert (report.max, report.worst_input) == (16, (3.0,))
    with pytest.raises(AssertionError, match=r"1 of 385 .* input \(3.0,\), where 3.25 should be 3"):
        sweep(off_at_three, np.positive, "bfloat16", domain=(1, 8), max_ulp=15)


@pytest.mark.parametrize(("name", "enough"), [("max_ulp", 16), ("atol", 0.25), ("rtol", 0.084)])
def test_tolerances(name, enough):
    def run(tolerance):
        return sweep(off_at_three, np.positive, "bfloat16", domain=(1, np.inf), **{name: tolerance})

    assert run(enough).max == run(lambda x, expected: np.where(x == 3, enough, 0)).max == 16
    for too_tight in (0.9 * enough, lambda x, expected: np.where(expected == 3, 0, enough)):
        with pytest.raises(AssertionError, match="out of tolerance"):
            run(too_tight)


@pytest.mark.parametrize("wrong", [lambda x: x * np.nan, lambda x: jnp.minimum(x, 9)])
def test_no_relative_tolerance_excuses_nan_or_a_lost_infinity(wrong):
    with pytest.raises(AssertionError):
        sweep(wrong, np.positive, "float16", domain=(1, np.inf), rtol=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arity": 4}, "arity=4"),
        ({"dtype": "complex64"}, "complex64"),
        ({"domain": (2, 1)}, r"domain=\(2, 1\)"),
        ({"domain": [(0, 1), (0, 1)]}, "1 such pairs"),
        ({"fn": jnp.sum}, "elementwise"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**{"fn": jnp.sin, "reference": np.sin, "dtype": "float32"} | changes)
