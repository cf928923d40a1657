import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops.nnx import QuantizedWeight, convert
from tests import oracle
from tests.support import ON_GPU, normal

BIAS = {"bias_init": nnx.initializers.normal(1)}
LAYERS = {
    "linear": (lambda r: nnx.Linear(16, 6, rngs=r, **BIAS), (3, 2, 16)),
    "lora": (lambda r: nnx.LoRALinear(16, 6, lora_rank=2, rngs=r), (16,)),
    "heads out": (lambda r: nnx.LinearGeneral(16, (2, 3), rngs=r, **BIAS), (5, 16)),
    "heads in": (lambda r: nnx.LinearGeneral((2, 8), 6, axis=(0, 2), rngs=r), (2, 5, 8)),
    "batched": (lambda r: nnx.LinearGeneral(16, 6, batch_axis={0: 3}, rngs=r, **BIAS), (3, 5, 16)),
    "einsum": (
        lambda r: nnx.Einsum("btd,ndh->btnh", (2, 16, 3), (2, 3), rngs=r, **BIAS),
        (4, 5, 16),
    ),
    "experts": (lambda r: nnx.Einsum("...ed,efd->f...e", (3, 6, 16), rngs=r), (2, 5, 3, 16)),
    "attention": (lambda r: nnx.MultiHeadAttention(2, 16, decode=False, rngs=r), (5, 16)),
}


@pytest.fixture(autouse=True)
def _flax_keeps_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def _quick_initializers():
    """The default generator compiles for up to seconds for each shape of weight."""
    with jax.default_prng_impl("rbg"):
        yield


def ops(model, *arguments):
    return [call.op for call in jaxops.explain(lambda *each: model(*each), *arguments)]


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(oracle.exact(actual), oracle.exact(expected), tolerance, tolerance)


class Tiny(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed, self.norm = nnx.Embed(24, 32, rngs=rngs), nnx.RMSNorm(32, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(32, 32, rngs=rngs) for _ in range(2)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x += layer(self.norm(x))
        return self.embed.attend(x)


TOKENS = jnp.array([3, 23, 0])


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_what_it_gave(name):
    make, shape = LAYERS[name]
    layer, x = make(nnx.Rngs(0)), jnp.asarray(normal(0, shape))
    expected = layer(x)
    for recipe, tolerance in ((None, 1e-5), (jaxops.Int8(), 0.05)):
        converted = convert(layer, recipe)
        assert_close(nnx.jit(lambda layer, x: layer(x))(converted, x), expected, tolerance)
        assert set(ops(converted, x)) == {"gemv"}
    assert ops(layer, x) == []


@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32", "int32"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": jnp.bfloat16},
        {"param_dtype": jnp.bfloat16},
        {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
    ],
    ids=["dtype", "param_dtype", "preferred"],
)
def test_dtypes_follow_flax(options, x_dtype):
    layer, x = nnx.Linear(16, 6, rngs=nnx.Rngs(0), **options), jnp.asarray(normal(0, 16, x_dtype))
    for recipe in (None, jaxops.Int8()):
        assert_close(convert(layer, recipe)(x), layer(x), 0.05)


