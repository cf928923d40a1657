"""Lowering alone does not show that a chip has every instruction that a kernel uses."""

import importlib.util

import pytest

from tests.support import in_new_process

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


@pytest.mark.skipif(not HAS_PLUGIN, reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize("name", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_calls_compile(name):
    # A process keeps one binary for each kernel, whichever chip it was first compiled for.
    output = in_new_process("-m", "tests.kernels.compile_calls", name, "6")
    assert f"compiled 6 random calls for {name}" in output
