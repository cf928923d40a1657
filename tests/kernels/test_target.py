"""`jaxops.target`, and what is known of a chip."""

import types

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._core import chip
from jaxops._core.chip import describe, requested_chip, target_chip
from tests.support import ON_GPU

# Rows of this length take a cluster where there is one.
X = jax.ShapeDtypeStruct((128, 16384), jnp.bfloat16)


def has_hopper_code(module_text):
    """Mosaic puts an mbarrier fence in every kernel for Hopper, and the kernels' PTX is as text."""
    assert "mosaic_gpu" in module_text
    return "mbarrier" in module_text or "cp.async.bulk" in module_text


def exported_text(fn, *args):
    return jax.export.export(fn, platforms=["cuda"])(*args).mlir_module()


def test_a_jitted_function_is_planned_again_for_each_target():
    norm = jax.jit(jaxops.rms_norm)
    for name in ("sm_90", "sm_80", "sm_90"):
        with jaxops.target(name):
            lowered = norm.trace(X).lower(lowering_platforms=("cuda",))
            assert has_hopper_code(lowered.as_text()) == (name == "sm_90")
            assert has_hopper_code(exported_text(norm, X)) == (name == "sm_90")


@pytest.mark.skipif(ON_GPU, reason="the default is the local GPU")
def test_an_export_without_a_gpu_runs_on_every_chip_since_ampere():
    with chip.assume_chip(None):
        assert not has_hopper_code(exported_text(jax.jit(jaxops.rms_norm), X))


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_the_target_reaches_kernels_inside_shard_map(name):
    mesh = jax.sharding.AbstractMesh((2,), ("rows",))
    norm = jax.shard_map(jaxops.rms_norm, mesh=mesh, out_specs=jax.P("rows"))
    x = X.update(sharding=jax.NamedSharding(mesh, jax.P("rows")))
    with jaxops.target(name):
        lowered = jax.jit(norm).trace(x).lower(lowering_platforms=("cuda",))
    assert has_hopper_code(lowered.as_text()) == (name == "sm_90")


def test_targets_nest():
    outside = requested_chip()
    with jaxops.target("sm_90"):
        with jaxops.target("sm_89", multiprocessors=58):
            assert target_chip() == requested_chip() == describe((8, 9), 58)
        assert target_chip().name == "sm_90"
    assert requested_chip() == outside


@pytest.mark.parametrize("name", ["A100", "sm80", "sm_8", "8.0", (8, 0), None])
def test_an_unknown_target_says_what_to_write(name):
    with pytest.raises(ValueError, match="such as 'sm_80'"):
        jaxops.target(name)


@pytest.mark.parametrize("count", [0, -1, 1.5, "58"])
def test_a_wrong_number_of_multiprocessors(count):
    with pytest.raises(ValueError, match="positive integer"):
        jaxops.target("sm_80", multiprocessors=count)


@pytest.mark.parametrize(
    ("capability", "multiprocessors", "largest"),
    [("8.0", 108, 1), ("9.0", 114, 8), ("9.0", 32, 4), ("9.0", 16, 2), ("12.0", 20, 2)],
)
def test_clusters_fit_the_default_device(monkeypatch, capability, multiprocessors, largest):
    device = types.SimpleNamespace(
        compute_capability=capability, core_count=multiprocessors, shared_memory_per_block_optin=999
    )
    monkeypatch.setattr(chip.backend, "get_default_device", lambda: device)
    with chip.assume_chip(None):
        found = target_chip()
    assert (found.multiprocessors, found.largest_cluster) == (multiprocessors, largest)
    assert found.shared_memory_bytes == 999
