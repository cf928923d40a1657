"""On four CPU devices, and in two processes."""

import functools
import math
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
from tests.support import assert_same_bits, normal

X, DY, WEIGHT = (
    normal(0, (8, 64), "bfloat16"),
    normal(1, (8, 64), "bfloat16"),
    normal(2, 64, "bfloat16"),
)


def placer(kind, other_kind=None, sizes=(2, 2)):
    devices = jax.devices("cpu")[: math.prod(sizes)]
    mesh = jax.make_mesh(sizes, ("i", "j"), (kind, other_kind or kind), devices=devices)

    def place(array, *spec):
        sharding = NamedSharding(mesh, P(*spec))
        is_quantized = isinstance(array, jaxops.Quantized)
        return jax.device_put(array, array.shardings(sharding) if is_quantized else sharding)

    return place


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


def kernels_in(fn, *args):
    text = jax.jit(fn).lower(*args).compile().as_text()
    return re.findall(r'custom_call_target="jaxops_(\w+)"', text)


@pytest.mark.parametrize("spec", [(), ("i",)], ids=str)
@pytest.mark.parametrize("requested", [None, "ffi"])
def test_kernels_run_on_any_axes(place, spec, requested):
    def program(x, weight):
        options = {"implementation": requested}
        q = jaxops.quantize(x, **options)
        products = jaxops.gemv(q, weight, **options), jaxops.gemv(x, weight, **options)
        return products, gradients(x, weight, x, **options), jaxops.allclose(x, -x, **options)

    arguments = place(X, *spec), place(WEIGHT)
    assert {call.implementation for call in jaxops.explain(program, *arguments)} == {"ffi"}
    assert set(kernels_in(program, *arguments)) == {
        "rms_norm",
        "rms_norm_backward",
        "gemv",
        "allclose",
    }


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_mesh_of_one_device(kind):
    x = placer(kind, sizes=(1, 1))(X, "i")
    assert jaxops.allclose(x, x)
    oracle.check_rms_norm(np.asarray(jaxops.rms_norm(x, WEIGHT)), X, WEIGHT)
    oracle.check_gemv(np.asarray(jaxops.gemv(x, WEIGHT)), X, WEIGHT)
    oracle.check_quantized(jax.device_get(jaxops.quantize(x)), X, Fp8())


def test_inside_a_shard_map_over_some_axes(place):
    x, weight = place(X, "i"), place(WEIGHT)

    def program(x, weight, dy):
        specs = {"in_specs": (P("i"), P()), "out_specs": P("i")}
        norm = jax.shard_map(jaxops.rms_norm, mesh=x_mesh, axis_names={"i"}, **specs)
        return jax.vjp(norm, x, weight)[1](dy)

    x_mesh = x.sharding.mesh
    (dx, dweight), collectives = run_sharded(program, x, weight, place(DY, "i"))
    oracle.check_rms_norm_gradients(X, WEIGHT, DY, dx=[dx], dweight=dweight)
    assert collectives == ["all-reduce"]
    assert kernels_in(program, x, weight, x) == ["rms_norm_backward"]


def test_a_contraction_that_shard_map_leaves_to_the_other_axis(place):
    a, x = place(normal(0, (64, 64)), None, "j"), place(X, "i", "j")
    product = jax.shard_map(
        jaxops.gemv,
        mesh=x.sharding.mesh,
        in_specs=(P(), P("i")),
        out_specs=P("i"),
        axis_names={"i"},
    )
    result, collectives = run_sharded(product, a, x)
    oracle.check_gemv(result, a, X)
    assert (collectives, kernels_in(product, a, x)) == (["all-reduce"], ["gemv"])


def test_vmap_on_a_mixed_mesh():
    x = placer(AxisType.Explicit, AxisType.Auto)(X.reshape(2, 4, 64), "i", "j")
    y, collectives = run_sharded(jax.vmap(jaxops.rms_norm), x)
    oracle.check_rms_norm(y.reshape(X.shape), X)
    assert (collectives, kernels_in(jax.vmap(jaxops.rms_norm), x)) == ([], ["rms_norm"])


def test_shards_over_parts_of_a_mesh_axis():
    def program(x, a):
        return jaxops.gemv(a, x.reshape(2, 4, 64).swapaxes(0, 1))

    place, a = placer(AxisType.Auto, sizes=(4, 1)), normal(0, (16, 64), "bfloat16")
    result, collectives = run_sharded(program, place(X, "i"), place(a))
    oracle.check_gemv(result, a, X.reshape(2, 4, 64).swapaxes(0, 1))
    assert "all-reduce" not in collectives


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


