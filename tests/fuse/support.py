import jax

import jaxops
from jaxops._core.chip import requested_chip
from tests.support import ON_GPU


def kernels(fn, *args, target="sm_90"):
    """The calls of a program for a GPU, which must all get Pallas."""
    with jaxops.target(target):
        calls = jaxops.explain(fn, *args)
    assert all(each.implementation == "pallas" for each in calls), calls
    return [each.op for each in calls]


def run_fused(fn, *args, capfd, expected, fuse=True):
    """Runs `fn`, whose calls ask for Pallas. Without a GPU, it is also lowered for one."""
    fn = jaxops.fuse(fn) if fuse else fn
    calls = jaxops.explain(fn, *args)
    assert [each.op for each in calls] == expected, calls
    if not ON_GPU and not requested_chip():
        kernels(fn, *args)
    results = jax.device_get(jax.jit(fn)(*args))
    assert "RACE DETECTED" not in capfd.readouterr().out
    return results
