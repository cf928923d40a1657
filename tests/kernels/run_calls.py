"""Runs and checks one call of each kind under a chip's plans, as a program for compute-sanitizer.

python -m tests.kernels.run_calls sm_80
"""

import sys

from jaxops._core.chip import target_chip
from tests.kernels.calls import one_of_each_kind
from tests.support import runnable_target

if __name__ == "__main__":
    with runnable_target(sys.argv[1]):
        for call in one_of_each_kind(target_chip()):
            call.run_and_check()
