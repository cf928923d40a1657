"""What is saved opens again as it was, or raises an error. It is never misread."""

import pathlib
import pickle
import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Fp8, Int4, Int8, Mxfp4, Nvfp4
from tests import oracle
from tests.support import assert_same_bits, normal

ROOT = pathlib.Path(__file__).parents[2]
RELEASED = ROOT / "tests/stored/0.1.0"
RECIPES = [Fp8(), Int8(), Int4((1, 8)), Int4((1, 8), symmetric=True), Mxfp4(), Nvfp4()]
# Each pair has leaves of the same shapes and dtypes.
LOOKALIKES = [
    (Fp8(), Fp8("float8_e5m2")),
    (Fp8(), Fp8("float8_e4m3fnuz")),
    (Fp8(block=(16, 16)), Fp8(block=(15, 15))),
    (Fp8(), Int8()),
    (Int4(symmetric=True), Int4(symmetric=True, scale_dtype="float16")),
]


def weights(recipe, seed=0):
    return {"w": jaxops.quantize(normal(seed, (20, 20)), recipe)}


def through_pickle(saved, template, folder):
    return pickle.loads(pickle.dumps(saved))


def through_orbax(saved, template, folder):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    checkpointer.save(folder / "saved", saved)
    checkpointer.wait_until_finished()
    return checkpointer.restore(folder / "saved", template)


def through_flax(saved, template, folder):
    serialization = pytest.importorskip("flax.serialization")
    return serialization.from_bytes(template, serialization.to_bytes(saved))


@pytest.mark.parametrize("through", [through_pickle, through_orbax, through_flax])
def test_every_format_round_trips(tmp_path, through):
    saved, template = (
        [weights(recipe, seed) for recipe in RECIPES] + [weights(Int4(), seed)["w"].T]
        for seed in range(2)
    )
    restored = through(saved, template, tmp_path)
    jax.tree.map(assert_same_bits, restored, saved)
    assert_same_bits(restored[-1] @ np.ones(20, "f"), saved[-1] @ np.ones(20, "f"))


@pytest.mark.parametrize("through", [through_orbax, through_flax])
@pytest.mark.parametrize(("saved", "wanted"), LOOKALIKES, ids=str)
def test_another_format_cannot_read_a_checkpoint(tmp_path, through, saved, wanted):
    with pytest.raises(ValueError, match=r"values_|scale_"):
        through(weights(saved), weights(wanted), tmp_path)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_casting_the_float_leaves_is_harmless_or_an_error(recipe, dtype):
    q, x = jaxops.quantize(np.full((2, 4), 1e-5, "float32"), recipe), np.ones(4, "float32")
    cast = jax.tree.map(
        lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, q
    )
    is_lossless = dtype in ("float32", recipe.scale_dtype) or recipe == Mxfp4()
    if is_lossless:
        assert_same_bits(jaxops.gemv(cast, x), jaxops.gemv(q, x))
        return
    for use in (lambda: jaxops.gemv(cast, x), cast.dequantize, lambda: cast[0], lambda: cast.scale):
        with pytest.raises(TypeError, match="tree-wide cast"):
            use()


def check_released(weights):
    with np.load(RELEASED / "values.npz") as expected:
        assert sorted(weights) == sorted(expected)
        for name, q in weights.items():
            assert_same_bits(q.dequantize(), expected[name])
    stack = weights["stack"]
    oracle.check_gemv(np.asarray(jax.lax.map(lambda a: a @ jnp.ones(8), stack)), stack, np.ones(8))


def test_the_releases_pickle_opens():
    check_released(pickle.loads((RELEASED / "weights.pickle").read_bytes()))


def test_the_changelogs_step_opens_the_releases_orbax_checkpoint():
    pytest.importorskip("orbax.checkpoint")
    from tests.stored.write import RECIPES

    (step,) = re.findall(r"```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)
    names = {}
    exec(textwrap.dedent(step), names)
    template = jax.eval_shape(
        lambda: {
            "weights": {
                k: jaxops.quantize(jnp.ones(s), recipe) for k, (s, recipe) in RECIPES.items()
            },
            "step": 0,
        }
    )
    restored = names["restore_0_1"](RELEASED / "orbax", template)
    check_released(restored["weights"])
    assert restored["step"] == 7


def test_equinoxs_linear_takes_quantised_weights():
    equinox = pytest.importorskip("equinox")
    linear = equinox.nn.Linear(20, 12, key=jax.random.key(0))
    q, x = jaxops.quantize(linear.weight, Int4()), normal(0, (3, 20))
    quantised = equinox.tree_at(lambda layer: layer.weight, linear, q)
    result = equinox.filter_jit(lambda layer, x: jax.vmap(layer)(x))(quantised, x)
    oracle.check_gemv(np.asarray(result), q, x, linear.bias)
