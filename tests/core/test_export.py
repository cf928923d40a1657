"""`jax.export` and the persistent compilation cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxops
from jaxops import Fp8
from tests import oracle
from tests.core.test_sharding import placer
from tests.core.test_transformations import WEIGHT, X, everything
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import ON_GPU, assert_same_bits, in_new_process, normal

HANDLERS = ["gemv", "rms_norm", "rms_norm_backward", "encode", "allclose"]
CHECKS = [export.DisabledSafetyCheck.custom_call(f"jaxops_{name}") for name in HANDLERS]


def round_trip(fn, *args, **options):
    exported = export.export(jax.jit(fn), disabled_checks=CHECKS, **options)(*args)
    return export.deserialize(exported.serialize())


def symbolic(shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.dtype(dtype))


def test_an_exported_program_gives_the_same_bits():
    restored = round_trip(everything, X, WEIGHT)
    jax.tree.map(assert_same_bits, restored.call(X, WEIGHT), jax.jit(everything)(X, WEIGHT))


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("block", [None, "row", (128, 128)], ids=str)
def test_gemv_with_a_symbolic_batch(block, trans):
    a = normal(0, (300, 300))
    a = jaxops.quantize(a, Fp8(block=block)) if block else a
    product = functools.partial(jaxops.gemv, trans=trans)
    restored = round_trip(product, a, symbolic("b, 300", "float32"))
    for batch in (1, 17):
        x = normal(1, (batch, 300))
        oracle.check_gemv(np.asarray(restored.call(a, x)), a, x, trans=trans)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_experts_with_a_symbolic_batch(implementation):
    def program(experts, tokens):
        routes = jnp.arange(tokens.shape[0]) % 3
        product = functools.partial(jaxops.gemv, index=routes, implementation=implementation)
        result, pull_back = jax.vjp(product, experts, tokens)
        return result, pull_back(jnp.ones_like(result))

    experts = normal(0, (4, 6, 8))
    restored = round_trip(program, experts, symbolic("b, 8", "float32"))
    for batch in (1, 11):
        tokens = normal(1, (batch, 8))
        actual, expected = restored.call(experts, tokens), program(experts, tokens)
        oracle.check_gemv(np.asarray(actual[0]), experts[np.arange(batch) % 3], tokens)
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


@pytest.mark.parametrize("platform", [None, "cuda"])
def test_the_other_ops_with_symbolic_batches(platform):
    recipes = [Fp8(block=block) for block in ("tensor", "row", "column", (1, 32), (2, 32))]

    def program(x, weight):
        stored = [jaxops.quantize(x, recipe) for recipe in recipes]
        return (
            jaxops.add_rms_norm(x, x, weight),
            gradients(x, weight, x),
            jaxops.rms_norm(x, out_dtype=Fp8()),
            stored,
            [q.dequantize() for q in stored],
            (jaxops.allclose(x, x), jaxops.allclose(x, weight, atol=0.1)),
        )

    restored = round_trip(program, symbolic("b, t, 64"), WEIGHT, platforms=platform and [platform])
    if platform and not ON_GPU:
        assert restored.platforms == ("cuda",)
        return
    for shape in ((1, 1, 64), (3, 5, 64)):
        x = normal(0, shape, "bfloat16")
        (y, total), (dx, dweight, _), q, *rest = jax.device_get(restored.call(x, WEIGHT))
        oracle.check_rms_norm(y, total, WEIGHT)
        oracle.check_rms_norm_gradients(x, WEIGHT, x, dx=[dx], dweight=dweight)
        oracle.check_quantized(q, oracle.rms_norm(x), Fp8(), slack=1e-6)
        jax.tree.map(assert_same_bits, rest, list(program(x, WEIGHT)[3:]))
    assert ON_GPU or "jaxops_rms_norm" in restored.mlir_module()


@pytest.mark.parametrize("shape", [(64,), (4, 64)], ids=str)
@pytest.mark.parametrize("recipe", [Fp8(block="tensor"), Fp8("float8_e5m2", (2, 32))], ids=str)
def test_a_quantized_as_an_argument_and_a_result(recipe, shape):
    def doubled(q):
        return jaxops.quantize(2 * q.dequantize(), recipe)

    q = jaxops.quantize(normal(0, shape), recipe)
    result = round_trip(doubled, q).call(q)
    assert (result.dtype, result.block) == (q.dtype, q.block)
    jax.tree.map(assert_same_bits, result, doubled(q))


@pytest.mark.parametrize("is_abstract", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_sharded_program_exports(kind, is_abstract):
    x = placer(kind)(X, "i")
    mesh = AbstractMesh((2, 2), ("i", "j"), (kind, kind)) if is_abstract else x.sharding.mesh
    rows = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P("i")))
    restored = round_trip(jaxops.rms_norm, rows, platforms=["cpu"])
    assert ("jaxops_rms_norm" in restored.mlir_module()) == (kind == AxisType.Explicit)
    oracle.check_rms_norm(np.asarray(restored.call(x)), X)


def test_explain_gives_the_remedy_that_keeps_a_kernel_in_an_export():
    x = placer(AxisType.Auto)(X, "i")
    (call,) = jaxops.explain(jaxops.rms_norm, x)
    assert "to export it, wrap the call in jax.sharding.explicit_axes" in call.reason
    with jax.set_mesh(x.sharding.mesh):
        wrapped = jax.sharding.explicit_axes(jaxops.rms_norm, in_sharding=P("i"))
        assert "jaxops_rms_norm" in round_trip(wrapped, x, platforms=["cpu"]).mlir_module()
    with pytest.raises(ValueError, match="explicit_axes"):
        round_trip(functools.partial(jaxops.rms_norm, implementation="ffi"), x, platforms=["cpu"])


CACHED = """
from tests.core.test_export import *
import sys
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
x = placer(AxisType.Auto)(X, "i") if sys.argv[1] == "sharded" else jnp.asarray(X)
hits.clear()
y = jaxops.rms_norm(x, eps=float(sys.argv[2]))
oracle.check_rms_norm(np.asarray(y), X, eps=float(sys.argv[2]))
print(any(hits), *jaxops.explain(jaxops.rms_norm, x))
"""


def with_cache(folder, *arguments, **settings):
    return in_new_process(
        "-c",
        CACHED,
        *arguments,
        JAX_COMPILATION_CACHE_DIR=str(folder),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        **settings,
    )


@pytest.mark.parametrize(
    ("placement", "expected"),
    [("whole", ": ffi"), ("sharded", "jax_remove_custom_partitioning_ptr_from_cache_key")],
)
def test_the_persistent_cache_is_never_defeated(tmp_path, placement, expected):
    first, second = (with_cache(tmp_path, placement, "0.5") for _ in range(2))
    assert (first.split()[0], second.split()[0]) == ("False", "True")
    assert expected in second


def test_the_cache_tells_apart_kernels_on_automatic_axes(tmp_path):
    remedy = {"JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1"}
    outputs = [with_cache(tmp_path, "sharded", eps, **remedy) for eps in ("0.5", "0.5", "2")]
    assert [output.split()[0] for output in outputs] == ["False", "True", "False"]
    assert ": ffi" in outputs[1]