def test_a_sharded_normalised_axis_exchanges_only_sums(place):
    x, dy, weight = place(X, None, "j"), place(DY, None, "j"), place(WEIGHT, "j")
    assert run_sharded(jaxops.rms_norm, x, weight)[1] == ["all-reduce"]
    as_given = jax.jit(gradients, out_shardings=(x.sharding, weight.sharding, None))
    (dx, dweight, _), collectives = run_sharded(as_given, x, weight, dy)
    oracle.check_rms_norm_gradients(X, WEIGHT, DY, dx=[dx], dweight=dweight)
    assert set(collectives) == {"all-reduce"}


def test_a_forced_kernel_gathers_a_normalised_axis(place):
    norm = functools.partial(jaxops.rms_norm, implementation="ffi")
    x = place(X, None, "j")
    oracle.check_rms_norm(run_sharded(norm, x)[0], X)
    assert kernels_in(norm, x) == ["rms_norm"]


def test_a_sharded_weight_is_gathered_and_the_rows_stay_whole(place):
    arguments = place(X, "i"), place(WEIGHT, "j")
    y, collectives = run_sharded(jaxops.rms_norm, *arguments)
    oracle.check_rms_norm(y, X, WEIGHT)
    assert (collectives, kernels_in(jaxops.rms_norm, *arguments)) == (["all-gather"], ["rms_norm"])


def test_uneven_shards():
    place = placer(AxisType.Auto)
    rows = NamedSharding(place(X).sharding.mesh, P(("i", "j")))

    def program(x, weight, dy):
        x, dy = jax.lax.with_sharding_constraint((x + 1, dy + 1), rows)
        products = jaxops.gemv(x, weight), jaxops.gemv(x, dy[:, 0], trans="T")
        verdict = jaxops.allclose(x, jax.lax.with_sharding_constraint(x * 2, rows) / 2)
        return (x, dy), jaxops.rms_norm(x), gradients(x, weight, dy), products, verdict

    arguments = (place(each.astype("float32")) for each in (X[:7], WEIGHT, DY[:7]))
    ((x, dy), y, (dx, dweight, _), products, verdict), _ = run_sharded(program, *arguments)
    oracle.check_rms_norm(y, x)
    oracle.check_rms_norm_gradients(x, WEIGHT, dy, dx=[dx], dweight=dweight)
    oracle.check_gemv(products[0], x, WEIGHT)
    oracle.check_gemv(products[1], x, dy[:, 0], trans="T")
    assert verdict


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


BLOCKS = ["tensor", "row", "column", (4, 16), (3, 24), (128, 128)]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_quantising_a_sharded_array_gathers_none_of_it(place, block):
    quantize = functools.partial(jaxops.quantize, recipe=Fp8(block=block))
    q, collectives = run_sharded(quantize, place(X, "i", "j"))
    jax.tree.map(assert_same_bits, q, quantize(X))
    assert set(collectives) <= (set() if block == (4, 16) else {"all-reduce"})
    assert_same_bits(quantize(place(X, "j")).dequantize(), quantize(X).dequantize())


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("spec", [("i", "j"), (None, ("j", "i"))], ids=str)
def test_any_quantized_can_be_sharded(place, block, spec):
    q = jaxops.quantize(X, Fp8(block=block))
    sharded = place(q, *spec)
    result, collectives = run_sharded(jaxops.gemv, sharded, place(WEIGHT))
    oracle.check_gemv(result, q, WEIGHT)
    assert collectives == ["all-reduce"]
    assert_same_bits(sharded.dequantize(), q.dequantize())


def test_shards_that_split_a_block(place):
    q = jaxops.Quantized(np.ones((128, 384), "float8_e4m3fn"), [[1, 2, 4]], (128, 128))
    arguments = place(q, None, "j"), place(np.ones(384, "float32"))
    np.testing.assert_array_equal(jaxops.gemv(*arguments), 896)
    assert kernels_in(jaxops.gemv, *arguments) == ["gemv"]


def test_the_shardings_of_a_quantized_serve_shard_map():
    mesh = placer(AxisType.Explicit)(X).sharding.mesh
    q = jaxops.quantize(X, Fp8(block="column"))
    with jax.set_mesh(mesh):
        specs = q.shardings(P("i"))
        product = jax.shard_map(jaxops.gemv, in_specs=(specs, P()), out_specs=P("i"))
        result = product(jax.device_put(q, specs), WEIGHT)
    oracle.check_gemv(np.asarray(result), q, WEIGHT)
    with pytest.raises(ValueError, match=r"under jax\.set_mesh"):
        q.shardings(P("i"))


