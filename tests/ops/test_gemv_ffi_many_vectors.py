"""The CPU's matrix product, which serves more than 16 vectors, and short rows."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import Quantized
from jaxops._ops.gemv import ffi_drawbacks
from tests import oracle
from tests.ops.test_gemv_ffi_formats import FORMATS, check_both_orders, each_format, gemv, weights
from tests.support import ON_GPU, normal

pytestmark = pytest.mark.skipif(ON_GPU, reason="the CUDA kernels take 16 vectors in a pass")

# Some processors multiply bfloat16 vectors in pairs.
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@each_dtype
@each_format
@pytest.mark.parametrize(
    ("shape", "block", "count"),
    [
        ((133, 584), (1, 584), 17),
        ((533, 136), (533, 1), 23),
        ((545, 552), (32, 96), 18),
        ((529, 520), (16, 16), 17),
        ((35, 304), (5, 100), 19),
        ((71, 8), (1, 8), 530),
        ((200, 16), (3, 5), 1),
    ],
    ids=str,
)
def test_blocks_and_the_edges_of_panels(kind, shape, block, count, dtype):
    check_both_orders(weights(kind, shape, block), [count], dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(129, 515), (513, 33), (65, 1), (70, 3)], ids=str)
def test_plain_matrices_of_odd_sizes(shape, dtype):
    check_both_orders(normal(0, shape, dtype), [2, 41], dtype=dtype)


@each_dtype
@pytest.mark.parametrize("tensor_scale", [normal(3, (3, 1, 1)), normal(3, (3, 37, 1))], ids="ab")
@pytest.mark.parametrize("trans", "NT")
def test_a_batch_with_every_operand(trans, tensor_scale, dtype):
    a = weights(FORMATS[3], (3, 37, 72), (16, 16), tensor_scale=tensor_scale)
    outputs, terms = (37, 72) if trans == "N" else (72, 37)
    x, y = normal(1, (20, 3, terms), dtype), normal(2, (20, 3, outputs), dtype)
    factors = {"alpha": normal(4, (20, 3)), "beta": 0.5, "trans": trans}
    oracle.check_gemv(np.asarray(gemv(a, x, y, out_dtype=dtype, **factors)), a, x, y, **factors)


@pytest.mark.parametrize(
    ("weight", "term"), [(2.0**-130, 2.0**20), (2.0**20, 2.0**-130), (2.0**-60, 2.0**-60)]
)
def test_tiny_bfloat16_factors_are_not_flushed(weight, term):
    check_both_orders(normal(0, (40, 64), "bfloat16", scale=weight), [17], term, "bfloat16")


@each_dtype
@pytest.mark.parametrize("code", [0, 254])
def test_the_extreme_powers_of_two_as_scales(code, dtype):
    scale = np.full((40, 2), code, np.uint8).view("float8_e8m0fnu")
    a = Quantized(weights(FORMATS[4], (40, 64), (1, 32)).values, scale, (1, 32))
    check_both_orders(a, [17], 2.0**-40 if code else 2.0**40, dtype)


@each_dtype
@pytest.mark.parametrize("block", [(1, 136), (32, 32), (3, 5)], ids=str)
def test_sums_that_overflow_before_their_scales(block, dtype):
    check_both_orders(weights(FORMATS[0], (40, 136), block, tensor_scale=1e-8), [17], 3e37, dtype)


@each_dtype
def test_what_is_not_finite_spoils_only_its_own_sums(dtype):
    a, x = normal(0, (35, 35), dtype).copy(), normal(1, (17, 35), dtype).copy()
    a[3, 0], a[34, 34], x[5, 0], x[7, 34] = np.nan, np.inf, np.nan, -np.inf
    for trans in "NT":
        oracle.check_gemv(np.asarray(gemv(a, x, trans=trans)), a, x, trans=trans)


@each_dtype
@pytest.mark.parametrize("first", [1.1, 2.0**24])
def test_long_sums_of_one_value(first, dtype):
    a, x = np.full((40000, 8), 1.1, dtype), np.full((17, 40000), 0.9, dtype)
    a[0] = first
    oracle.check_gemv(np.asarray(gemv(a, x, trans="T")), a, x, trans="T")


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((200, 3, 15), "float32", "xla"),
        ((200, 16, 16), "float32", "ffi"),
        ((16, 16), "complex64", "xla"),
        ((128, 128), "complex64", "ffi"),
    ],
)
def test_small_transposes_go_to_xla(shape, dtype, expected):
    a, x = np.ones(shape, dtype), np.ones(shape[:-1], dtype)
    (call,) = jaxops.explain(jaxops.gemv, a, x, trans="T")
    assert call.implementation == expected


def test_the_vectors_are_not_padded_or_copied():
    a, x = weights(FORMATS[0], (256, 1024), (1, 1024)), normal(0, (101, 1024))
    assert jax.jit(gemv).lower(a, x).compile().memory_analysis().temp_size_in_bytes < 2**10


@pytest.mark.parametrize("instructions", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("is_quantized", "count", "out_dtype", "expected"),
    [
        (False, 17, "bfloat16", "xla"),
        (False, 700, "float32", "ffi"),
        (True, 100, "bfloat16", "ffi"),
        (True, 700, "bfloat16", "xla"),
        (True, 700, "float32", "ffi"),
    ],
)
def test_the_default_choice(monkeypatch, instructions, is_quantized, count, out_dtype, expected):
    monkeypatch.setattr(ffi_drawbacks, "instruction_set", lambda: instructions)
    expected = "ffi" if instructions == "avx2" else expected
    a = (
        weights(FORMATS[0], (64, 512), (1, 32))
        if is_quantized
        else normal(0, (64, 512), "bfloat16")
    )
    x = normal(0, (count, 512), "bfloat16")
    (call,) = jaxops.explain(lambda a, x: jaxops.gemv(a, x, out_dtype=out_dtype), a, x)
    assert call.implementation == expected


@pytest.mark.parametrize(
    ("dtype", "terms", "count", "expected"),
    [
        ("float32", 256, 17, "xla"),
        ("float32", 264, 17, "ffi"),
        ("float16", 264, 17, "ffi"),
        ("float16", 264, 700, "xla"),
    ],
)
def test_plain_matrices_go_to_xla_where_one_dot_serves(dtype, terms, count, expected):
    (call,) = jaxops.explain(
        jaxops.gemv, normal(0, (64, terms), dtype), normal(1, (count, terms), dtype)
    )
    assert call.implementation == expected
