import functools

import jax
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.support import normal

BATCH = 3


def mapped_operands(shapes, axes):
    """Operands with a mapped axis where `axes` has one, and each example's own operands."""
    arrays = [
        normal(seed, shape if axis is None else (*shape[:axis], BATCH, *shape[axis:]))
        for seed, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]
    examples = [
        [a if axis is None else a.take(i, axis) for a, axis in zip(arrays, axes, strict=True)]
        for i in range(BATCH)
    ]
    return arrays, examples


def vmapped(fn, axes):
    return lambda *arrays, **options: jax.vmap(functools.partial(fn, **options), axes)(*arrays)


@pytest.mark.parametrize(
    "axes", [(0, 0, None), (1, 2, 0), (None, None, 1), (None, 0, None)], ids=str
)
def test_add_rms_norm(run, axes):
    arrays, examples = mapped_operands([(5, 40), (5, 40), (40,)], axes)
    ys, totals = run(vmapped(jaxops.add_rms_norm, axes), *arrays)
    for y, total, (x, residual, weight) in zip(ys, totals, examples, strict=True):
        np.testing.assert_array_equal(total, x + residual)
        oracle.check_rms_norm(y, total, weight)


@pytest.mark.parametrize(
    "axes", [(0, None, 0), (None, None, 1), (None, 0, None), (1, 1, 2)], ids=str
)
def test_gradients_for_each_example(run, axes):
    def gradients(x, weight, dy, **options):
        return jax.vjp(functools.partial(jaxops.rms_norm, **options), x, weight)[1](dy)

    arrays, examples = mapped_operands([(5, 40), (40,), (5, 40)], axes)
    for dx, dweight, example in zip(*run(vmapped(gradients, axes), *arrays), examples, strict=True):
        oracle.check_rms_norm_gradients(*example, dx=[dx], dweight=dweight)


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0, 0), (None, 1, None, None), (2, None, 1, None), (None, None, None, 0)],
    ids=str,
)
def test_gemv(run, axes):
    def gemv(a, x, y, alpha, **options):
        return jaxops.gemv(a, x, y, alpha=alpha, **options)

    arrays, examples = mapped_operands([(6, 40), (40,), (6,), ()], axes)
    for result, (a, x, y, alpha) in zip(run(vmapped(gemv, axes), *arrays), examples, strict=True):
        oracle.check_gemv(result, a, x, y, alpha=alpha)


def test_nested_allclose_gives_a_verdict_for_each_pair(run):
    rows = normal(0, (BATCH, 5, 40))
    nested = vmapped(vmapped(jaxops.allclose, (None, 1)), (0, None))
    np.testing.assert_array_equal(run(nested, rows, rows.swapaxes(0, 1)), np.eye(BATCH, dtype=bool))


@pytest.mark.parametrize("op", [jaxops.rms_norm, jaxops.gemv])
def test_nested_maps_are_one_launch_without_copies(op):
    nested = jax.vmap(jax.vmap(op, (None, 0)), (0, None))
    traced = jax.jit(nested).trace(normal(0, (2, 64, 256)), normal(1, (4, 256)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (launch,) = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    assert "stablehlo.while" not in text
    assert "4x64x256" not in launch.rpartition("->")[0]
