import functools

import jax
import pytest

from tests.support import IMPLEMENTATIONS, ON_GPU


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return request.param


@pytest.fixture
def run(implementation, capfd):
    """Runs `fn(*args, implementation=...)` under jit, and returns NumPy arrays.

    Without a GPU, a Pallas kernel is also lowered for CUDA, and watched for races.
    """

    def call(fn, *args, **options):
        bound = functools.partial(fn, implementation=implementation, **options)
        traced = jax.jit(bound).trace(*args)
        if implementation == "pallas" and not ON_GPU:
            traced.lower(lowering_platforms=("cuda",))
        results = jax.device_get(traced.lower().compile()(*args))
        assert "RACE DETECTED" not in capfd.readouterr().out
        return results

    return call
