"""Inputs and settings that the suites share."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.chip import assume_chip, target_chip

ON_GPU = jax.default_backend() == "gpu"
# On a GPU, "ffi" serves only the fp8 paths.
KERNELS = ("pallas",) if ON_GPU else ("pallas", "ffi")
IMPLEMENTATIONS = (*KERNELS, "xla")
FP8S = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
# Hopper has no casts for the fnuz dtypes.
FP8_ON_EACH = [
    (implementation, dtype)
    for implementation in ("pallas", "ffi", "xla")
    for dtype in FP8S
    if not (implementation == "pallas" and dtype.endswith("fnuz"))
]
DTYPES = ("float32", "bfloat16", "float16")


def normal(seed, shape, dtype="float32", scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape) * scale
    return np.asarray(values).astype(jnp.dtype(dtype))


def full(shape, value, dtype="float32"):
    return np.full(shape, value, jnp.dtype(dtype))


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def keeps_subnormals(implementation):
    """XLA flushes them on the CPU, and there it also does the interpreter's arithmetic."""
    return ON_GPU or implementation == "ffi"


def runnable_target(name):
    """A target whose kernels run here. A GPU keeps its size, and skips what it cannot run."""
    if not ON_GPU:
        return jaxops.target(name)
    with assume_chip(None):
        local = target_chip()
    with jaxops.target(name, multiprocessors=local.multiprocessors):
        chip = target_chip()
    if chip.instructions not in local.instructions:
        pytest.skip(f"{local.name} cannot run the kernels of {name}")
    return assume_chip(chip)


def in_new_process(*arguments, **settings):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | settings
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
