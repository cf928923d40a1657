"""compute-sanitizer, on one call of each kind of plan."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import runnable_target

# A tool makes the calls slow, so several processes share them.
PARTS = 4

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitize(tool, module, *arguments):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=jaxops"]
    sanitizer += ["--report-api-errors", "no", "--error-exitcode", "1"]
    # By default it also enters each assembler that XLA starts, and can then hang.
    sanitizer += ["--target-processes", "application-only"]
    # An access past the end of one array must not land in another, or in slack. XLA's pool allows
    # the first, and its "platform" allocator rounds every array up to whole pages.
    sanitizer += ["--padding", "4096"] if tool == "memcheck" else []
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
    command = [*sanitizer, sys.executable, "-m", f"tests.kernels.{module}", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90"])
def test_no_tool_finds_a_fault(name, tool, part):
    runnable_target(name)
    done = sanitize(tool, "run_calls", name, part, PARTS)
    assert done.returncode == 0, done.stdout[:3000] + done.stdout[-1000:] + done.stderr[-2000:]
    assert "SUMMARY: 0 " in done.stdout


def test_a_planted_fault_is_found():
    done = sanitize("memcheck", "plant_fault")
    assert "Invalid __global__ write" in done.stdout, done.stdout + done.stderr[-2000:]
