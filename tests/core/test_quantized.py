import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Fp8, Quantized
from tests import oracle
from tests.support import FP8S, normal

VALUES = normal(0, (6, 6), "float8_e4m3fn")


@pytest.mark.parametrize("dtype", FP8S)
def test_all_codes_dequantise_exactly(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        expected = values.astype(float) * 4
    np.testing.assert_array_equal(Quantized(values, 4, "tensor").dequantize(), expected)


@pytest.mark.parametrize(
    ("scale", "block", "expected"),
    [
        (2.0, "tensor", np.full((1, 1), 2)),
        (np.float64([2]), "tensor", np.full((1, 1), 2)),
        (np.arange(6.0), "row", np.arange(6)[:, None]),
        (jnp.arange(6, dtype="bfloat16")[:, None], "row", np.arange(6)[:, None]),
        (list(range(6)), "column", np.arange(6)[None]),
        (np.float32([[1, 2], [3, 4]]), [4, 4], np.kron([[1, 2], [3, 4]], np.ones((4, 4)))[:6, :6]),
        (np.full((6, 1), 129, np.uint8), (1, 32), np.full((1, 1), 4)),
        (np.full((6, 1), 0.5, jnp.float8_e8m0fnu), (1, 32), np.full((1, 1), 0.5)),
    ],
)
def test_scales_as_checkpoints_store_them(scale, block, expected):
    q = Quantized(VALUES, scale, block)
    assert (q.shape, q.ndim, q.dtype, q.scale.ndim) == ((6, 6), 2, VALUES.dtype, 2)
    np.testing.assert_array_equal(q.values, VALUES)
    np.testing.assert_array_equal(q.dequantize(), VALUES.astype(float) * expected)


@pytest.mark.parametrize(
    ("values", "scale", "block", "error", "message"),
    [
        (VALUES, np.ones((1, 2)), (4, 4), ValueError, r"shape \(1, 2\).*need the shape \(2, 2\)"),
        (VALUES, np.ones(6), "tensor", ValueError, r"need the shape \(1, 1\)"),
        (VALUES, 1.0, "row", ValueError, r"need the shape \(6, 1\)"),
        (VALUES, np.ones((1, 6)), "row", ValueError, r"need the shape \(6, 1\)"),
        (VALUES, 1j, "tensor", TypeError, "scale is complex"),
        (VALUES.astype(np.float16), 1.0, "tensor", TypeError, "values is float16"),
    ],
)
def test_bad_input(values, scale, block, error, message):
    with pytest.raises(error, match=message):
        Quantized(values, scale, block)


@pytest.mark.parametrize("block", ["tensor", "row", "column", (4, 4)], ids=str)
@pytest.mark.parametrize(
    "index", [1, -1, slice(1, 3), np.array([2, 0]), (1, 5), (slice(None), slice(3, 9))], ids=str
)
def test_indexing_keeps_the_value(block, index):
    q = jaxops.quantize(normal(0, (3, 10, 6)) * np.arange(1, 11)[:, None], Fp8(block=block))
    np.testing.assert_array_equal(q[index].dequantize(), q.dequantize()[index])


def test_indexing_under_jit_and_its_limits():
    q = jaxops.quantize(normal(0, (10, 6)), Fp8(block=(4, 4)))
    np.testing.assert_array_equal(jax.jit(lambda q, i: q[i])(q, 9).dequantize(), q.dequantize()[9])
    assert len(list(q)) == 10
    for index in ((0, 0), ..., None):
        with pytest.raises(IndexError, match="dequantize"):
            q[index]


def test_ops_check_a_grid_that_was_cut():
    q = jaxops.quantize(normal(0, (8, 8)), Fp8(block=(4, 4)))
    with pytest.raises(ValueError, match="no index splits one"):
        jaxops.gemv(jax.tree.map(lambda leaf: leaf[:4], q), jnp.ones(8))
    with pytest.raises(TypeError, match="tree-wide cast"):
        jax.tree.map(lambda leaf: leaf.astype("bfloat16"), q).dequantize()


def test_numpy_gets_the_values():
    q = jaxops.quantize(normal(0, (4, 8)))
    np.testing.assert_array_equal(np.asarray(q), oracle.exact(q).astype("float32"), strict=True)
    assert np.asarray(q, np.float64).dtype == np.float64


def test_gradients_for_the_leaves_are_refused():
    q = jaxops.quantize(normal(0, (4, 8)))
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(lambda q: jaxops.gemv(q, jnp.ones(8)).sum(), allow_int=True)(q)


def test_scan_over_a_stack_converts_nothing():
    stack, x = jaxops.quantize(normal(0, (16, 256, 256), scale=1 / 16)), normal(1, 256)
    program = jax.jit(lambda stack, x: jax.lax.scan(lambda x, a: (jaxops.gemv(a, x), x), x, stack))
    _, inputs = program(stack, x)
    oracle.check_gemv(np.asarray(inputs[15]), stack[14], inputs[14])
    assert program.lower(stack, x).compile().memory_analysis().temp_size_in_bytes < 4 * 256 * 256
