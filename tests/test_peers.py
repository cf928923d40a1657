"""The plain-JAX spellings that speed is measured against must compute the same thing as we do."""

import functools
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _peers
from tests import oracle
from tests.support import in_new_process, normal


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("shape", "block", "leading"),
    [
        ((12, 20), None, ()),
        ((3, 12, 20), None, (2, 3)),
        ((12, 20), "row", ()),
        ((12, 20), (4, 5), (2,)),
        ((3, 12, 20), (5, 8), (3,)),
    ],
    ids=str,
)
def test_every_gemv_spelling(shape, block, leading, trans):
    a, x = normal(0, shape), normal(1, (*leading, shape[-1 if trans == "N" else -2]))
    a = jaxops.quantize(a, jaxops.Fp8(block=block)) if block else a
    for spelling in _peers.gemv_spellings(quantized=True):
        program = jax.jit(functools.partial(spelling, trans=trans))
        oracle.check_gemv(np.asarray(program(a, x)), a, x, trans=trans)
        assert not jaxops.explain(program, a, x)


@pytest.mark.parametrize("spelling", _peers.ALLCLOSE_SPELLINGS)
def test_every_allclose_spelling(spelling):
    a = jnp.asarray(normal(0, 50, "bfloat16"))
    assert spelling(a, a)
    assert not spelling(a, a.at[7].add(1))


def test_a_warm_allocator_takes_no_page_faults():
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("only glibc's allocator is set up")
    code = """
import resource, jax
from jaxops import _timing
_timing.keep_freed_memory()
negate, x = jax.jit(jax.numpy.negative), jax.numpy.ones(2**24)
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    negate(x).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(min(faults() for _ in range(5)))
"""
    # A fresh result of 64 MiB would take 32 faults even in huge pages.
    assert int(in_new_process("-c", code)) < 16
