import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing import assert_allclose, assert_max_ulp, sweep
from tests.support import normal


@pytest.mark.parametrize(
    ("dtype", "passing", "failing"),
    [
        ("float64", 1e-10, 1e-9),
        ("float32", 1e-5, 1e-4),
        ("float16", 1e-3, 4e-3),
        ("bfloat16", 8e-3, 3e-2),
    ],
)
def test_the_less_precise_dtype_sets_the_default(dtype, passing, failing):
    ones = np.ones(3, jnp.dtype(dtype))
    assert_allclose(ones, np.full(3, 1 + passing))
    assert_allclose(np.full(3, 1 + passing), ones)
    with pytest.raises(AssertionError, match="3 of 3 elements"):
        assert_allclose(ones, np.full(3, 1 + failing))


@pytest.mark.parametrize("value", [np.int32(2**31 - 2), np.int64(2**62), np.uint64(2**64 - 2)])
def test_integers_must_be_equal(value):
    assert_allclose(value, value)
    assert_allclose(value, value + 1, atol=1)
    with pytest.raises(AssertionError, match=f"{value} should be {value + 1}"):
        assert_allclose(value, value + 1)


def test_a_failure_names_each_leaf_its_count_and_its_worst_element():
    desired = {"kept": normal(0, 5), "layers": [normal(1, (300, 400)), normal(2, 4)]}
    actual = jax.tree.map(np.copy, desired)
    actual["layers"][0][[3, 250], [7, 9]] = desired["layers"][0][[3, 250], [7, 9]] * [2, 50]
    actual["layers"][1] = actual["layers"][1][:, None]
    with pytest.raises(AssertionError) as failure:
        assert_allclose(jax.device_put(actual), desired, err_msg="step 3")
    first, shape, values = str(failure.value).splitlines()
    assert first == "step 3"
    assert shape == "actual['layers'][1] has shape (4, 1), and should have (4,)."
    assert values.startswith("actual['layers'][0]: 2 of 120000 elements")
    assert "at (250, 9)" in values


def test_structures_must_match():
    with pytest.raises(AssertionError, match="structures differ"):
        assert_allclose({"a": 1.0}, {"b": 1.0})


def test_nans_infinities_scalars_and_empty_arrays():
    special = jnp.array([np.nan, np.inf, -np.inf, 1j])
    assert_allclose([special, jnp.zeros((0, 3)), jnp.ones(3), True], [special, 0, 1, True])
    with pytest.raises(AssertionError, match=r"1 of 4 elements.*at \(0,\)"):
        assert_allclose(special, special, equal_nan=False)
    with pytest.raises(AssertionError, match="inf should be 1"):
        assert_allclose(jnp.inf, 1.0, rtol=1e9)
    with pytest.raises(AssertionError, match="should be inf"):
        assert_allclose(1.0, jnp.inf, rtol=1e9)


def test_a_quantized_counts_as_its_value():
    weights = normal(0, (4, 128))
    q = jaxops.quantize(weights, jaxops.Int4())
    assert_allclose({"w": q}, {"w": np.asarray(q)})
    assert_allclose(weights, q, atol=0.3)
    with pytest.raises(AssertionError, match="of 512 elements"):
        assert_allclose(q, weights)


def test_arrays_may_lie_on_different_devices():
    assert_allclose(jnp.ones(3), jax.device_put(np.ones(3, "float32"), jax.devices("cpu")[-1]))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="rtol=nan"):
        assert_allclose(1, 1, rtol=np.nan)
    with pytest.raises(TypeError, match=r"actual\['name'\]"):
        assert_allclose({"name": "llama"}, {"name": "llama"})


def test_assert_max_ulp_takes_a_bound_for_each_subtree():
    exact, off = np.float16([1]), np.float16([1 + 2.0**-9])
    actual, reference = {"a": exact, "b": [off, off]}, {"a": [1], "b": [[1], [1]]}
    assert_max_ulp(actual, reference, {"a": 0, "b": 2})
    with pytest.raises(AssertionError, match=r"^why\nactual\['b'\]\[1\].*more than 1 ULP[^\n]*$"):
        assert_max_ulp(actual, reference, {"a": 0, "b": [2, 1]}, err_msg="why")


def test_a_sweep_can_allow_for_flushed_subnormals():
    def flush(x):
        return jnp.where(jnp.abs(x) < 2.0**-14, 0, x)

    for fn, factor in ((lambda x: flush(x) * 4, 4), (lambda x: flush(x / 4), 0.25)):
        arguments = fn, lambda x, factor=factor: x * factor, jnp.float16
        assert sweep(*arguments, domain=(-1, 1), flushes_subnormals=True).max <= 0.5
        assert sweep(*arguments, domain=(-1, 1)).max > 100
    with pytest.raises(AssertionError, match="out of tolerance"):
        sweep(jnp.zeros_like, np.positive, jnp.float16, max_ulp=1, flushes_subnormals=True)
