"""On four CPU devices, and in two processes."""

import functools
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops import Fp8
from tests import oracle
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import normal

X, DY, WEIGHT = (
    normal(0, (8, 64), "bfloat16"),
    normal(1, (8, 64), "bfloat16"),
    normal(2, 64, "bfloat16"),
)


def placer(kind):
    mesh = jax.make_mesh((2, 2), ("i", "j"), (kind, kind), devices=jax.devices("cpu")[:4])
    return lambda array, *spec: jax.device_put(array, NamedSharding(mesh, P(*spec)))


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def place(request):
    return placer(request.param)


def run_sharded(fn, *args):
    """The results, and the kinds of collective in the compiled program."""
    compiled = jax.jit(fn).lower(*args).compile()
    pattern = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return jax.device_get(compiled(*args)), re.findall(pattern, compiled.as_text())


def test_sharded_rows_need_only_the_weight_gradients_all_reduce(place):
    x, dy, weight = place(X, ("i", "j")), place(DY, ("i", "j")), place(WEIGHT)
    y, collectives = run_sharded(jaxops.rms_norm, x, weight)
    oracle.check_rms_norm(y, X, WEIGHT)
    assert collectives == []
    (dx, dweight, _), collectives = run_sharded(gradients, x, weight, dy)
    oracle.check_rms_norm_gradients(X, WEIGHT, DY, dx=[dx], dweight=dweight)
    assert collectives == ["all-reduce"]


@pytest.mark.parametrize(("kind", "expected"), [(AxisType.Explicit, "ffi"), (AxisType.Auto, "xla")])
def test_kernels_run_on_explicit_axes(kind, expected):
    (call,) = jaxops.explain(jaxops.rms_norm, placer(kind)(X, "i"), WEIGHT)
    assert call.implementation == expected


def test_a_forced_kernel_refuses_automatic_axes():
    with pytest.raises(ValueError, match="explicit mesh axes or shard_map"):
        jaxops.rms_norm(placer(AxisType.Auto)(X, "i"), implementation="ffi")