def test_vmap_of_quantize(place):
    x, recipe = normal(0, (2, 256, 256), "bfloat16"), Fp8(block=(128, 128))
    q = jax.vmap(lambda x: jaxops.quantize(x, recipe))(place(x, "i", "j"))
    jax.tree.map(assert_same_bits, q, jaxops.quantize(x, recipe))


@pytest.mark.parametrize("block", ["tensor", "row", (3, 24)], ids=str)
@pytest.mark.parametrize("spec", [(), ("j",), (None, "j")], ids=str)
def test_rows_of_a_table_for_sharded_tokens(place, block, spec):
    q, tokens = jaxops.quantize(X, Fp8(block=block)), np.array([[7, 0, 3], [3, 1, -1]])
    rows = jax.jit(lambda q, tokens: q[tokens])(place(q, *spec), place(tokens, "i"))
    assert_same_bits(rows.dequantize(), np.asarray(q)[tokens])


def test_rows_of_a_table_with_a_sharding_of_their_own():
    place, q = placer(AxisType.Explicit), jaxops.quantize(X)
    tokens = place(np.array([7, 0, 3, 3]), "i")
    with jax.set_mesh(tokens.sharding.mesh):
        rows = jax.jit(lambda q, tokens: q.at[tokens].get(out_sharding=P("j")).dequantize())
        result = rows(place(q, "i"), tokens)
    assert result.sharding.spec == P("j", None)
    assert_same_bits(result, np.asarray(q)[np.asarray(tokens)])


@pytest.mark.parametrize("recipe", [Fp8(block=(1, 32)), Fp8(block=(1, 64)), Fp8()], ids=str)
@pytest.mark.parametrize("spec", [("i",), ("i", "j")], ids=str)
def test_the_quantising_norm(place, recipe, spec):
    norm = functools.partial(jaxops.rms_norm, out_dtype=recipe)
    q, collectives = run_sharded(norm, place(X, *spec))
    oracle.check_quantized(q, oracle.rms_norm(X), recipe, slack=1e-6)
    assert set(collectives) == ({"all-reduce"} if "j" in spec else set())


@pytest.mark.parametrize(
    ("spec", "expected"), [(("i",), ["all-reduce"]), ((None, "j"), [])], ids=["stack", "heads"]
)
def test_an_index_into_a_sharded_stack_moves_no_matrix(place, spec, expected):
    stack, x, index = normal(0, (4, 2, 6, 8)), normal(1, (9, 2, 8)), np.arange(-4, 5)
    indexed = functools.partial(jaxops.gemv, index=index)
    result, collectives = run_sharded(indexed, place(stack, *spec), place(x))
    oracle.check_gemv(result, stack[np.minimum(index, 3)], x)
    assert collectives == expected

    gradient = jax.grad(lambda stack, x: indexed(stack, x).sum())
    expected_gradient = np.zeros(stack.shape)
    np.add.at(expected_gradient, np.minimum(index, 3), x[:, :, None])
    result, collectives = run_sharded(gradient, place(stack, *spec), place(x))
    np.testing.assert_allclose(result, expected_gradient, atol=1e-6)
    assert "all-gather" not in collectives


def test_allclose_reduces_one_flag(place):
    different = X.copy()
    different[7, 63] += 1
    for b, expected in ((X, True), (different, False)):
        verdict, collectives = run_sharded(jaxops.allclose, place(X, "i", "j"), place(b, "i", "j"))
        assert verdict == expected
        assert set(collectives) == {"all-reduce"}


@pytest.mark.filterwarnings("error")
def test_allclose_keeps_numpys_float64_under_jit(place):
    x, exact = place(X, "i"), oracle.exact(X)
    assert jax.jit(lambda x: jaxops.allclose(x, exact, 0, 0))(x)
    assert not jax.jit(lambda x: jaxops.allclose(x, exact * (1 + 1e-12), 0, 0))(x)


def test_a_weight_whose_gradient_is_to_stay_unreduced():
    x = placer(AxisType.Explicit)(X, "i")
    with jax.set_mesh(x.sharding.mesh):
        weight = jax.device_put(WEIGHT, P(reduced={"i"}))
        _, dweight, _ = jax.jit(gradients)(x, weight, x)
        assert dweight.sharding.spec.unreduced == {"i"}
        oracle.check_rms_norm_gradients(X, WEIGHT, X, dweight=np.asarray(jax.reshard(dweight, P())))


def check_in_one_of_two_processes(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("i",), (kind,))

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
        "from tests.core.test_sharding import *;"
        "[check_in_one_of_two_processes(kind) for kind in (AxisType.Explicit, AxisType.Auto)]"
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
    assert (collectives, kernels_in(jax.vmap(jaxops.rms_norm), x)) == ([], ["rms_norm"])
