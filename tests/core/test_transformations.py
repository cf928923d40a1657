"""Derivatives and control flow against plain float64 `jax.numpy`, and JAX's other machinery."""

import concurrent.futures
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.test_rms_norm_gradients import gradients
from tests.support import KERNELS, ON_GPU, assert_same_bits, normal


def plain_layer(x, weight, bias, a):
    total = x + jnp.sin(x)
    y = total / jnp.sqrt(jnp.mean(total**2, -1, keepdims=True) + 1e-6) * weight + bias
    return bias[0] * y @ a.T + weight[1] * total


def layer(x, weight, bias, a, **options):
    y, total = jaxops.add_rms_norm(x, jnp.sin(x), weight, bias=bias, **options)
    return jaxops.gemv(a, y, total, alpha=bias[0], beta=weight[1], **options)


def loss(fn):
    return lambda *args: jnp.sum(jnp.cos(fn(*args)))


def scanned(fn):
    return lambda x, *rest: jax.lax.scan(lambda x, _: (fn(x, *rest) / 4, None), x, length=2)[0]


def in_cond(fn):
    return lambda x, *rest: jax.lax.cond(x[0, 0] < 99, fn, lambda x, *_: x, x, *rest)


def transposed_twice(fn):
    def apply(*args):
        result, linear = jax.linearize(fn, *args)
        transposed = jax.linear_transpose(linear, *args)
        return transposed(result), jax.linear_transpose(transposed, result)(args)

    return apply


EVERY = (0, 1, 2, 3)
TRANSFORMS = {
    "grad": lambda fn: jax.grad(loss(fn), EVERY),
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "jacfwd": lambda fn: jax.jacfwd(fn, EVERY),
    "jacrev": lambda fn: jax.jacrev(fn, EVERY),
    "hessian": lambda fn: jax.hessian(loss(fn), (0, 1)),
    "grad of grad": lambda fn: jax.grad(lambda *a: jnp.sum(jax.grad(loss(fn), 1)(*a) ** 2), EVERY),
    "linear_transpose": transposed_twice,
    "remat": lambda fn: jax.grad(loss(jax.remat(fn)), EVERY),
    "scan": lambda fn: jax.grad(loss(scanned(fn)), EVERY),
    "cond": lambda fn: jax.grad(loss(in_cond(fn)), EVERY),
    "grad of vmap": lambda fn: jax.grad(
        loss(lambda x, w, b, a: jax.vmap(fn, (None, 1, 1, None))(x, jnp.outer(w, b), a, a)), EVERY
    ),
}
ARGUMENTS = [normal(seed, shape) for seed, shape in enumerate([(2, 3), 3, 3, (3, 3)])]


def assert_close_to_float64(actual, fn, arguments):
    with jax.enable_x64(True):
        expected = jax.device_get(
            jax.jit(fn)(*(a.astype(np.result_type(a, float)) for a in arguments))
        )
    for own, true in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, true, rtol=0, atol=3e-5 * np.max(abs(true)))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(run, implementation, name):
    def transformed(*args, **options):
        return TRANSFORMS[name](functools.partial(layer, **options))(*args)

    # Mapped over every direction at once, gemv has more vectors than a kernel takes.
    many_vectors = name in ("jacfwd", "hessian")
    actual = jax.jit(transformed)(*ARGUMENTS) if many_vectors else run(transformed, *ARGUMENTS)
    assert_close_to_float64(actual, TRANSFORMS[name](plain_layer), ARGUMENTS)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.remat, scanned])
def test_grad_reaches_the_fused_kernel(wrap):
    calls = jaxops.explain(jax.grad(loss(wrap(layer)), EVERY), *ARGUMENTS)
    backward = [call.implementation for call in calls if call.op == "rms_norm_backward"]
    assert backward == [KERNELS[-1]]
    assert "rms_norm_tangent" not in [call.op for call in calls]


@pytest.mark.parametrize("trans", "NTC")
@pytest.mark.parametrize("real_x", [False, True])
def test_complex_gemv_derivatives(trans, real_x):
    arguments = [
        normal(i, s) + 1j * normal(i + 9, s) for i, s in enumerate([(3, 3), (2, 3), 3, (), ()])
    ]
    arguments = [
        np.asarray(each.real if real_x and at == 1 else each) for at, each in enumerate(arguments)
    ]

    def ours(a, x, y, alpha, beta):
        return jaxops.gemv(a, x, y, alpha=alpha, beta=beta, trans=trans)

    def plain(a, x, y, alpha, beta):
        return alpha * x @ {"N": a.T, "T": a, "C": a.conj()}[trans] + beta * y

    def derivatives(fn):
        return lambda *args: (
            jax.grad(lambda *a: abs(fn(*a)).sum(), range(5))(*args),
            jax.jvp(fn, args, args),
        )

    assert_close_to_float64(derivatives(ours)(*arguments), derivatives(plain), arguments)


