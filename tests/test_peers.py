"""The plain-JAX spellings that speed is measured against, and the timer that measures it."""

import functools
import platform
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _peers, _timing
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


@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    "recipe", [jaxops.Int4((2, 8)), jaxops.Int4((1, 5)), jaxops.Nvfp4()], ids=str
)
def test_every_gemv_spelling_on_plain_jaxs_own_storage(recipe, trans):
    a, x = jaxops.quantize(normal(0, (12, 20)), recipe), normal(1, 20 if trans == "N" else 12)
    if a.zero_point is not None:
        rows = normal(2, (12, 1))
        a = jaxops.Quantized(a.values, a.scale, a.block, zero_point=a.zero_point, tensor_scale=rows)
    spellings = _peers.gemv_spellings(quantized=True)
    program = jax.jit(lambda a, x: [spelling(a, x, trans) for spelling in spellings])
    for result in program(_peers.unpack(a), x):
        oracle.check_gemv(np.asarray(result), a, x, trans=trans)


@pytest.mark.parametrize("block", ["tensor", "row", "column", (1, 8), (5, 8)], ids=str)
def test_quantize_by_any_block(block):
    x = normal(0, (2, 12, 20))
    oracle.check_quantized(_peers.quantize(x, block=block), x, jaxops.Fp8(block=block))


def test_the_cliffs_benchmark_runs():
    printed = in_new_process("-m", "benchmarks.cliffs", "--count=4", "--digits=5")
    assert "Of 4 calls" in printed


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
print(min(faults() for _ in range(40)))
"""
    # A fresh result of 64 MiB would take 32 faults even in huge pages.
    assert int(in_new_process("-c", code)) < 16


@pytest.mark.parametrize(("cold_calls", "expected"), [(6, 1), (1000, 9)])
def test_calls_with_page_faults_are_not_timed_unless_they_go_on(monkeypatch, cold_calls, expected):
    machine = types.SimpleNamespace(calls=0, seconds=0, faults=0)
    monkeypatch.setattr(_timing, "_page_faults", lambda: machine.faults)
    clock = types.SimpleNamespace(perf_counter=lambda: machine.seconds)
    monkeypatch.setattr(_timing, "time", clock)

    def call():
        is_cold = machine.calls < cold_calls
        machine.calls += 1
        machine.seconds += 1 + 8 * is_cold
        machine.faults += 8_000_000 * is_cold

    assert _timing.median_seconds(call, 3) == expected
