"""The reference's spellings of a matrix product. A CPU also runs those that are meant for a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops.gemv.xla import cpu, gpu, pieces, product
from tests import oracle
from tests.ops.test_gemv import operands
from tests.support import ON_GPU, full, normal, runnable_target

RECIPES = {
    "fp8": jaxops.Fp8(block=(16, 32)),
    "fp8-column": jaxops.Fp8("float8_e5m2fnuz", "column"),
    "uint8": jaxops.Int8((1, 7), symmetric=False),
    "uint4": jaxops.Int4((1, 32)),
    "mxfp4": jaxops.Mxfp4(),
    "nvfp4": jaxops.Nvfp4(),
}


@pytest.fixture(params=["gpu"] if ON_GPU else ["cpu", "gpu"])
def gemv(request, monkeypatch):
    if request.param == "gpu":
        monkeypatch.setattr(cpu, "product", gpu.product)
    # Small operands take the path of large ones.
    monkeypatch.setattr(pieces, "_LEAST_WORK", 1)
    monkeypatch.setattr(pieces, "_LEAST_TERMS", 1)
    monkeypatch.setattr(pieces, "_LEAST_USES", 40)

    def call(*args, **options):
        with runnable_target("sm_90"):
            bound = functools.partial(jaxops.gemv, implementation="xla", **options)
            return np.asarray(jax.jit(bound)(*args))

    return call


@pytest.mark.parametrize(
    ("outputs", "terms", "vectors", "dtypes", "trans"),
    [
        (20, 700, 30, ("float32", "float32"), "N"),
        (48, 1100, 40, ("float32", "float32"), "T"),
        (700, 300, 700, ("float32", "float32"), "N"),
        (48, 9000, 20, ("float32", "bfloat16"), "N"),
        (48, 9000, 20, ("bfloat16", "float32"), "N"),
        (48, 600, 40, ("float16", "bfloat16"), "T"),
        (48, 600, 40, ("float32", "bfloat16"), "N"),
    ],
    ids=str,
)
def test_float32_results(gemv, outputs, terms, vectors, dtypes, trans):
    a, x = operands(outputs, terms, trans, vectors=(vectors,))
    a, x = a.astype(jnp.dtype(dtypes[0])), x.astype(jnp.dtype(dtypes[1]))
    oracle.check_gemv(gemv(a, x, trans=trans)[:20], a, x[:20], trans=trans)


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 24, 40])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_rows_of_one_value(gemv, request, dtype, vectors, trans):
    if not ON_GPU and request.node.callspec.params["gemv"] == "gpu":
        pytest.skip("these chains are a GPU's")
    a, x = (
        np.repeat(1 + abs(normal(seed, (count, 1), scale=0.5)), 4096, 1).astype(jnp.dtype(dtype))
        for seed, count in enumerate((256, vectors))
    )
    a = a if trans == "N" else a.T
    oracle.check_gemv(gemv(a, x, trans=trans, out_dtype="float32"), a, x, trans=trans)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_positive_terms_of_mixed_sizes(gemv, dtype):
    """Tensor cores cut each small term off after a large one, so these errors never cancel."""
    a, x = (np.exp(2 * each).astype(dtype) for each in operands(256, 2048, "N", vectors=(40,)))
    oracle.check_gemv(gemv(a, x, out_dtype="float32"), a, x)


def test_operands_that_bfloat16_pieces_cannot_hold(gemv):
    a, x = operands(48, 600, "N", vectors=(40,))
    with_infinities, largest = a.copy(), a.copy()
    with_infinities[0, 5], with_infinities[1, 6], with_infinities[2, 7] = np.inf, -np.inf, np.nan
    largest[:, 0] = np.finfo(np.float32).max
    # One term alone shows what an element has lost. A CPU takes subnormals for zero.
    tiny = np.eye(48, 600, dtype=np.float32) * (1 + abs(a)) * 2.0 ** (-140 if ON_GPU else -125)
    for matrix, vectors in ((with_infinities, x), (largest, x / 64), (tiny, x * 2.0**60)):
        oracle.check_gemv(gemv(matrix, vectors), matrix, vectors)
        oracle.check_gemv(gemv(vectors, matrix), vectors, matrix)


@pytest.mark.parametrize("weights", RECIPES)
@pytest.mark.parametrize(("dtype", "trans"), [("bfloat16", "N"), ("float16", "T")])
def test_prefill(gemv, weights, dtype, trans):
    a, x = operands(33, 96, trans, dtype, (512,))
    q = jaxops.quantize(a, RECIPES[weights])
    oracle.check_prefill(gemv(q, x, trans=trans), q, x, trans)


@pytest.mark.parametrize("weights", ["uint4", "nvfp4"])
@pytest.mark.parametrize(("size", "x_size"), [(1e6, 1e-3), (1e-8, 1e4)])
def test_prefill_of_weights_outside_float16s_range(gemv, weights, size, x_size):
    q = jaxops.quantize(normal(0, (8, 64), scale=size), RECIPES[weights])
    x = normal(1, (512, 64), "float16", x_size)
    oracle.check_prefill(gemv(q, x), q, x)


def test_prefill_with_a_subnormal_scale(gemv):
    q = jaxops.Quantized(full((4, 32), 6, "float4_e2m1fn"), np.zeros((4, 1), np.uint8), (1, 32))
    x = full((512, 32), 2.0**100, "bfloat16")
    oracle.check_prefill(gemv(q, x), q, x)


def test_prefill_of_a_batch(gemv, monkeypatch):
    monkeypatch.setattr(product, "_ROUNDED_ELEMENTS", 2**10)
    q = jaxops.quantize(normal(0, (2, 4, 8, 64)), RECIPES["uint4"])
    x = normal(1, (512, 1, 4, 64), "bfloat16")
    oracle.check_prefill(gemv(q, x), q, x)


def test_experts_short_of_a_prefill_are_not_rounded(gemv):
    q, index = jaxops.quantize(normal(0, (2, 8, 64)), RECIPES["uint4"]), np.arange(1023) % 2
    x = normal(1, (1023, 64), "bfloat16")
    oracle.check_gemv(gemv(q, x, index=index), oracle.exact(q)[index], x)


@pytest.mark.parametrize(("vectors", "out_dtype"), [(511, "bfloat16"), (512, "float32")])
def test_no_other_call_rounds_its_weights(gemv, vectors, out_dtype):
    a, x = operands(40, 320, "N", "bfloat16", (vectors,))
    q = jaxops.quantize(a, RECIPES["uint4"])
    oracle.check_gemv(gemv(q, x, out_dtype=out_dtype), q, x)


@pytest.mark.parametrize(
    ("a_dtype", "x_dtype", "vectors", "trans"),
    [
        ("complex128", "complex128", 1, "C"),
        ("complex128", "float64", 1, "T"),
        ("complex64", "complex64", 3, "C"),
        ("complex64", "complex64", 20, "C"),
        ("float32", "complex64", 2, "N"),
        ("bfloat16", "complex128", 1, "T"),
    ],
)
def test_complex_operands(gemv, a_dtype, x_dtype, vectors, trans):
    a, x = (
        (each + 1j * each[::-1, ::-1] if "complex" in dtype else each).astype(jnp.dtype(dtype))
        for each, dtype in zip(
            operands(9, 331, trans, "float64", (vectors,)), (a_dtype, x_dtype), strict=True
        )
    )
    with jax.enable_x64(True):
        oracle.check_gemv(gemv(a, x, trans=trans), a, x, trans=trans)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_vectors_that_were_just_rounded_stay_rounded(dtype):
    a, x = operands(8, 64, "N", vectors=(20,))
    result = jax.jit(lambda x: jaxops.gemv(a, x.astype(dtype), implementation="xla"))(x)
    oracle.check_gemv(np.asarray(result), a, x.astype(dtype))


def test_a_16_bit_result_is_rounded_once(gemv):
    a, x = full((32, 2**15), 1.1, "bfloat16"), normal(1, (24, 2**15), "bfloat16")
    oracle.check_gemv(gemv(a, x), a, x)
