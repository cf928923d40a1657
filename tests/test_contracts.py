"""Promises that span the ops, and reported faults of other libraries, on each implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import KERNELS, ON_GPU, assert_same_bits, full, normal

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
