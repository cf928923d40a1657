"""Runs and checks one call of each kind under a chip's plans, as a program for compute-sanitizer.

It takes the part with a number, of a count of parts:

python -m tests.kernels.run_calls sm_80 0 4
"""

import sys

from jaxops._core.chip import target_chip
from tests.kernels.calls import one_of_each_kind
from tests.support import runnable_target

if __name__ == "__main__":
    name, part, parts = sys.argv[1], *map(int, sys.argv[2:])
    with runnable_target(name):
        for call in one_of_each_kind(target_chip())[part::parts]:
            call.run_and_check()
