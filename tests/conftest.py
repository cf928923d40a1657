import functools

import jax
import pytest

import jaxops
from jaxops._core.chip import requested_chip
from tests.support import IMPLEMENTATIONS, ON_GPU, runnable_target


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return request.param


@pytest.fixture(autouse=True)
def _target_option(request):
    if name := request.config.getoption("target"):
        with runnable_target(name):
            yield
    else:
        yield


@pytest.fixture
def run(implementation, capfd, request):
    """Runs `fn(*args, implementation=...)` under jit, and returns NumPy arrays.

    Without a GPU, a Pallas kernel is also lowered for CUDA, and watched for races.
    """

    def call(fn, *args, **options):
        bound = functools.partial(fn, implementation=implementation, **options)
        traced = jax.jit(bound).trace(*args)
        try:
            lowered = traced.lower()
        except ValueError as error:
            # These two are all that older chips refuse.
            is_refused = "need sm_89" in str(error) or "quantises rows of at most" in str(error)
            if is_refused and request.config.getoption("target"):
                pytest.skip(str(error))
            raise
        if implementation == "pallas" and not ON_GPU and not requested_chip():
            with jaxops.target("sm_90"):
                traced.lower(lowering_platforms=("cuda",))
        results = jax.device_get(lowered.compile()(*args))
        assert "RACE DETECTED" not in capfd.readouterr().out
        return results

    return call
