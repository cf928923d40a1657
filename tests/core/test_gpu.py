"""What only a real GPU can show: full-size plans, and ordering between blocks."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("implementation", ["pallas"])
@pytest.mark.parametrize(
    "shape",
    [
        (70001, 128),
        (9001, 576),
        (2049, 4096),
        (1001, 8192),
        (403, 10306),
        (301, 20000),
        (77, 33000),
        (53, 131072),
        (19, 589825),
        (3, 4300000),
    ],
    ids=str,
)
def test_rms_norm_at_full_size(run, shape):
    x, dy, weight = (normal(i, s, "bfloat16") for i, s in enumerate([shape, shape, shape[1]]))
    oracle.check_rms_norm(run(jaxops.rms_norm, x, weight), x, weight)
    dx, dweight, _ = run(gradients, x, weight.astype("float32"), dy)
    oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight)


@pytest.mark.parametrize("implementation", ["pallas"])
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 3, 8, 11, 16])
@pytest.mark.parametrize(
    "shape", [(2056, 4160), (2011, 3001), (40000, 72), (640, 18240), (63, 131071)], ids=str
)
def test_gemv_at_full_size(run, shape, vectors, trans):
    # Terms of one sign make the tensor cores' truncation add up.
    a = abs(normal(0, shape, "float16"))
    x = abs(normal(1, (vectors, shape[trans == "N"]), "float16"))
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans, out_dtype="float32"), a, x, trans=trans)


@pytest.mark.parametrize("implementation", ["pallas"])
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 8, 16, 100])
@pytest.mark.parametrize(
    ("shape", "recipe"), [((28680, 1152), jaxops.Int4()), ((1032, 18240), jaxops.Int8())], ids=str
)
def test_narrow_gemv_at_full_size(run, shape, recipe, vectors, trans):
    a = jaxops.quantize(abs(normal(0, shape)), recipe)
    x = abs(normal(1, (vectors, shape[trans == "N"]), "bfloat16"))
    oracle.check_gemv(run(jaxops.gemv, a, x, trans=trans, out_dtype="float32"), a, x, trans=trans)


def test_clusters_agree_on_a_busy_chip():
    """Cold caches delay some blocks of a cluster, which exposes missing ordering."""
    a, x = jnp.asarray(normal(0, (4096, 4096))), jnp.asarray(normal(1, 4096))
    rows, evicted = a.reshape(-1, 16384), jnp.ones(2**26)

    @jax.jit
    def program(x):
        scaled = rows * x[0]
        return jaxops.gemv(a, x, trans="T"), gradients(scaled, jnp.tile(x, 4), rows)[1]

    expected = program(x), program(-x)
    for repeat in range(200):
        evicted += 1
        jax.tree.map(assert_same_bits, program(-x if repeat % 2 else x), expected[repeat % 2])


def test_long_rows_never_meet_the_statistics_of_an_earlier_call():
    x = jnp.asarray(normal(0, (40, 200000), "bfloat16"))
    scales = 2.0 ** jnp.arange(30, dtype="bfloat16")

    def differences(scale):
        return jnp.sum(jaxops.rms_norm(x * scale, eps=0) != jaxops.rms_norm(x, eps=0))

    assert not jax.lax.map(differences, scales).any()


@pytest.mark.parametrize("position", [0, 2**26, 2**27 - 1])
def test_allclose_stops_other_blocks_only_after_a_mismatch(position):
    a = jnp.ones((2, 2**27), "bfloat16")
    assert jax.vmap(jaxops.allclose)(a, a.at[1, position].set(2)).tolist() == [True, False]