def test_inside_shard_map(place):
    x, dy = place(X, "i"), place(DY, "i")
    mesh = x.sharding.mesh

    def program(x, weight, dy):
        norm = jax.shard_map(jaxops.rms_norm, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
        return jax.vjp(norm, x, weight)[1](dy)

    (dx, dweight), collectives = run_sharded(program, x, place(WEIGHT), dy)
    oracle.check_rms_norm_gradients(X, WEIGHT, DY, dx=[dx], dweight=dweight)
    assert collectives == ["all-reduce"]
    assert [call.implementation for call in jaxops.explain(program, x, place(WEIGHT), dy)] == [
        "ffi"
    ]


def test_a_sharded_normalised_axis(place):
    x = place(X, "i", "j")
    y, total = jaxops.add_rms_norm(x, place(DY), place(WEIGHT, "j"))
    assert y.sharding.is_equivalent_to(x.sharding, 2)
    oracle.check_rms_norm(np.asarray(y), np.asarray(total), WEIGHT)


def test_uneven_shards():
    place = placer(AxisType.Auto)
    rows = NamedSharding(place(X).sharding.mesh, P(("i", "j")))

    def program(x, weight, dy):
        return gradients(jax.lax.with_sharding_constraint(x, rows), weight, dy)

    (dx, dweight, _), _ = run_sharded(program, place(X[:7]), place(WEIGHT), place(DY[:7]))
    oracle.check_rms_norm_gradients(X[:7], WEIGHT, DY[:7], dx=[dx], dweight=dweight)


def test_vmap_over_a_sharded_axis(place):
    y, collectives = run_sharded(jax.vmap(jaxops.rms_norm, (0, None)), place(X, "i"), place(WEIGHT))
    oracle.check_rms_norm(y, X, WEIGHT)
    assert collectives == []


@pytest.mark.parametrize(
    ("a_spec", "x_spec", "trans", "expected"),
    [
        (("i",), (), "N", []),
        ((), ("j",), "N", []),
        (("i",), ("j",), "N", []),
        ((None, "j"), (None, "j"), "N", ["all-reduce"]),
        (("i", "j"), (None, "i"), "T", ["all-reduce"]),
    ],
)
def test_gemv(place, a_spec, x_spec, trans, expected):
    a, x, y = normal(0, (64, 64), "bfloat16"), X, WEIGHT
    gemv = functools.partial(jaxops.gemv, alpha=2.0, beta=3.0, trans=trans)
    result, collectives = run_sharded(gemv, place(a, *a_spec), place(x, *x_spec), place(y))
    oracle.check_gemv(result, a, x, y, alpha=2, beta=3, trans=trans)
    assert collectives == expected


@pytest.mark.parametrize("spec", [("i",), (None, "j")], ids=str)
def test_gemv_gradients(place, spec):
    a, x = normal(0, (8, 64)), normal(1, 64)
    loss = jax.grad(lambda a, x: jaxops.gemv(a, x).sum(), (0, 1))
    (da, dx), _ = run_sharded(loss, place(a, *spec), place(x))
    oracle.check_gemv(dx, a, np.ones(8), trans="T")
    np.testing.assert_array_equal(da, np.tile(x, (8, 1)))


@pytest.mark.parametrize("block", ["tensor", "row", "column", (4, 16)], ids=str)
def test_quantised_weights(place, block):
    recipe = Fp8(block=block)
    oracle.check_quantized(jax.device_get(jaxops.quantize(place(X, "i", "j"), recipe)), X, recipe)
    q = jaxops.quantize(X, recipe)
    sharded = jaxops.Quantized(place(q.values, "i", "j"), place(q.scale), block)
    oracle.check_gemv(np.asarray(jaxops.gemv(sharded, place(WEIGHT))), q, WEIGHT)
    np.testing.assert_array_equal(sharded.dequantize(), q.dequantize())


def test_the_quantising_norm(place):
    recipe = Fp8(block=(1, 32))
    q, collectives = run_sharded(
        functools.partial(jaxops.rms_norm, out_dtype=recipe), place(X, "i")
    )
    oracle.check_quantized(q, oracle.rms_norm(X), recipe, slack=1e-6)
    assert collectives == []


def test_shards_that_split_a_block_or_a_stack_are_refused():
    place, q = placer(AxisType.Explicit), jaxops.quantize(X, Fp8(block=(3, 64)))
    with pytest.raises(ValueError, match="would split blocks of 3"):
        jaxops.gemv(jaxops.Quantized(place(q.values, "i"), place(q.scale), q.block), WEIGHT)
    with pytest.raises(ValueError, match="index picks along an axis of a that is sharded"):
        jaxops.gemv(place(X.reshape(2, 4, 64), "i"), WEIGHT, index=0)


def test_allclose_reduces_one_flag(place):
    different = X.copy()
    different[7, 63] += 1
    for b, expected in ((X, True), (different, False)):
        verdict, collectives = run_sharded(jaxops.allclose, place(X, "i", "j"), place(b, "i", "j"))
        assert verdict == expected
        assert set(collectives) == {"all-reduce"}


def check_in_one_of_two_processes():
    mesh = jax.make_mesh((jax.device_count(),), ("i",), (AxisType.Explicit,))

    def rows(array):
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, P("i")), array.__getitem__
        )

    _, dweight, _ = jax.jit(gradients)(rows(X), WEIGHT, rows(DY))
    oracle.check_rms_norm_gradients(X, WEIGHT, DY, dweight=np.asarray(dweight))
    oracle.check_gemv(
        np.asarray(jaxops.gemv(rows(X), rows(WEIGHT[:8]), trans="T")), X, WEIGHT[:8], trans="T"
    )
    assert not jaxops.allclose(rows(X), rows(np.concatenate([X[:7], DY[7:]])))


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | settings
    code = (
        "import jax; jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r});"
        "from tests.core.test_sharding import *; check_in_one_of_two_processes()"
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", code.format(address, number)], env=environment)
        for number in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_vmap_over_the_only_mesh_axis():
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    x = jax.device_put(X, NamedSharding(mesh, P("i")))
    y, collectives = run_sharded(jax.vmap(jaxops.rms_norm), x)
    oracle.check_rms_norm(y, X, None)
    assert collectives == []
