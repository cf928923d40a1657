import functools

import jax
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.support import DTYPES, KERNELS, full, normal


def gradients(x, weight, dy, bias=None, **options):
    def norm(x, weight, bias):
        return jaxops.rms_norm(x, weight, bias=bias, **options)

    return jax.vjp(norm, x, weight, bias)[1](dy)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 1), "float32"), ((1, 7), "float16"), ((201, 128), "bfloat16"), ((45, 225), "float32")]
    + [((41, 576), dtype) for dtype in DTYPES]
    + [((2, 5, 4096), "bfloat16"), ((7, 8192), "bfloat16"), ((3, 12290), "float32")],
    ids=str,
)
def test_gradients_meet_their_bounds(run, shape, dtype):
    x, dy = normal(0, shape, dtype, 3), normal(1, shape, dtype)
    weight, bias = normal(2, shape[-1], dtype), normal(3, shape[-1])
    dx, dweight, dbias = run(gradients, x, weight, dy, bias, weight_offset=0.5)
    assert (dx.dtype, dweight.dtype, dbias.dtype) == (x.dtype, weight.dtype, bias.dtype)
    oracle.check_rms_norm_gradients(
        x, weight, dy, dx=[dx], dweight=dweight, dbias=dbias, weight_offset=0.5
    )


def test_without_a_weight(run):
    x, dy = normal(0, (21, 300)), normal(1, (21, 300))
    oracle.check_rms_norm_gradients(x, None, dy, dx=[run(gradients, x, None, dy)[0]])


def test_for_the_weight_alone(run):
    x, weight, dy = normal(0, (21, 300)), normal(1, 300), normal(2, (21, 300))

    def weight_gradient(weight, **options):
        return jax.vjp(functools.partial(jaxops.rms_norm, x, **options), weight)[1](dy)[0]

    oracle.check_rms_norm_gradients(x, weight, dy, dweight=run(weight_gradient, weight))


@pytest.mark.parametrize(
    ("weight_shape", "bias_shape"),
    [((3, 64), (3, 64)), ((5, 1, 64), (1, 64)), ((5, 3, 64), (3, 1))],
    ids=str,
)
def test_weights_that_broadcast(run, weight_shape, bias_shape):
    x, dy = normal(0, (5, 3, 64), "bfloat16"), normal(1, (5, 3, 64), "bfloat16")
    weight, bias = normal(2, weight_shape, "bfloat16"), normal(3, bias_shape, "bfloat16")
    dx, dweight, dbias = run(gradients, x, weight, dy, bias, axis=-1)
    oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight, dbias=dbias)


@pytest.mark.parametrize("residual_dtype", ["bfloat16", "float32"])
def test_add_rms_norm_adds_both_cotangents_before_rounding(run, residual_dtype):
    x, dy, weight = (normal(i, s, "bfloat16") for i, s in enumerate([(19, 512), (19, 512), 512]))
    residual, dsum = normal(3, x.shape, residual_dtype), normal(4, x.shape, residual_dtype)

    def all_gradients(*primals, **options):
        (_, total), pull_back = jax.vjp(functools.partial(jaxops.add_rms_norm, **options), *primals)
        return total, pull_back((dy, dsum))

    total, (dx, dresidual, dweight) = run(all_gradients, x, residual, weight)
    assert (dx.dtype, dresidual.dtype) == (x.dtype, residual.dtype)
    oracle.check_rms_norm_gradients(
        total, weight, dy, dx=[dx, dresidual], dweight=dweight, dsum=dsum
    )


def test_a_loss_on_the_sum_alone(run):
    def gradient(x, **options):
        return jax.grad(lambda x: jaxops.add_rms_norm(x, 2 * x, **options)[1].sum())(x)

    np.testing.assert_array_equal(run(gradient, normal(0, (2, 8))), 3)


@pytest.mark.parametrize("eps", [0, 1e-6])
def test_rows_of_every_magnitude(run, eps):
    scales = 10.0 ** np.arange(-30, 31, 3)[:, None]
    x, dy = normal(0, (len(scales), 32), scale=scales), normal(1, (len(scales), 32))
    oracle.check_rms_norm_gradients(
        x, None, dy, dx=[run(gradients, x, None, dy, eps=eps)[0]], eps=eps
    )


@pytest.mark.parametrize("implementation", KERNELS)
def test_weight_gradient_of_many_equal_rows(run):
    x, weight, dy = full((20000, 8), 1), full(8, 1), full((20000, 8), 1.1)
    oracle.check_rms_norm_gradients(x, weight, dy, dweight=run(gradients, x, weight, dy)[1])


def test_no_rows_give_a_zero_weight_gradient(run):
    dx, dweight, _ = run(gradients, full((0, 8), 1), full(8, 1), full((0, 8), 1))
    assert dx.shape == (0, 8)
    np.testing.assert_array_equal(dweight, np.zeros(8))


def test_forward_mode(run):
    def derivative(x, dx, **options):
        return jax.jvp(functools.partial(jaxops.rms_norm, eps=0, **options), [x], [dx])[1]

    tangent = run(derivative, np.float32([3, 4]), np.float32([1, 0]))
    np.testing.assert_allclose(tangent, [0.18101934, -0.13576450], rtol=1e-6)


def test_grad_is_one_fused_call():
    def loss(x, residual, weight, bias):
        y, total = jaxops.add_rms_norm(x, residual, weight, bias=bias)
        return (y * total).sum()

    arguments = [full(shape, 1) for shape in [(4, 8), (4, 8), 8, 8]]
    calls = jaxops.explain(jax.grad(loss, range(4)), *arguments)
    assert [call.op for call in calls] == ["rms_norm", "rms_norm_backward"]
