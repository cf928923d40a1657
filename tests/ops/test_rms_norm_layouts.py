"""Axes that are not the last, and rows that several blocks or threads share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import DTYPES, KERNELS, ON_GPU, assert_same_bits, full, keeps_subnormals, normal


def check_both_passes(run, x, weight, dy, **options):
    def both(x, weight, dy, **options):
        y, pull_back = jax.vjp(functools.partial(jaxops.rms_norm, **options), x, weight)
        return y, *pull_back(dy)

    y, dx, dweight = run(both, x, weight, dy, **options)
    oracle.check_rms_norm(y, x, weight, **options)
    oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight, **options)


def weight_for(shape, axis, dtype="float32"):
    return normal(2, [size if at in axis else 1 for at, size in enumerate(shape)], dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 14, 14, 3), (2,), "float32"),
        ((2, 1, 40), (1,), "float16"),
        ((2, 3, 2100), (1,), "bfloat16"),
        ((3, 5, 6, 200), (1, 2), "float16"),
        ((2, 225, 35), (1,), "bfloat16"),
        ((2, 700, 32), (1,), "float32"),
        ((9001, 16), (0,), "bfloat16"),
        ((33000,), (0,), "bfloat16"),
        ((2, 140001), (1,), "float32"),
    ],
    ids=str,
)
def test_both_passes_meet_their_bounds(run, shape, axis, dtype):
    x, dy = normal(0, shape, dtype, 3), normal(1, shape, dtype)
    check_both_passes(run, x, weight_for(shape, axis, dtype), dy, axis=axis)


@given(st.lists(st.integers(1, 13), min_size=2, max_size=4), st.sampled_from(DTYPES), st.data())
def test_any_neighbouring_axes(run, shape, dtype, data):
    first = data.draw(st.integers(0, len(shape) - 1))
    axis = tuple(range(first, data.draw(st.integers(first + 1, len(shape)))))
    x, dy = normal(0, shape, dtype), normal(1, shape, dtype)
    check_both_passes(run, x, weight_for(shape, axis), dy, axis=axis)


@pytest.mark.parametrize(
    ("axis", "weight_shape", "reason"),
    [((1, 3), (1, 4, 1, 6), "not neighbours"), ((1,), (1, 4, 5, 6), "varies along")],
)
def test_layouts_that_get_the_reference(axis, weight_shape, reason):
    x, weight = normal(0, (3, 4, 5, 6)), normal(1, weight_shape)
    oracle.check_rms_norm(np.asarray(jaxops.rms_norm(x, weight, axis=axis)), x, weight, axis=axis)
    assert reason in jaxops.explain(jaxops.rms_norm, x, weight, axis=axis)[0].reason


def test_a_weight_of_the_normalised_shape_is_lined_up(run):
    x, weight = normal(0, (3, 4, 5, 6)), normal(1, (4, 5))
    y = run(jaxops.rms_norm, x, weight, axis=(1, 2))
    oracle.check_rms_norm(y, x, weight[..., None], axis=(1, 2))


@pytest.mark.parametrize("shape", [(2, 3, 50, 24), (1, 2, 132000, 1)], ids=str)
def test_residual_bias_and_a_weight_for_each_head(run, shape):
    x, residual, dy, dsum = (normal(seed, shape, "bfloat16") for seed in range(4))
    weight, bias = normal(4, (*shape[1:3], 1), "bfloat16"), normal(5, (*shape[1:3], 1))

    def both(*primals, **options):
        def norm(x, residual, weight, bias):
            return jaxops.add_rms_norm(x, residual, weight, bias=bias, axis=2, **options)

        results, pull_back = jax.vjp(norm, *primals)
        return *results, *pull_back((dy, dsum))

    y, total, dx, _, dweight, dbias = run(both, x, residual, weight, bias, weight_offset=1.0)
    assert_same_bits(total, (x.astype("float32") + residual.astype("float32")).astype(x.dtype))
    options = {"axis": 2, "weight_offset": 1.0}
    oracle.check_rms_norm(y, total, weight, bias=bias, **options)
    oracle.check_rms_norm_gradients(
        total, weight, dy, dx=[dx], dweight=dweight, dbias=dbias, dsum=dsum, **options
    )


@pytest.mark.parametrize("length", [40, 17000])
def test_columns_of_every_magnitude(run, implementation, length):
    """A column may be all zeros at one end, and have its one large value in an overlap."""
    scales = [1e-42 if keeps_subnormals(implementation) else 1e-30, 1e-25, 1, 1e20, 5e37, 1, 1, 1]
    x = normal(0, (length, len(scales)), scale=np.array(scales))
    x[: length // 2, 1], x[-length // 16, 5], x[3, 6] = 0, 1e30, np.nan
    oracle.check_rms_norm(run(jaxops.rms_norm, x, axis=0, eps=0), x, axis=0, eps=0)
    x, dy = x[:, 1:4], normal(1, (length, 3), scale=np.array([1e-30, 1, 1e25]))
    x, dy = np.tile(x, 3), np.tile(dy, 3)
    dx = run(gradients, x, None, dy, axis=0, eps=0)[0]
    oracle.check_rms_norm_gradients(x, None, dy, dx=[dx], axis=0, eps=0)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("shape", [(5, 300, 48), (9, 3, 1365), (2, 131073)], ids=str)
def test_leading_axes_change_no_bit(run, shape):
    x = normal(0, shape)
    assert_same_bits(run(jaxops.rms_norm, x, axis=1)[1], run(jaxops.rms_norm, x[1], axis=0))


def test_a_million_equal_values_in_each_column():
    y = jaxops.rms_norm(full((10**6, 8), 1.1), axis=0, eps=0)
    assert jnp.max(abs(y - 1)) <= 8 * 2.0**-24


@pytest.mark.parametrize("implementation", ["ffi"] * (not ON_GPU))
@pytest.mark.parametrize("shape", [(4133, 7), (1100, 32), (517, 5, 3), (70, 8, 32)], ids=str)
def test_short_rows_that_each_take_a_lane(run, shape):
    """Rows of every magnitude share a SIMD vector, and the last vector is not full."""
    sizes = np.resize([1e-25, 1, 1e20], shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    x, dy, weight = normal(0, shape, scale=sizes), normal(1, shape), weight_for(shape, (1,))
    check_both_passes(run, x, weight, dy, axis=(1,), eps=0)
    x = x.copy()
    x[1, 0], x[2, 1] = np.nan, np.inf
    y = run(jaxops.rms_norm, x, axis=1)
    oracle.check_rms_norm(y, x, axis=1)
    assert_same_bits(y[-1], run(jaxops.rms_norm, x[-1], axis=0))
