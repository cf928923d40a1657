"""Random calls under real chips' plans: a few in the interpreter, and many large ones on a GPU."""

import pytest

from jaxops._core.chip import target_chip
from tests.kernels.calls import random_call, random_fused_call
from tests.support import ON_GPU, runnable_target

CALLS, MOST_ELEMENTS = (120, 4 * 10**6) if ON_GPU else (8, 10**5)


@pytest.mark.parametrize("seed", range(CALLS))
@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90"] if ON_GPU else ["sm_89", "sm_90"])
def test_values_meet_their_bounds(name, seed, capfd):
    with runnable_target(name):
        random_call(seed, target_chip(), MOST_ELEMENTS).run_and_check()
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize("seed", range(CALLS // 2))
@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90"] if ON_GPU else ["sm_90"])
def test_fused_values_meet_their_bounds(name, seed, capfd):
    with runnable_target(name):
        random_fused_call(seed, target_chip(), MOST_ELEMENTS).run_and_check()
    assert "RACE DETECTED" not in capfd.readouterr().out
