"""A norm with neighbours: what goes into its kernels, and the values that come out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.fuse.support import kernels, run_fused
from tests.support import assert_same_bits, normal

norm = functools.partial(jaxops.rms_norm, implementation="pallas")
X, Z = (normal(seed, (2, 5, 256), "bfloat16") for seed in range(2))
W = normal(2, (256,), "bfloat16")
LARGE = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
LARGE_W = jax.ShapeDtypeStruct((4096,), jnp.bfloat16)
EXPRESSIONS = {
    "Llama": lambda x, w, z: w * jaxops.rms_norm(x),
    "Gemma": lambda x, w, z: z + jaxops.rms_norm(x, 1 + w),
    "gated": lambda x, w, z: jaxops.rms_norm(x, w) * jax.nn.silu(z),
    "gate first": lambda x, w, z: jaxops.rms_norm(x * jax.nn.gelu(z), w),
    "residual": lambda x, w, z: jax.nn.relu(jaxops.add_rms_norm(x, 0.5 * z, w)[0]),
}


def rounded(value, dtype="bfloat16"):
    return oracle.exact(np.asarray(value).astype(jnp.dtype(dtype)))


def sigmoid(z):
    return 1 / (1 + np.exp(-oracle.exact(z)))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_each_pass_is_one_kernel(name):
    fn = jaxops.fuse(EXPRESSIONS[name])

    def both_passes(cotangent, *arguments):
        result, pull_back = jax.vjp(fn, *arguments)
        return result, pull_back(cotangent)

    assert kernels(both_passes, LARGE, LARGE, LARGE_W, LARGE) == [
        "fused_rms_norm",
        "fused_rms_norm_backward",
    ]


def test_the_backward_pass_keeps_only_the_inputs():
    with jaxops.target("sm_90"):
        fn = jaxops.fuse(EXPRESSIONS["gated"])
        kept = jax.eval_shape(lambda *inputs: jax.vjp(fn, *inputs)[1], LARGE, LARGE_W, LARGE)
    assert sorted(each.size for each in jax.tree.leaves(kept)) == [4096, LARGE.size, LARGE.size]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_rounding_that_is_spelled_happens(dtype, capfd):
    x, z, w = (each.astype(jnp.dtype(dtype)) for each in (X, Z, W))

    def layer(x, z, w):
        total = x + z
        unit = norm(total)
        return total, unit, w * unit + z

    total, unit, y = run_fused(layer, x, z, w, capfd=capfd, expected=["fused_rms_norm"])
    np.testing.assert_array_equal(oracle.exact(total), rounded(oracle.exact(x) + z, dtype))
    oracle.check_rms_norm(unit, total)
    scaled = rounded(oracle.exact(w) * unit, dtype)
    np.testing.assert_array_equal(oracle.exact(y), rounded(scaled + z, dtype))


@pytest.mark.parametrize(
    ("shape", "axis"), [((7, 301), 1), ((3, 9000), 1), ((1, 70000), 1), ((2, 40, 24), 1)]
)
def test_a_gated_norm_and_its_gradients(shape, axis, capfd):
    x, z, dy = (normal(seed, shape) for seed in range(3))
    w = normal(3, (shape[1], 1)[: len(shape) - 1])
    gated = jaxops.fuse(lambda x, w, z: norm(x, w, axis=axis) * jax.nn.sigmoid(z))

    def both_passes(x, w, z, dy):
        y, pull_back = jax.vjp(gated, x, w, z)
        return y, *pull_back(dy)

    expected = ["fused_rms_norm", "fused_rms_norm_backward"]
    y, dx, dw, dz = run_fused(both_passes, x, w, z, dy, capfd=capfd, expected=expected, fuse=False)
    plain, gate = oracle.rms_norm(x, w, axis=axis), sigmoid(z)
    np.testing.assert_allclose(y, plain * gate, rtol=2e-6)
    np.testing.assert_allclose(dz, dy * plain * gate * (1 - gate), rtol=2e-6, atol=2e-6)
    oracle.check_rms_norm_gradients(x, w, dy * gate, dx=[dx], dweight=dw, axis=axis)


def test_a_gradient_that_needs_the_norm_of_chunked_rows_runs_as_written():
    x = jax.ShapeDtypeStruct((4, 2**18), jnp.float32)
    gradient = jax.grad(lambda x: jaxops.fuse(lambda x: jnp.tanh(jaxops.rms_norm(x)))(x).sum())
    with jaxops.target("sm_90"):
        calls = jaxops.explain(gradient, x)
    assert [each.op for each in calls] == ["rms_norm", "rms_norm_backward"]
    assert "not fused: the gradient depends on the norm" in calls[1].reason


def test_the_norm_keeps_its_range(capfd):
    x = normal(0, (3, 256), "bfloat16") * np.array([[2.0**100], [1], [2.0**-100]], jnp.bfloat16)
    negated = run_fused(lambda x: -norm(2 * x, eps=0), x, capfd=capfd, expected=["fused_rms_norm"])
    oracle.check_rms_norm(-negated, x, eps=0)


def test_masks_and_special_values(capfd):
    z = np.resize(np.array([np.nan, np.inf, -np.inf, -0.0, 1], np.float32), (4, 128))
    x, mask = normal(0, z.shape), normal(1, z.shape) > 0

    def fn(x, z, mask):
        y = norm(x)
        return y, jnp.where(mask & (y > 0), jnp.maximum(y, z), -z)

    y, chosen = run_fused(fn, x, z, mask, capfd=capfd, expected=["fused_rms_norm"])
    expected = np.where(mask & (y > 0), np.maximum(y, z), -z)
    np.testing.assert_array_equal(chosen, expected)
    assert_same_bits(chosen[expected == 0], expected[expected == 0])


def test_a_neighbour_keeps_its_own_derivative():
    @jax.custom_jvp
    def clipped(x):
        return jnp.minimum(jnp.maximum(x, -0.1), 0.1)

    clipped.defjvp(lambda primals, tangents: (clipped(*primals), 3 * tangents[0]))
    x, dy = normal(0, (4, 128)), normal(1, (4, 128))
    fn = jaxops.fuse(lambda x: clipped(norm(x)))
    assert jaxops.explain(fn, x)[0].fused == ("rms_norm", "max", "min")
    oracle.check_rms_norm_gradients(x, None, 3 * dy, dx=jax.vjp(fn, x)[1](dy))


def test_before_a_rotation_xla_gets_the_reference():
    def rotated(x, w, cos, sin):
        low, high = jnp.split(jaxops.rms_norm(x, w), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    angles = normal(3, (5, 128), "bfloat16")
    with jaxops.target("sm_90"):
        (call,) = jaxops.explain(jaxops.fuse(rotated), X, W, angles, angles)
        (kept,) = jaxops.explain(
            jaxops.fuse(lambda x: (y := jaxops.rms_norm(x), jnp.flip(y, -1))), X
        )
    assert (call.implementation, kept.implementation) == ("xla", "pallas")
    assert "XLA fuses the reference with the split" in call.reason


def test_work_that_xla_would_do_for_free_stays_outside():
    """Taking in either cast would make the kernel move float32."""

    def fn(x):
        return jaxops.rms_norm(jnp.cumsum(x, 0).T.astype(jnp.bfloat16)).astype(jnp.float32).sum(0)

    assert kernels(jaxops.fuse(fn), normal(0, (256, 256))) == ["rms_norm"]
