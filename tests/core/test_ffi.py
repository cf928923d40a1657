"""The native handlers: wrong buffers, instruction sets, and thread counts."""

import os
import pathlib
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import ffi_library
from jaxops._ops.gemv.ffi import kernel as gemv_kernel
from jaxops._ops.gemv.signature import Operands, Options
from tests.core.test_transformations import WEIGHT, X, everything
from tests.support import ON_GPU, in_new_process

BLOCKS = {"code_type": "float8_e4m3fn", "block_rows": 2, "block_columns": 16}
GEMV = {"transpose": False, "scale_type": "float8_e8m0fnu"}
# Only the CPU takes zero points and a tensor scale, and the first need integers.
GEMV |= {} if ON_GPU else {"code_type": "uint8"}
NORM = {"eps": 1e-6, "weight_offset": 0.0, "stride": 1}
ROWS, ROW = ((3, 32), "float32"), ((1, 32), "float32")
# For each handler a right call: operands, results and attributes.
CALLS = {
    "gemv": (
        [
            ((2, 3, 4, 32), "uint8"),
            ((2, 5, 32), "float32"),
            ((2, 5, 4), "float32"),
            ((1, 5, 1), "float32"),
            ((2, 1, 1), "float32"),
            ((2, 3, 2, 2), "float32"),
            ((2, 1, 1), "int32"),
            ((0,), "float32") if ON_GPU else ((2, 3, 2, 2), "uint8"),
            ((0,), "float32") if ON_GPU else ((2, 1, 4, 1), "float32"),
        ],
        [((2, 5, 4), "float32"), ((2, 2, 5, 4), "float32")],
        BLOCKS | GEMV,
    ),
    "rms_norm": (
        [ROWS, ROWS, ROW, ROW],
        [((3, 32), "uint8"), ((3, 2), "float32"), ROWS],
        NORM | {"normalise": True, "code_type": "float8_e5m2"},
    ),
    "encode": ([((2, 4, 32), "float32"), ((2, 2, 2), "float32")], [((2, 4, 32), "uint8")], BLOCKS),
}
if not ON_GPU:
    CALLS["rms_norm_backward"] = ([ROWS, ROW, ROWS, ROWS], [ROWS, ROWS, ROW, ROW], NORM)
    CALLS["allclose"] = (
        [ROWS, ROWS, ROW, ((3, 1), "float32")],
        [((3, 1), "bool")],
        {"equal_nan": True},
    )


def call(name, operands, results, attributes):
    typed = {
        k: {float: np.float32, int: np.int64}.get(type(v), type(v))(v)
        for k, v in attributes.items()
    }
    arrays = [np.ones(shape, dtype) for shape, dtype in operands]
    return jax.block_until_ready(ffi_library.call_handler(name, arrays, results, **typed))


def wrong_types(shape, dtype):
    """No handler takes any of these for a buffer that has this type in a right call."""
    if 0 in shape:
        return
    yield shape, "int16"
    yield (*shape, 7), dtype
    yield (1,) * 11, dtype
    yield (*shape[:-1], 37), dtype
    yield shape[:-1], dtype


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_buffer_is_an_error(name):
    operands, results, attributes = CALLS[name]
    call(name, operands, results, attributes)
    buffers = operands + results
    for position, buffer in enumerate(buffers):
        for wrong in wrong_types(*buffer):
            changed = [*buffers[:position], wrong, *buffers[position + 1 :]]
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"jaxops: .* must"):
                call(name, changed[: len(operands)], changed[len(operands) :], attributes)


@pytest.mark.parametrize("name", ["gemv", "encode"])
@pytest.mark.parametrize(
    "wrong",
    [
        {"block_rows": 0},
        {"block_rows": 1},
        {"block_columns": -16},
        {"block_columns": 2**62},
        {"code_type": "e4"},
        {"code_type": ""},
    ],
    ids=str,
)
def test_a_wrong_attribute_is_an_error(name, wrong):
    operands, results, attributes = CALLS[name]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"jaxops: .* must"):
        call(name, operands, results, attributes | wrong)


