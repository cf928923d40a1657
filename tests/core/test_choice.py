import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.support import ON_GPU


def cuda_text(fn, *args):
    return jax.jit(lambda *a: fn(*a)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("op", [jaxops.rms_norm, jaxops.gemv, jaxops.allclose])
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_121"])
def test_chips_since_ampere_get_a_kernel_and_older_ones_the_reference(op, target):
    arguments = jnp.ones((64, 64)), jnp.ones((64, 64) if op is jaxops.allclose else 64)
    with jaxops.target(target):
        assert ("mosaic_gpu" in cuda_text(op, *arguments)) == (target != "sm_75")


@pytest.mark.parametrize(
    ("target", "rows", "expected"),
    [("sm_80", 8, "xla"), ("sm_80", 64, "pallas"), ("sm_90", 8, "pallas")],
)
def test_a_few_long_rows_need_clusters_to_beat_the_reference(target, rows, expected):
    with jaxops.target(target):
        (call,) = jaxops.explain(jaxops.rms_norm, jax.ShapeDtypeStruct((rows, 16384), "bfloat16"))
    assert call.implementation == expected


def test_fp8_kernels_need_the_conversions_of_ada():
    def product(a):
        return jaxops.gemv(a, jnp.ones(64), implementation="pallas")

    a = jnp.ones((64, 64), "float8_e4m3fn")
    with jaxops.target("sm_89"):
        assert "mosaic_gpu" in cuda_text(product, a)
    with jaxops.target("sm_86"), pytest.raises(ValueError, match=r"sm_89 or later.* is sm_86"):
        cuda_text(product, a)


def test_other_platforms_get_the_reference():
    lowered = jax.jit(jaxops.rms_norm).trace(jnp.ones(8)).lower(lowering_platforms=("tpu",))
    assert "custom_call" not in lowered.as_text()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            lambda **o: jaxops.gemv(jnp.ones((2, 2), "complex64"), jnp.ones(2), **o),
            "a is complex64",
        ),
        (lambda **o: jaxops.gemv(jnp.ones((2, 2)), jnp.ones((17, 2)), **o), "17 vectors"),
        (lambda **o: jaxops.allclose(jnp.ones((2, 1)), jnp.ones(2), **o), "neither a scalar"),
    ],
)
def test_a_refusal_is_an_error_when_forced_and_a_reason_otherwise(call, reason):
    with pytest.raises(ValueError, match=f"'pallas' cannot serve .*{reason}.*implementation=None"):
        call(implementation="pallas")
    (explained,) = jaxops.explain(call)
    assert explained.implementation == "xla"
    assert reason in explained.reason


def test_explain_lists_each_call_in_order():
    def program(x, a, steps):
        x = jaxops.rms_norm(jaxops.rms_norm(x), implementation="xla")
        return jax.lax.fori_loop(
            0, steps, lambda _, x: jaxops.gemv(a, x, implementation="pallas"), x
        )

    calls = jaxops.explain(program, jnp.ones(8), jax.ShapeDtypeStruct((8, 8), "float32"), steps=3)
    assert [(call.op, call.implementation) for call in calls] == [
        ("rms_norm", "pallas" if ON_GPU else "ffi"),
        ("rms_norm", "xla"),
        ("gemv", "pallas"),
    ]
    assert str(calls).splitlines()[2] == "gemv(a=float32[8,8], x=float32[8]): pallas (requested)"


def test_explain_passes_options_on_and_copes_without_calls():
    (call,) = jaxops.explain(jaxops.rms_norm, jnp.ones((2, 3)), axis=(0, 1), out_dtype=jnp.bfloat16)
    assert call.op == "rms_norm"
    assert str(jaxops.explain(jnp.sin, 1.0)) == "no jaxops calls"


def test_import_starts_no_backend_and_loads_no_kernels():
    code = "import sys, jaxops; assert 'jaxops._core.mosaic.launch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env={"JAX_PLATFORMS": "none"}, check=True)
