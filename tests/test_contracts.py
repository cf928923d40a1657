"""Promises that span the ops, and reported faults of other libraries, on each implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import KERNELS, ON_GPU, assert_same_bits, full, in_new_process, normal

# The interpreter works in a callback, which hides a kernel's memory, and it is slow.
COMPILED = ("pallas",) if ON_GPU else ("ffi",)


def every_op(x, weight, **options):
    return [
        jaxops.add_rms_norm(x, x, weight, **options),
        gradients(x, weight, x, **options)[:2],
        [jaxops.gemv(x, weight, weight, trans=trans, **options) for trans in "NT"],
        jaxops.allclose(x, x.T, **options),
        jaxops.quantize(x, **options),
    ]


def test_results_repeat_and_inputs_stay_intact(implementation):
    arrays = normal(0, (40, 40)), normal(1, 40)
    x, weight = map(jnp.array, arrays)
    program = jax.jit(functools.partial(every_op, implementation=implementation))
    jax.tree.map(assert_same_bits, program(x, weight), program(x, weight))
    jax.tree.map(assert_same_bits, (x, weight), arrays)


def temporary_bytes(fn, *args, **options):
    compiled = jax.jit(functools.partial(fn, **options)).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("implementation", COMPILED)
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_shared_matrix_is_never_copied(implementation, dtype, trans):
    a, x = jax.ShapeDtypeStruct((4096, 4096), dtype), jax.ShapeDtypeStruct((16, 4096), "float32")
    product = functools.partial(jaxops.gemv, trans=trans, implementation=implementation)
    assert temporary_bytes(jax.vmap(product, (None, 0)), a, x) < a.size / 2


@pytest.mark.parametrize("implementation", COMPILED)
def test_allclose_and_middle_axes_need_no_large_temporary(implementation):
    x, options = jax.ShapeDtypeStruct((8, 9000, 64), "bfloat16"), {"implementation": implementation}
    assert temporary_bytes(jaxops.allclose, x, x, **options) < x.size / 16
    assert temporary_bytes(jaxops.allclose, x, 1.0, **options) < x.size / 16
    assert temporary_bytes(jaxops.rms_norm, x, axis=1, **options) < x.size / 4


@pytest.mark.parametrize("value", [1e20, 1e-25])
def test_float32_rows_whose_squares_leave_the_range(run, value):
    np.testing.assert_allclose(run(jaxops.rms_norm, full(96, value), eps=0), 1, rtol=2.0**-21)


@pytest.mark.parametrize("implementation", [*COMPILED, "xla"])
def test_ten_million_equal_values(run, implementation):
    y = run(jaxops.rms_norm, full(10**7, 1.1), eps=0)
    # XLA is excused for its order of summation, but not for the 6% of a plain loop.
    assert np.max(abs(y - 1)) <= (1e-4 if implementation == "xla" else 8 * 2.0**-24)


def test_the_gradient_keeps_its_cross_terms_at_1e13(run):
    x, dy = np.float32([1, 2, 3, 4]), np.float32([1, 0, 0, 0])
    plain, large = (run(gradients, x * size, None, dy, eps=0)[0] for size in (1, 1e13))
    np.testing.assert_allclose(large, 1e-13 * plain, rtol=1e-6)


def test_eps_and_the_offset_are_rounded_to_float32(run):
    """Rounded, this offset cancels the weight, and this eps is zero."""
    x, weight = full(8, 1e-25), full(8, -0.1)
    np.testing.assert_array_equal(run(jaxops.rms_norm, x, weight, weight_offset=0.1), 0)
    np.testing.assert_allclose(run(jaxops.rms_norm, x, eps=1e-46), 1, rtol=2.0**-21)


def test_llamas_spelling_rounds_twice(run):
    def llama(x, weight, **options):
        return weight * jaxops.rms_norm(x, eps=0, **options)

    assert run(llama, jnp.bfloat16([3, 4]), jnp.bfloat16([3, 3]))[1] == 3.40625


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_no_tf32_under_vmap(run, jacobian):
    def of_product(a, **options):
        return jacobian(functools.partial(jaxops.gemv, a, **options))(jnp.ones(16))

    a = full((16, 16), 1 + 2.0**-12)
    assert_same_bits(run(of_product, a), a)


def test_a_vector_of_scales_on_a_square_matrix_scales_the_rows(run):
    a = jaxops.Quantized(full((2, 2), 1, "float8_e4m3fn"), np.float32([1, 10]), "row")
    np.testing.assert_array_equal(run(jaxops.gemv, a, np.float32([1, 2])), [3, 30])


def test_fp8_compares_with_float32(run):
    assert run(jaxops.allclose, full(4, 1, "float8_e4m3fn"), full(4, 1))


@pytest.mark.parametrize("implementation", KERNELS)
def test_a_sum_that_cancels_meets_the_bound_with_factors_for_each_entry(run):
    a, x = normal(0, (3, 5, 600)), normal(1, (3, 600))
    alpha, beta = np.float32([2, 0, -1]), np.float32([-2, 1, 1])
    y = oracle.gemv(a, x).astype("float32")
    result = run(jaxops.gemv, a, x, y, alpha=alpha, beta=beta)
    oracle.check_gemv(result, a, x, y, alpha=alpha, beta=beta)


def test_ulps_of_narrow_and_of_correctly_rounded_values():
    assert jaxops.testing.ulp_error(jnp.bfloat16(1.0078125), 1.0) == 1
    values = normal(0, 1000, "float64")
    assert jaxops.testing.ulp_report(values.astype("float32"), values).max <= 0.5


@pytest.mark.parametrize("eps", [1e-6, 1e-50, 1e300])
def test_float64_keeps_all_of_eps_and_the_offset(eps):
    x, weight = np.array([[1e-4] * 4, [0] * 4]), np.full(4, 0.2)
    with jax.enable_x64(True):
        y = np.asarray(jaxops.rms_norm(x, weight, eps=eps, weight_offset=0.1))
    expected = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * (weight + 0.1)
    jaxops.testing.assert_max_ulp(y, expected, 8)


@pytest.mark.parametrize("block", ["tensor", "row", (1, 16)], ids=str)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize(("weight", "value"), [(1e36, 1e-3), (1e-36, 1e36), (1e30, 1e-34)])
def test_a_quantised_vector_overflows_only_with_its_product(run, weight, value, dtype, block):
    a, x = full((2, 32), weight), jaxops.quantize(full(32, value), jaxops.Fp8(dtype, block))
    oracle.check_gemv(run(jaxops.gemv, a, x), a, x)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 3, 17, 200])
@pytest.mark.parametrize("terms", [256, 512, 4099, 2**20])
def test_long_sums_of_one_value_meet_the_bound(run, terms, vectors, trans):
    vectors = min(vectors, 2**25 // terms)
    values = np.float32([1.1, 1.3, 1.7, 1.9, 1.0000076, 1.5000153])
    a, x = np.repeat(values[:, None], terms, 1), full((vectors, terms), 1)
    result = run(jaxops.gemv, a if trans == "N" else a.T, x, trans=trans)
    expected = np.tile(oracle.exact(values) * terms, (vectors, 1))
    oracle.check_within(result, expected, oracle.SUM_BOUND * expected)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_many_16_bit_vectors_with_a_float32_result_meet_the_bound(dtype, trans):
    # Terms of one sign make the tensor cores' truncation add up.
    a, x = abs(normal(0, (64, 8192), dtype)), abs(normal(1, (40, 8192), dtype))
    result = jaxops.gemv(a if trans == "N" else a.T, x, trans=trans, out_dtype="float32")
    oracle.check_gemv(np.asarray(result), a, x)


@pytest.mark.parametrize(
    ("dtype", "tiny"),
    [("float32", 1e-40), ("bfloat16", 1e-39), ("complex64", 1e-40j), ("float64", 1e-310)],
)
@pytest.mark.parametrize("other", ["float32", "int32"])
def test_allclose_sees_subnormals_in_operands_that_broadcast(dtype, tiny, other):
    a, zeros = full((2, 1), tiny, dtype), full((1, 2), 0, other)
    assert not jaxops.allclose(a, zeros, 0, 0)
    assert not jaxops.allclose(a, zeros, 0, abs(tiny) / 2)
    assert jaxops.allclose(a, zeros, 0, abs(tiny) * 2)
    assert jaxops.allclose(a, a.T, 0, 0)


@pytest.mark.parametrize("position", [0, 1500, 2998])
def test_allclose_finds_one_mismatch_among_millions_of_pairs(position):
    column, row = np.zeros((2999, 1), "float32"), np.zeros((1, 1000), "float32")
    column[position], row[0, 7] = 1, -1
    assert not jaxops.allclose(column, row, 0, 1.5)
    assert jaxops.allclose(column, row, 0, 2)


@pytest.mark.parametrize("scale", [np.uint8(0), np.uint8(3), np.float32(3e-40)], ids=str)
def test_the_smallest_scales_are_not_flushed(scale):
    values = np.arange(127, dtype=np.uint8).view("float8_e4m3fn")
    q = jaxops.Quantized(values, scale, "tensor")
    assert_same_bits(q.dequantize(), oracle.exact(q).astype("float32"))


@pytest.mark.parametrize("implementation", [*COMPILED, "xla"])
def test_the_smallest_e8m0_scale_in_gemv(run):
    q = jaxops.Quantized(full((2, 32), 4, "float8_e4m3fn"), np.uint8(0), "tensor")
    np.testing.assert_array_equal(run(jaxops.gemv, q, full(32, 2.0**100)), 2.0**-20)


MASKED = np.ma.masked_array(np.ones(4, "float32"), [0, 1, 0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.gemv(None, np.ones(4)), "a is None"),
        (lambda: jaxops.gemv(np.ones((4, 4)), None), "x is None"),
        (lambda: jaxops.rms_norm(None), "x is None"),
        (lambda: jaxops.quantize(None), "x is None"),
        (lambda: jaxops.allclose(None, 1.0), "got None"),
        (lambda: jaxops.gemv(np.ones((2, 2, 4, 4)), np.ones(4), index=(0, 1)), "is a tuple"),
        (lambda: jaxops.allclose(MASKED, 1.0), "masked array"),
        (lambda: jaxops.allclose(1.0, 1.0, atol=MASKED), "masked array"),
        (lambda: jaxops.rms_norm(MASKED), "masked array"),
        (lambda: jaxops.Quantized(full((4, 4), 1, "float8_e5m2"), MASKED, "row"), "masked array"),
        (lambda: jaxops.testing.assert_max_ulp(MASKED, 1.0, 1), "masked array"),
    ],
)
def test_input_that_would_be_misread_is_an_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_trans_may_be_lower_case():
    a, x = normal(0, (3, 4)), normal(1, 3)
    oracle.check_gemv(np.asarray(jaxops.gemv(a, x, trans="t")), a, x, trans="T")


def test_a_call_on_a_cpu_imports_neither_pallas_nor_mosaic():
    code = (
        "from tests.core.test_transformations import *; import sys;"
        "jax.jit(everything)(X, WEIGHT); jaxops.explain(everything, X, WEIGHT);"
        "print(*(name for name in sys.modules if name.startswith('jax.experimental.')))"
    )
    imported = {name.split(".")[2] for name in in_new_process("-c", code).split()}
    assert not imported & {"pallas", "mosaic", "custom_partitioning"}
