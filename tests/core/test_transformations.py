"""Derivatives and control flow against plain float64 `jax.numpy`, and JAX's other machinery."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxops
from tests import oracle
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
    compiled = jax.jit(jax.grad(loss(wrap(layer)), EVERY)).lower(*ARGUMENTS)
    assert "rms_norm_tangent" not in compiled.as_text(debug_info=True)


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


@pytest.mark.parametrize("block", ["tensor", "row", "column", (4, 4)], ids=str)
def test_scan_over_a_quantised_stack_takes_a_layer_a_step(block):
    stack, x = jaxops.quantize(normal(0, (3, 8, 8)), jaxops.Fp8(block=block)), normal(1, 8)
    from_checkpoint = jaxops.Quantized(stack.values, stack.scale[:1], block)
    for each in (stack, from_checkpoint):
        products = jax.lax.map(lambda a: jaxops.gemv(a, x), each)
        oracle.check_gemv(np.asarray(products), each, x)


@pytest.mark.parametrize("block", ["tensor", "row", "column", (128, 128), (2, 4)], ids=str)
@pytest.mark.parametrize("shape", [(5, 8), (5,)], ids=["vectors", "scalars"])
def test_vmap_of_quantize_gives_a_usable_quantized(shape, block):
    x, recipe = normal(0, shape), jaxops.Fp8(block=block)
    expected = np.stack([jaxops.quantize(each, recipe).dequantize() for each in x])
    q = jax.vmap(lambda each: jaxops.quantize(each, recipe))(x)
    assert_same_bits(q.dequantize(), expected)
    assert_same_bits(jax.vmap(jaxops.Quantized.dequantize)(q), expected)
    if x.ndim == 2:
        assert_same_bits(q[3].dequantize(), expected[3])
        oracle.check_gemv(np.asarray(jaxops.gemv(q, x[0])), q, x[0])
        oracle.check_gemv(np.asarray(jaxops.gemv(x, q)), x, q)


def test_a_policy_saves_the_product_under_remat():
    policies = jax.checkpoint_policies
    named = policies.save_only_these_names("product")

    def products(policy):
        @functools.partial(jax.remat, policy=policy)
        def layer(a, x):
            return jnp.sin(checkpoint_name(jaxops.gemv(a, x), "product"))

        return len(jaxops.explain(jax.value_and_grad(loss(layer)), jnp.ones((4, 4)), jnp.ones(4)))

    assert products(None) == 2
    assert products(policies.save_from_both_policies(policies.dots_saveable, named)) == 1


@pytest.mark.parametrize("zero", ["alpha", "beta"])
def test_a_zero_factor_ignores_a_nan_tangent(run, zero):
    def tangent(a, x, y, **options):
        ignored = (jnp.nan, jnp.nan, 1) if zero == "alpha" else (1, 1, jnp.nan)
        tangents = tuple(map(jnp.full_like, (a, x, y), ignored))
        return jax.jvp(
            functools.partial(jaxops.gemv, **{zero: 0.0}, **options), (a, x, y), tangents
        )

    _, result = run(tangent, *(np.ones(shape, "float32") for shape in [(2, 3), 3, 2]))
    np.testing.assert_array_equal(result, 1 if zero == "alpha" else 6)


def test_operands_that_broadcast_in_turns_along_many_axes():
    odd, even = (2, 1) * 6, (1, 2) * 6
    a, x = normal(0, (2,) * 8 + (4, 32)), normal(1, (2, 1) * 4 + (32,))
    oracle.check_gemv(np.asarray(jaxops.gemv(a, x)), a, x)
    x, weight = normal(0, (2,) * 12 + (16,)), normal(1, (*odd, 16))
    oracle.check_rms_norm(np.asarray(jaxops.rms_norm(x, weight, axis=-1)), x, weight)
    dx, _, dbias = jax.grad(
        lambda x, weight, bias: jaxops.rms_norm(x, weight, bias=bias, axis=-1).sum(), (0, 1, 2)
    )(x, weight[(0,) * 12], weight)
    oracle.check_rms_norm_gradients(x, weight[(0,) * 12], np.ones_like(x), dx=[dx], dbias=dbias)
    q = jaxops.quantize(x[..., None, :], scale=np.ones((*even, 1, 1)))
    np.testing.assert_array_equal(q.values[..., 0, :], oracle.to_fp8(x, q.dtype))


@pytest.mark.parametrize("rank", range(5, 9))
def test_gemv_on_both_sides_of_the_handlers_limit_on_axes(rank):
    a, x = normal(0, (2,) * rank + (4, 32)), normal(1, (17, *((2, 1) * 4)[:rank], 32))
    q = jaxops.quantize(a)
    oracle.check_gemv(np.asarray(jaxops.gemv(q, x)), q, x)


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