@pytest.mark.skipif(ON_GPU, reason="the CUDA handler takes only fp8")
@pytest.mark.parametrize(
    ("changes", "attributes", "culprit"),
    [
        ({}, {"code_type": "float8_e5m2"}, "zero_point"),
        ({7: ((2, 3, 2, 2), "int8")}, {}, "zero_point"),
        ({5: ((0,), "float32")}, {}, "zero_point"),
        ({}, {"code_type": "uint4"}, "a"),
        ({0: ((2, 3, 4, 32), "uint32")}, {"code_type": "uint4"}, "a"),
        ({}, {"code_type": "float32"}, "code_type"),
        ({5: ((2, 3, 2, 2), "uint8")}, {"scale_type": "bfloat16"}, "scale_type"),
        ({5: ((2, 3, 2, 2), "uint8")}, {"scale_type": "e8"}, "scale"),
        ({8: ((2, 1, 3, 1), "float32")}, {}, "tensor_scale"),
        ({0: ((2, 3, 4, 32), "float32"), 7: ((0,), "float32")}, {"code_type": ""}, "scales"),
    ],
    ids=str,
)
def test_parts_of_a_format_that_do_not_fit_together_are_an_error(changes, attributes, culprit):
    operands, results, right = CALLS["gemv"]
    operands = [changes.get(at, operand) for at, operand in enumerate(operands)]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxops: {culprit} must"):
        call("gemv", operands, results, right | attributes)


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("rms_norm")])
@pytest.mark.parametrize("stride", [0, -1, 2, 5, 2**62])
def test_a_wrong_stride_is_an_error(name, stride):
    operands, results, attributes = CALLS[name]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"jaxops: .* must"):
        call(name, operands, results, attributes | {"stride": stride})


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("seed", range(20))
def test_thousands_of_wrong_calls_are_errors(seed, name):
    operands, results, attributes = CALLS[name]
    rng = random.Random(seed)
    dtypes = ["float32", "bfloat16", "float16", "uint8", "int32", "bool", "float8_e5m2"]
    for _ in range(100):
        buffers = operands + results
        present = [at for at, (shape, _) in enumerate(buffers) if 0 not in shape]
        certain, *others = rng.sample(present, 3)
        buffers[certain] = rng.choice(list(wrong_types(*buffers[certain])))
        for position in others[: rng.randrange(3)]:
            buffers[position] = rng.choices([1, 2, 3, 32], k=rng.randrange(5)), rng.choice(dtypes)
        sizes = [0, -1, 1, 2, 16, 2**31, 2**63 - 1]
        blocks = {key: rng.choice(sizes) for key in attributes if key.startswith(("block", "str"))}
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"jaxops: .* must"):
            call(name, buffers[: len(operands)], buffers[len(operands) :], attributes | blocks)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_flat():
    def resident_bytes_after(calls):
        for _ in range(calls):
            jax.block_until_ready(program(x, weight))
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    program, x, weight = jax.jit(everything), jnp.asarray(X), jnp.asarray(WEIGHT)
    warm = resident_bytes_after(10_000)
    # The smallest leak, of one allocation a call, would be 3 MB.
    assert resident_bytes_after(100_000) - warm < 2**21


@pytest.mark.parametrize("instructions", ffi_library.supported_instruction_sets())
def test_each_instruction_set_passes_the_suites(instructions):
    if instructions == ffi_library.instruction_set() and not ON_GPU:
        pytest.skip("this process runs the suites on it")
    pytest_arguments = ["-m", "pytest", "-qx", "-pno:cacheprovider", "-kffi", "tests/ops"]
    assert " passed" in in_new_process(*pytest_arguments, JAXOPS_CPU_INSTRUCTIONS=instructions)


DIGEST = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
from tests.core.test_transformations import *
x, weight = normal(0, (1500, 1024)), normal(1, 1024)
one_long_row = gradients(x.ravel(), None, x.ravel())
columns = gradients(x, x[:, 0], x, axis=0), jaxops.rms_norm(x.reshape(-1, 16), axis=0)
results = jax.tree.leaves([columns, everything(x, weight), one_long_row])
results.append(jaxops.gemv(x, x[:, 0], trans="T"))
for recipe in (jaxops.Int8(), jaxops.Int4(), jaxops.Nvfp4(), jaxops.Int4((40, 3), symmetric=True)):
    q = jaxops.quantize(x[:, :1000], recipe)
    results += [q @ x[0, :1000], x[:3, :1000] @ q.T, x[:, 0] @ q]
    results += [x[:200, :1000].astype("bfloat16") @ q.T, x[:, :100].T @ q]
    results.append(q @ x[0, :1000].astype("bfloat16"))
results.append(jaxops.gemv(x[:40], x))
print(hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in results)).hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="XLA sizes its pool by affinity")
def test_the_number_of_threads_changes_no_bit():
    digests = {
        in_new_process("-c", DIGEST, cores, JAX_NUM_CPU_DEVICES="1") for cores in ("1", "64")
    }
    assert len(digests) == 1


def test_a_matrix_with_symbolic_rows_raises_no_drawback():
    (rows,) = jax.export.symbolic_shape("rows")
    operands = Operands(*(jax.ShapeDtypeStruct(s, "float32") for s in [(rows, 8), (8,)]))
    options = Options(transpose=False, conjugate=False, out_dtype=jnp.dtype("float32"))
    assert gemv_kernel.drawback(operands, options, "cpu") is None


@pytest.mark.parametrize(
    ("chip", "dtype", "has_cuda", "target"),
    [
        ("sm_90", "float8_e4m3fn", True, "mosaic_gpu"),
        ("sm_90", "float8_e4m3fnuz", True, "jaxops_gemv"),
        ("sm_80", "float8_e4m3fn", True, "jaxops_gemv"),
        ("sm_80", "float8_e4m3fn", False, None),
    ],
)
def test_which_implementation_fp8_gets_on_cuda(monkeypatch, chip, dtype, has_cuda, target):
    monkeypatch.setattr(ffi_library, "has_cuda", lambda: has_cuda)

    def lower(**options):
        traced = jax.jit(lambda a: jaxops.gemv(a, jnp.ones(64), **options)).trace(
            jnp.ones((64, 64), dtype)
        )
        with jaxops.target(chip):
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    if target:
        assert f"custom_call @{target}" in lower()
    else:
        assert "custom_call" not in lower()
        with pytest.raises(ValueError, match="built without nvcc"):
            lower(implementation="ffi")


@pytest.mark.parametrize("dtype", ["int8", "uint4", "float4_e2m1fn"])
def test_the_cuda_kernels_refuse_what_is_not_fp8(monkeypatch, dtype):
    monkeypatch.setattr(ffi_library, "has_cuda", lambda: True)
    a = jaxops.Quantized(np.ones((64, 64), dtype), 1.0, "tensor")
    traced = jax.jit(lambda a: jaxops.gemv(a, jnp.ones(64), implementation="ffi")).trace(a)
    with jaxops.target("sm_80"), pytest.raises(ValueError, match="serve only fp8"):
        traced.lower(lowering_platforms=("cuda",))