@pytest.mark.parametrize("linear", range(3))
def test_gemv_transposes_in_each_operand(linear):
    operands = [normal(i, s) for i, s in enumerate([(2, 3, 3), 3, ()])]

    def transpose(product):
        def apply(a, x, alpha):
            def of(value):
                return product(
                    *(value if at == linear else each for at, each in enumerate((a, x, alpha)))
                )

            return jax.linear_transpose(of, (a, x, alpha)[linear])(x)

        return apply

    actual = transpose(lambda a, x, alpha: jaxops.gemv(a, x, alpha=alpha, index=1))(*operands)
    assert_close_to_float64(actual, transpose(lambda a, x, alpha: alpha * (a[1] @ x)), operands)


def test_second_derivatives_of_a_huge_row():
    def curvature(x):
        return jax.hessian(lambda x: jaxops.rms_norm(x, eps=0)[0])(x)

    x = np.float32([1, 2, 3, 4])
    np.testing.assert_allclose(
        curvature(x * 2.0**50) * 2.0**100, curvature(x), rtol=1e-5, atol=1e-7
    )


def test_allclose_ends_a_while_loop_for_each_example(run):
    def halvings(starts, tolerances, **options):
        def count(start, atol):
            def goes_on(state):
                return ~jaxops.allclose(state[0], 0.0, atol=atol, **options)

            return jax.lax.while_loop(goes_on, lambda s: (s[0] / 2, s[1] + 1), (start, 0))[1]

        return jax.vmap(count)(starts, tolerances)

    assert run(halvings, np.float32([[8, 1], [1, 32]]), np.float32([1, 4])).tolist() == [3, 3]


def everything(x, weight):
    q = jaxops.quantize(x, jaxops.Fp8(block=(2, 32)))
    norm = jaxops.rms_norm(q, weight, out_dtype=jaxops.Fp8()).dequantize()
    products = jaxops.gemv(q, weight, alpha=0.5), jaxops.gemv(x, weight, x[:, 0], beta=2)
    return norm, products, gradients(x, weight, x), jaxops.allclose(x, weight, 1e-3)


X, WEIGHT = normal(0, (4, 64), "bfloat16"), normal(1, 64)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        jax.disable_jit,
    ],
    ids=["x64", "strict dtypes", "strict ranks", "no jit"],
)
def test_settings_change_no_bit(setting):
    expected = everything(X, WEIGHT)
    with setting():
        jax.tree.map(assert_same_bits, everything(X, WEIGHT), expected)
        jax.jit(everything).trace(X, WEIGHT).lower(lowering_platforms=("cuda",))


def test_export():
    targets = [
        "jaxops_gemv",
        "jaxops_rms_norm",
        "jaxops_rms_norm_backward",
        "jaxops_encode",
        "jaxops_allclose",
    ]
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    exported = jax.export.export(jax.jit(everything), disabled_checks=checks)(X, WEIGHT)
    restored = jax.export.deserialize(exported.serialize())
    jax.tree.map(assert_same_bits, restored.call(X, WEIGHT), jax.jit(everything)(X, WEIGHT))


def test_the_persistent_compilation_cache(tmp_path):
    code = (
        "from tests.core.test_transformations import *; hits = [];"
        "jax.monitoring.register_event_listener(lambda e, **_: hits.append('cache_hits' in e));"
        "print(jax.jit(everything)(X, WEIGHT)[1][0].tolist(), any(hits))"
    )
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True)
        for _ in range(2)
    )
    assert second == first.replace("False", "True") != first


def test_donation_and_inputs_that_stay_intact():
    x, dy = jnp.asarray(X), jnp.asarray(X[::-1])
    expected = gradients(x, WEIGHT, dy)
    assert_same_bits(dy, X[::-1])
    jax.tree.map(assert_same_bits, jax.jit(gradients, donate_argnums=0)(x, WEIGHT, dy), expected)
    assert x.is_deleted()


def test_sixteen_threads_at_once_change_no_bit():
    x, weight = jnp.asarray(normal(0, (512, 1024), "bfloat16")), jnp.asarray(normal(1, 1024))
    program = jax.jit(everything)
    expected = jax.device_get(program(x, weight))
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        for results in threads.map(
            lambda _: jax.device_get(program(x, weight)), range(96), timeout=120
        ):
            jax.tree.map(assert_same_bits, results, expected)


@pytest.mark.gpu
def test_cuda_graphs_replay():
    def with_fallback(x, weight):
        q = jaxops.quantize(x, jaxops.Fp8(jnp.float8_e4m3fnuz))
        return everything(x, weight), jaxops.gemv(q, weight), jaxops.gemv(x.T, x[:, 0], trans="N")

    graphs = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    captured = jax.jit(with_fallback, compiler_options=graphs)
    direct = jax.jit(with_fallback, compiler_options={"xla_gpu_enable_command_buffer": ""})
    for seed in range(4):
        x = normal(seed, X.shape, "bfloat16")
        jax.tree.map(assert_same_bits, captured(x, WEIGHT), direct(x, WEIGHT))


@pytest.mark.parametrize("size", [10496 if ON_GPU else 1000])
def test_results_repeat_bit_for_bit(size):
    a = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    program = jax.jit(
        lambda a: ([jaxops.gemv(a, a[0], trans=t) for t in "NT"], gradients(a, a[0], a[::-1]))
    )
    expected = jax.device_get(program(a))
    for _ in range(4):
        jax.tree.map(assert_same_bits, program(a), expected)
