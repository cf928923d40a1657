"""compute-sanitizer, on one call of each kind of plan."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import runnable_target

# A tool makes the calls slow, so several processes share them.
PARTS = 4


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90"])
def test_no_tool_finds_a_fault(name, tool, part):
    runnable_target(name)
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=jaxops"]
    sanitizer += ["--report-api-errors", "no", "--error-exitcode", "1"]
    # By default it also enters each assembler that XLA starts.
    sanitizer += ["--target-processes", "application-only"]
    # In XLA's pool, an access past the end of one array would land in another.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    command = [*sanitizer, sys.executable, "-m", "tests.kernels.run_calls", name]
    command += [str(part), str(PARTS)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[:3000] + done.stdout[-1000:] + done.stderr[-2000:]
    assert "SUMMARY: 0 " in done.stdout
