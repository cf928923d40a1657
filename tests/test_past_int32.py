"""Rows of 10^8 elements, and arrays of more than 2^31. The last element differs from the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.shapes import SHAPES
from tests.ops.test_rms_norm_gradients import gradients

pytestmark = [pytest.mark.gpu, pytest.mark.stress]
HUGE = [tuple(entry["shape"]) for entry in SHAPES["rms_norm"]["huge"]]


@functools.partial(jax.jit, static_argnums=0)
def filled(shape, value, last):
    is_last = True
    with jax.enable_x64(True):
        for axis, size in enumerate(shape):
            is_last &= jax.lax.broadcasted_iota(jnp.int64, shape, axis) == size - 1
    return jnp.where(is_last, last, value).astype("bfloat16")


@jax.jit
def ends(array):
    """Slices with Python integers, which may pass 2^31."""
    corners = [(0,) * array.ndim, tuple(size - 1 for size in array.shape)]
    parts = [jax.lax.slice(array, at, [each + 1 for each in at]).ravel() for at in corners]
    return jnp.concatenate(parts).astype("float32")


@pytest.mark.parametrize(
    ("shape", "implementation"),
    [(shape, "pallas") for shape in [*HUGE, (1, 2**31 + 4096), (4097, 512, 1024)]]
    + [(HUGE[-1], "xla")],
    ids=str,
)
def test_rms_norm(shape, implementation):
    options = {"axis": 1, "eps": 0, "implementation": implementation}
    x, length = filled(shape, 1, -3), shape[1]
    rms = np.sqrt((length + 8) / length)
    first = 1 / rms if x.size == length else 1
    np.testing.assert_allclose(ends(jaxops.rms_norm(x, **options)), [first, -3 / rms], rtol=2**-8)

    # Only the last element has a cotangent.
    weight = jnp.ones(length, "bfloat16")
    dx, dweight, _ = jax.jit(functools.partial(gradients, **options))(
        x, weight, filled(shape, 0, 1)
    )
    expected = (1 - 9 / (length + 8)) / rms
    np.testing.assert_allclose(ends(dx)[1], expected, rtol=2**-8, atol=1e-6)
    np.testing.assert_allclose(ends(dweight)[1], -3 / rms, rtol=2**-8)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("shape", "implementation"),
    [(tuple(size), None) for size in SHAPES["gemv"]["past_int32"]["sizes"]]
    + [((2**19 + 1, 4096), each) for each in ("pallas", "xla")],
    ids=str,
)
def test_gemv(shape, implementation, trans):
    outputs, terms = shape if trans == "N" else shape[::-1]
    a, x = filled(shape, 1, -3), filled((terms,), 0, 2)
    result = jaxops.gemv(a, x, trans=trans, implementation=implementation)
    np.testing.assert_array_equal(ends(result), [2 if outputs > 1 else -6, -6])


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_allclose(implementation):
    a = filled((2**31 + 5,), 1, -3)
    assert not jaxops.allclose(a, 1.0, implementation=implementation)
    assert jaxops.allclose(a, a, implementation=implementation)


@pytest.mark.parametrize("implementation", ["pallas", "ffi"])
def test_fp8(implementation):
    shape = (2**19 + 1, 4096)
    a = jaxops.quantize(filled(shape, 0.5, -224), implementation=implementation)
    result = jaxops.gemv(a, filled(shape[1:], 0, 2), implementation=implementation)
    np.testing.assert_array_equal(ends(result), [1, -448])
