"""What only a real GPU can show: full-size plans, ordering between blocks, and 64-bit offsets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("implementation", ["pallas"])
@pytest.mark.parametrize(
    "shape", [(70001, 128), (9001, 576), (2049, 4096), (1001, 8192), (301, 20000)], ids=str
)
def test_rms_norm_at_full_size(run, shape):
    x, dy, weight = (normal(i, s, "bfloat16") for i, s in enumerate([shape, shape, shape[1]]))
    oracle.check_rms_norm(run(jaxops.rms_norm, x, weight), x, weight)
    dx, dweight, _ = run(gradients, x, weight.astype("float32"), dy)
    oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight)


@pytest.mark.parametrize("implementation", ["pallas"])
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize("vectors", [1, 3, 8, 11, 16])
@pytest.mark.parametrize("shape", [(2056, 4160), (2011, 3001), (40000, 72)], ids=str)
def test_gemv_at_full_size(run, shape, vectors, trans):
    # Terms of one sign make the tensor cores' truncation add up.
    a = abs(normal(0, shape, "float16"))
    x = abs(normal(1, (vectors, shape[trans == "N"]), "float16"))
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


@pytest.mark.parametrize("position", [0, 2**26, 2**27 - 1])
def test_allclose_stops_other_blocks_only_after_a_mismatch(position):
    a = jnp.ones((2, 2**27), "bfloat16")
    assert jax.vmap(jaxops.allclose)(a, a.at[1, position].set(2)).tolist() == [True, False]


@pytest.mark.stress
def test_more_than_2_to_the_31_elements():
    rows, length = 2**19 + 1, 4096
    last_row = jax.lax.broadcasted_iota(jnp.int32, (rows, 1), 0) == rows - 1
    x = jax.jit(
        lambda: jnp.broadcast_to(jnp.where(last_row, -2, 1), (rows, length)).astype("bfloat16")
    )()
    options = {"implementation": "pallas"}
    assert not jaxops.allclose(x, 1.0, **options)
    assert jaxops.allclose(x, 0.0, 0, 2, **options)
    np.testing.assert_array_equal(jaxops.gemv(x, x[0], **options)[-2:], [length, -2 * length])
    sums = jaxops.gemv(x, jnp.ones(rows, "bfloat16"), trans="T", out_dtype="float32", **options)
    np.testing.assert_array_equal(sums, rows - 3)
    np.testing.assert_array_equal(jaxops.rms_norm(x, **options)[-2:, -1], [1, -1])
    np.testing.assert_array_equal(
        jaxops.rms_norm(x.reshape(-1, 1), **options).reshape(x.shape)[-2:, -1], [1, -1]
    )
    dweight = jax.jit(lambda x: gradients(x, jnp.ones(length), x, eps=0, **options)[1])(x)
    np.testing.assert_allclose(dweight, rows + 1, rtol=1e-6)
