"""Settings for the tests, and for the examples in docstrings and docs."""

import importlib.util
import os

# These must be set before JAX starts. Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# In the interpreter, each block of a cluster can hold one of XLA's threads while it waits for the
# others. With fewer threads than blocks, it may wait for ever.
os.environ.setdefault("PJRT_NPROC", str(max(10, os.cpu_count() or 0)))

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

hypothesis.settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

collect_ignore = [] if importlib.util.find_spec("flax") else ["jaxops/nnx", "tests/nnx"]
# This script runs under the release whose files it writes, and needs Orbax.
collect_ignore.append("tests/stored/write.py")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxops=jaxops)


def pytest_addoption(parser):
    parser.addoption("--target", help="Run the kernels with the plans of this chip, such as sm_89.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
