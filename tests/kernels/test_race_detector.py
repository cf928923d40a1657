"""Controls: the suites look for the interpreter's report of a race, so it must be able to come."""

import functools

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from jaxops._core.mosaic import memory
from tests.support import ON_GPU, normal

pytestmark = pytest.mark.skipif(ON_GPU, reason="the interpreter runs only without a GPU")


def reports_race(capfd, shape):
    """JAX 0.11 prints the report, and 0.12 raises it."""
    jax.clear_caches()
    norm = functools.partial(jaxops.rms_norm, implementation="pallas")
    try:
        jax.jit(norm)(normal(0, shape)).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print(error)
    return "RACE DETECTED" in capfd.readouterr().out


@pytest.fixture(autouse=True)
def _forget_faulty_kernels():
    yield
    jax.clear_caches()


def test_two_blocks_that_write_one_element(capfd, monkeypatch):
    def store_whole_tile(ref, selection, value):
        ref[memory._indices(selection)] = value

    # The last tile of five rows steps back over the first.
    assert not reports_race(capfd, (5, 128))
    monkeypatch.setattr(memory, "_store_once", store_whole_tile)
    assert reports_race(capfd, (5, 128))


def test_a_cluster_that_reduces_without_its_barrier(capfd, monkeypatch):
    assert not reports_race(capfd, (1, 12288))
    monkeypatch.setattr(plgpu, "barrier_arrive", lambda _: None)
    monkeypatch.setattr(plgpu, "barrier_wait", lambda _: None)
    assert reports_race(capfd, (1, 12288))