def test_a_narrower_matrix_is_read_as_it_is():
    layer = nnx.Linear(16, 6, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    (call,) = jaxops.explain(lambda x: convert(layer)(x), jnp.ones(16))
    assert "a=bfloat16" in str(call)


def test_quantised_weights_meet_the_bound():
    layer, x = nnx.Linear(256, 6, use_bias=False, rngs=nnx.Rngs(0)), normal(0, (3, 256))
    q = jaxops.quantize(layer.kernel[...].T, jaxops.Int4())
    oracle.check_gemv(np.asarray(convert(layer, jaxops.Int4())(x)), q, x)


def test_a_function_of_the_path_chooses_the_recipes():
    model = convert(Tiny(), lambda path: jaxops.Int8() if path != ("layers", 1) else None)
    frozen = dict(nnx.to_flat_state(nnx.state(model, QuantizedWeight)))
    assert frozen.keys() == {("embed", "embedding"), ("layers", 0, "kernel")}
    assert ops(model, TOKENS) == ["rms_norm", "gemv"] * 2 + ["gemv"]
    assert_close(model(TOKENS), Tiny()(TOKENS), 0.1)


def test_a_second_conversion_quantises_what_the_first_left_plain():
    twice = convert(convert(convert(Tiny()), jaxops.Int8()), jaxops.Int4())
    np.testing.assert_array_equal(twice(TOKENS), convert(Tiny(), jaxops.Int8())(TOKENS))


def test_tokens_out_of_range_give_nan_as_in_flax():
    embed, tokens = Tiny().embed, jnp.array([[-1, 24], [-24, -25]])
    assert_close(convert(embed, jaxops.Int8())(tokens), embed(tokens), 0.01)


def test_layers_that_it_cannot_serve_stay():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * x @ self.kernel[...]

    rngs = nnx.Rngs(0)
    first, second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
    second.kernel = first.kernel
    model = nnx.Sequential(
        first,
        second,
        Doubled(4, 4, rngs=rngs),
        nnx.Linear(4, 4, dot_general=lambda *a, **k: -jax.lax.dot_general(*a, **k), rngs=rngs),
        nnx.Einsum("bd,bd->bd", (3, 4), rngs=rngs),
        nnx.Linear(4, 4, param_dtype=jnp.complex64, rngs=rngs),
    )
    converted, x = convert(model, jaxops.Int4()), jnp.ones((3, 4))
    assert ops(converted, x) == []
    np.testing.assert_array_equal(converted(x), model(x))
    assert converted.layers[0].kernel is converted.layers[1].kernel


def test_a_call_may_bring_its_own_einsum():
    layer, x = nnx.Einsum("bd,dfg->bfg", (4, 5, 6), rngs=nnx.Rngs(0)), jnp.ones((3, 5))
    assert_close(convert(layer)(x, "bf,dfg->bgd"), layer(x, "bf,dfg->bgd"))


def test_a_checkpoints_weights_are_not_quantised_again(tmp_path):
    saved = jaxops.quantize(normal(0, (6, 128)), jaxops.Int4())
    jaxops.save_safetensors(tmp_path / "model.safetensors", {"weight": saved})
    loaded = jaxops.load_safetensors(tmp_path / "model.safetensors")["weight"]
    layer, x = nnx.Linear(128, 6, use_bias=False, rngs=nnx.Rngs(0)), normal(1, 128)
    layer.kernel = nnx.Param(loaded.mT)
    oracle.check_gemv(np.asarray(convert(layer, jaxops.Mxfp4())(x)), saved, x)
    layer.kernel = nnx.Param(loaded)
    with pytest.raises(ValueError, match=r"needs \(128, 6\).*\.mT"):
        convert(layer)


def test_stacked_layers_scan():
    rngs = nnx.Rngs(0)
    each = [nnx.Linear(16, 16, rngs=rngs) for _ in range(3)]
    layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    run = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    assert_close(run(convert(layers, jaxops.Int8()), jnp.ones(16)), run(layers, jnp.ones(16)), 0.05)


def test_plain_weights_train_and_lora_trains_over_quantised_ones():
    x = jnp.asarray(normal(0, (5, 32)))
    gradients = nnx.grad(lambda layer: jnp.sum(layer(x) ** 2))
    layer = Tiny().layers[0]
    assert_close(
        gradients(convert(layer))["kernel"].get_value().matrix.T,
        gradients(layer)["kernel"][...],
        1e-4,
    )

    def adapted(base):
        lora = nnx.LoRA(32, 2, 32, base_module=base, rngs=nnx.Rngs(1))
        return nnx.Sequential(lora, convert(layer, jaxops.Int8()))

    ours, plain = (
        gradients(adapted(each))["layers"][0] for each in (convert(layer, jaxops.Int8()), layer)
    )
    assert "kernel" not in ours["base_module"]
    assert_close(ours["lora_b"][...] / 10, plain["lora_b"][...] / 10, 0.05)


def test_a_converted_model_goes_through_orbax(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    model = convert(Tiny(1), jaxops.Int4())
    graph, template = nnx.split(nnx.eval_shape(lambda: convert(Tiny(), jaxops.Int4())))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", template))
    np.testing.assert_array_equal(restored(TOKENS), model(TOKENS))


@pytest.mark.skipif(ON_GPU, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("recipe", [None, jaxops.Int8()], ids=["plain", "int8"])
def test_weights_keep_their_sharding(axis_type, recipe):
    mesh, x = jax.make_mesh((4,), ("model",), (axis_type,)), normal(0, (3, 16))
    with jax.set_mesh(mesh):
        by_heads = {"out_sharding": (None, "model", None)}
        layer = nnx.LinearGeneral(
            16, (4, 2), use_bias=False, kernel_metadata=by_heads, rngs=nnx.Rngs(0)
        )
        converted = convert(layer, recipe)
        for leaf in jax.tree.leaves(converted.kernel):
            assert leaf.addressable_shards[0].data.shape[0] == 2
        assert_close(nnx.jit(lambda layer, x: layer(x))(converted, x), layer(x), 0.05)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="weights is 'int4'"):
        convert(Tiny(), "int4")
    with pytest.raises(TypeError, match=r"weights is <class.*jaxops.Int4\(\)"):
        convert(Tiny(), jaxops.Int4)
    with pytest.raises(TypeError, match="model is a dict"):
        convert({})
    with pytest.raises(TypeError, match=r"sizes \(32,\), and got \(3, 16\)"):
        convert(Tiny()).layers[0](jnp.ones((3, 16)))
