"""Full-size inputs get other plans than the interpreter's small ones, so they are lowered too."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

import jaxops
from benchmarks import shapes
from benchmarks.shapes import SHAPES
from jaxops._core.mosaic.plans import override_plans
from jaxops._ops.gemv.pallas.wgmma import WgmmaMainloop
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import DTYPES


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def assert_lowers(fn, *args, target="sm_90", **options):
    traced = jax.jit(functools.partial(fn, implementation="pallas", **options)).trace(*args)
    with jaxops.target(target):
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("shape", [e["shape"] for e in SHAPES["rms_norm"]["models"][:-1]], ids=str)
def test_rms_norm(shape):
    x, weight = array(*shape), array(shape[-1])
    assert_lowers(jaxops.add_rms_norm, x, x, weight, out_dtype=jaxops.Fp8())
    assert_lowers(gradients, x, weight, x)


@pytest.mark.parametrize(
    "shape",
    [(1024, 131072), (16, 3240000), (1, 10**8 + 1), (128, 1152, 512), (9, 4096, 250)],
    ids=str,
)
def test_rms_norm_of_long_rows_and_middle_axes(shape):
    x, weight = array(*shape), array(shape[1])
    assert_lowers(jaxops.add_rms_norm, x, x, weight, axis=1)
    assert_lowers(gradients, x, weight, x, axis=1)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 8])
@pytest.mark.parametrize("shape", SHAPES["gemv_models"]["sizes"][::2], ids=str)
def test_gemv(shape, vectors, trans):
    a, x = array(*shape), array(vectors, shape[trans == "N"])
    in_blocks = jax.eval_shape(lambda a: jaxops.quantize(a, jaxops.Fp8(block=(128, 128))), a)
    assert_lowers(jaxops.gemv, a, x, trans=trans)
    assert_lowers(jaxops.gemv, in_blocks, x, trans=trans)


@given(
    st.randoms(use_true_random=False),
    st.sampled_from("NT"),
    st.integers(1, 16),
    st.sampled_from([*DTYPES, "float8_e4m3fn"]),
    st.sampled_from(DTYPES),
    st.sampled_from(["sm_90", "sm_89"]),
)
def test_any_large_call(rng, trans, vectors, dtype, x_dtype, target):
    *batch, rows, columns = shapes.parse_shape(shapes.random_gemv_shape(rng))
    a = array(*batch, rows, columns, dtype=dtype)
    x = array(vectors, *batch, columns if trans == "N" else rows, dtype=x_dtype)
    assert_lowers(jaxops.gemv, a, x, trans=trans, target=target)
    shape, _ = shapes.parse_norm_shape(shapes.random_norm_shape(rng))
    x = array(*shape, dtype=x_dtype)
    assert_lowers(jaxops.rms_norm, x, axis=1, target=target)
    assert_lowers(gradients, x, array(shape[1]), x, axis=1, target=target)


def plans_of(fn, *args, **options):
    plans = []
    with override_plans(lambda plan: plans.append(plan) or plan):
        assert_lowers(fn, *args, **options)
    return plans


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_only_hopper_is_planned_with_its_own_tensor_core_instruction(target):
    plan, *_ = plans_of(jaxops.gemv, array(4096, 4096), array(8, 4096), trans="T", target=target)
    assert isinstance(plan.mainloop, WgmmaMainloop) == (target == "sm_90")


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (functools.partial(jaxops.gemv, trans="T"), [(16384, 1024), (16, 16384)]),
        (jaxops.gemv, [(64, 65536), (8, 65536)]),
        (jaxops.rms_norm, [(64, 32768)]),
        (jaxops.rms_norm, [(4, 2**21)]),
        (functools.partial(jaxops.rms_norm, axis=1), [(128, 1152, 512)]),
    ],
)
def test_a_plan_states_enough_shared_memory(fn, shapes):
    arrays = [array(*shape) for shape in shapes]
    stated = max(plan.launch.shared_memory_bytes for plan in plans_of(fn, *arrays))
    with artificial_shared_memory_limit(stated):
        assert plans_of(fn, *arrays)


@pytest.mark.parametrize("shape", [(100, 100), (300, 100, 100, 100), (2**31 + 4096,)], ids=str)
def test_allclose(shape):
    assert_lowers(jaxops.allclose, array(*shape), array(*shape))
