import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops.nnx import RMSNorm
from tests.support import normal


def both(features, **options):
    flax_norm = nnx.RMSNorm(
        features, scale_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0), **options
    )
    ours = RMSNorm(features, rngs=nnx.Rngs(1), **options)
    nnx.update(ours, nnx.state(flax_norm))
    return flax_norm, ours


@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_scale": False},
        {"dtype": jnp.bfloat16},
        {"param_dtype": jnp.bfloat16, "epsilon": 0.1},
        {"reduction_axes": (1, 2)},
        {"reduction_axes": (0, 1, 2)},
        {"reduction_axes": 1, "feature_axes": 1},
    ],
    ids=str,
)
def test_matches_flax(options, x_dtype):
    x = jnp.asarray(normal(0, (3, 8, 8), x_dtype, 5))
    flax_norm, ours = both(8, **options)
    expected, actual = flax_norm(x), ours(x)
    assert actual.dtype == expected.dtype
    jaxops.testing.assert_max_ulp(actual, expected, 1 if actual.dtype.itemsize == 2 else 8)
    assert [call.op for call in jaxops.explain(lambda x: ours(x), x)] == ["rms_norm"]


def test_masks_and_axis_name_take_flaxs_path():
    x = jnp.asarray(normal(0, (3, 8)))
    flax_norm, ours = both(8)
    np.testing.assert_array_equal(ours(x, x > 0), flax_norm(x, x > 0))
    flax_norm, ours = (
        jax.vmap(lambda x, norm=norm: norm(x), axis_name="i") for norm in both(8, axis_name="i")
    )
    np.testing.assert_array_equal(ours(x), flax_norm(x))


@pytest.mark.parametrize("options", [{"dtype": jnp.complex64}, {"reduction_axes": ()}], ids=str)
def test_complex_results_and_no_axes_take_flaxs_path(options):
    x = jnp.asarray(normal(0, (3, 8)))
    flax_norm, ours = both(8, **options)
    np.testing.assert_array_equal(ours(x), flax_norm(x), strict=True)


def test_a_small_model_trains_to_the_same_loss():
    x, target = normal(0, (32, 16)), normal(1, (32, 4))

    def losses(norm):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Linear(16, 32, rngs=rngs),
            norm(32, rngs=rngs),
            nnx.relu,
            nnx.Linear(32, 4, rngs=rngs),
        )
        graph, parameters = nnx.split(nnx.Sequential(*layers))

        def step(parameters, _):
            loss, gradients = jax.value_and_grad(
                lambda p: jnp.mean((nnx.merge(graph, p)(x) - target) ** 2)
            )(parameters)
            return jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients), loss

        with jax.default_matmul_precision("highest"):
            return jax.lax.scan(step, parameters, length=50)[1]

    expected, actual = losses(nnx.RMSNorm), losses(RMSNorm)
    assert expected[-1] < expected[0] / 2
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
