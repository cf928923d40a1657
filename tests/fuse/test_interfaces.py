"""`fuse` under and around transformations, on meshes, and with arguments as users have them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._fuse.primitive import KernelCall
from tests import oracle
from tests.core.test_sharding import placer
from tests.fuse.support import kernels
from tests.support import ON_GPU, normal

X, Z, W = normal(0, (4, 6, 256)), normal(1, (4, 6, 256)), normal(2, (256,))
A, B = (normal(seed, (32, 256), scale=0.1) for seed in (3, 4))


def gated(x, w, z, implementation="pallas"):
    return w * jaxops.rms_norm(x + z, implementation=implementation) * jax.nn.silu(z)


def plain_gated(x, w, z):
    total = x + z
    return w * total * jax.lax.rsqrt(jnp.mean(total**2, -1, keepdims=True) + 1e-6) * jax.nn.silu(z)


def mlp(x, w, a, b, implementation="pallas"):
    h = jaxops.rms_norm(x, w, implementation=implementation)
    gate, up = (jaxops.gemv(each, h, implementation=implementation) for each in (a, b))
    return jax.nn.silu(gate) * up


def exact_mlp(x, w, a, b):
    gate, up = (oracle.gemv(each, oracle.rms_norm(x, w)) for each in (a, b))
    return gate / (1 + np.exp(-gate)) * up


def assert_close(actual, expected):
    for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(own, other, rtol=0, atol=2e-5 * max(1, np.abs(other).max()))


def gradient(fn):
    return jax.grad(lambda *args: jnp.sum(jnp.sin(fn(*args))), (0, 1, 2))


TRANSFORMATIONS = {
    "vmap": lambda fn: jax.vmap(fn, (1, None, 1)),
    "vmap of the gate alone": lambda fn: lambda x, w, z: jax.vmap(fn, (None, None, 0))(x[0], w, z),
    "grad": gradient,
    "grad of vmap": lambda fn: gradient(jax.vmap(fn, (0, None, 0))),
    "vmap of grad": lambda fn: jax.vmap(gradient(fn), (0, None, 0)),
    "grad of remat": lambda fn: gradient(jax.checkpoint(fn)),
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "second order": lambda fn: gradient(lambda *args: gradient(fn)(*args)[0] / 100),
    "grad of scan": lambda fn: gradient(
        lambda x, w, z: jax.lax.scan(lambda x, z: (fn(x, w, z), None), x[0], z[:2])[0]
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("is_inside", [True, False], ids=["under", "around"])
def test_transformations(name, is_inside):
    transform = TRANSFORMATIONS[name]
    fn = transform(jaxops.fuse(gated)) if is_inside else jaxops.fuse(transform(gated))
    assert any(each.fused for each in jaxops.explain(fn, X, W, Z))
    assert_close(jax.jit(fn)(X, W, Z), jax.jit(transform(plain_gated))(X, W, Z))


def test_vmap_gives_one_kernel_more_vectors():
    fn = jax.vmap(jaxops.fuse(mlp), (0, None, None, None))
    assert [each.op for each in jaxops.explain(fn, X[:, 0], W, A, B)] == ["fused_gemv"]
    assert_close(fn(X[:, 0], W, A, B), exact_mlp(X[:, 0], W, A, B))


def test_a_result_that_does_not_move_may_be_quantised():
    @jaxops.fuse
    def fn(x, z):
        y = jaxops.rms_norm(x, implementation="pallas")
        return y, y * z

    def loss(z):
        y, scaled = fn(X[0], z)
        return jnp.sum(jaxops.quantize(y, jaxops.Fp8()).dequantize() + scaled)

    assert_close(jax.grad(loss)(Z[0]), oracle.rms_norm(X[0]))


@pytest.fixture
def default_for_shards(monkeypatch):
    """On a CPU the fused ops then split their references, as they would their kernels on GPUs."""
    if not ON_GPU:
        original = KernelCall.refusal
        monkeypatch.setattr("jaxops._fuse.calls.is_gpu_expected", lambda: True)
        monkeypatch.setattr(
            KernelCall, "refusal", lambda call, _, context: original(call, "cuda", context)
        )


@pytest.mark.usefixtures("default_for_shards")
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
class TestOnAMesh:
    @pytest.mark.parametrize("spec", [("i", "j"), ("i", None, "j")])
    def test_a_norm(self, axis_type, spec):
        place = placer(axis_type)
        arguments = place(X, *spec), place(W, *spec[2:]), place(Z, *spec)
        fn = gradient(jaxops.fuse(functools.partial(gated, implementation=None)))
        with jax.set_mesh(arguments[0].sharding.mesh):
            ops = [each.op for each in jaxops.explain(fn, *arguments)]
            results = jax.jit(fn)(*arguments)
        assert ops == ["fused_rms_norm", "fused_rms_norm_backward"]
        assert_close(results, gradient(plain_gated)(X, W, Z))

    @pytest.mark.parametrize("spec", [("j",), (None, "j")], ids=["outputs", "terms"])
    def test_products(self, axis_type, spec):
        place, x = placer(axis_type), X[:, 0]
        arguments = place(x, "i"), place(W), place(A, *spec), place(B, *spec)
        fn = jaxops.fuse(functools.partial(mlp, implementation=None))
        with jax.set_mesh(arguments[0].sharding.mesh):
            assert [each.op for each in jaxops.explain(fn, *arguments)] == [
                "rms_norm",
                "fused_gemv",
            ]
            assert_close(jax.jit(fn)(*arguments), exact_mlp(x, W, A, B))


def test_inside_shard_map_the_norm_joins_its_products():
    place = placer(AxisType.Explicit)
    arguments = place(X[0, 0]), place(W), place(A, "j"), place(B, "j")
    with jax.set_mesh(arguments[0].sharding.mesh):
        fn = jaxops.fuse(jax.shard_map(mlp, out_specs=jax.P("j")))
        assert [each.op for each in jaxops.explain(fn, *arguments)] == ["fused_gemv"]
        assert_close(fn(*arguments), exact_mlp(X[0, 0], W, A, B))


@pytest.mark.skipif(ON_GPU, reason="it is about programs for a CPU")
def test_on_a_cpu_the_program_stays_as_written():
    fn = gradient(functools.partial(gated, implementation=None))
    fused = gradient(jaxops.fuse(functools.partial(gated, implementation=None)))
    texts = (jax.jit(each).lower(X, W, Z).compile().as_text() for each in (fused, fn))
    own, expected = (sorted(re.findall(r"= (\S+ [\w-]+)\(", text)) for text in texts)
    assert own == expected


def test_export_with_a_symbolic_batch():
    shape = jax.export.symbolic_shape("batch, 6, 256")
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    fn = jax.jit(jaxops.fuse(functools.partial(gated, implementation=None)))
    with jaxops.target("sm_90"):
        exported = jax.export.export(fn, platforms=["cuda"])(x, W, x)
    assert exported.out_avals[0].shape == shape


def test_side_effects_keep_their_order():
    seen = []

    @jaxops.fuse
    def fn(x, z):
        y = jaxops.rms_norm(x, implementation="pallas")
        jax.debug.callback(lambda _: seen.append("norm"), y, ordered=True)
        jax.debug.callback(lambda: seen.append("after"), ordered=True)
        return y * z

    assert_close(fn(X, Z), oracle.rms_norm(X) * Z)
    jax.effects_barrier()
    assert seen == ["norm", "after"]


def test_a_mutable_array_is_read_where_the_function_reads_it():
    @jaxops.fuse
    def fn(x, cell):
        y = jaxops.rms_norm(x, implementation="pallas")
        cell[...] += y
        return y * cell[...]

    cell, y = jax.new_ref(jnp.asarray(Z)), oracle.rms_norm(X)
    assert_close(fn(X, cell), y * (Z + y))
    assert_close(cell[...], Z + y)


def test_arguments_that_are_not_arrays_stay_as_they_are():
    @jaxops.fuse
    def fn(x, *, eps, activation, scale):
        return activation(jaxops.rms_norm(x, W, eps=eps)) * scale, jnp.asarray(scale)

    y, scale = fn(X, eps=0.5, activation=jnp.tanh, scale=2)
    assert_close(y, 2 * np.tanh(oracle.rms_norm(X, W, eps=0.5)))
    assert scale.dtype == jnp.int32
    assert fn(X, eps=0.5, activation=jnp.tanh, scale=2.0)[1].dtype == jnp.float32


def test_arrays_that_the_function_closes_over():
    fn = jaxops.fuse(lambda x: jaxops.gemv(A, jaxops.rms_norm(x, W)) * A[:, 0])
    assert kernels(fn, X[0, 0]) == ["fused_gemv"]


def test_it_is_a_method_too():
    class Layer:
        @jaxops.fuse
        def __call__(self, x):
            return 2 * jaxops.rms_norm(x)

    assert_close(Layer()(X), 2 * oracle.rms_norm(X))


def test_a_change_to_an_argument_is_not_lost_in_silence():
    with pytest.raises(TypeError, match="changed one of its arguments"):
        jaxops.fuse(lambda cache: cache.update(x=2 * cache["x"]))({"x": X})


def test_it_takes_only_functions():
    with pytest.raises(TypeError, match="takes a function, and got ndarray"):
        jaxops.fuse(X)
