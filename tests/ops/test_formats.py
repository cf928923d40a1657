"""int8, int4, MXFP4 and NVFP4: their codes, their recipes, and gemv on them."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops import Fp8, Int4, Int8, Mxfp4, Nvfp4, Quantized
from jaxops._core.quantized import with_column_order
from tests import oracle
from tests.core.test_sharding import placer, run_sharded
from tests.support import assert_same_bits, normal

RECIPES = {
    "int8": Int8(),
    "uint8": Int8((1, 32), symmetric=False, scale_dtype="float16"),
    "int4": Int4((3, 20), symmetric=True, scale_dtype="float32"),
    "uint4": Int4((1, 32)),
    "mxfp4": Mxfp4(),
    "nvfp4": Nvfp4(),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
either = pytest.mark.parametrize("implementation", [None, "xla"])
# Written out here, so that the test does not rest on a library's table.
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
EVERY_VALUE = {
    "int8": np.arange(-128, 128),
    "uint8": np.arange(256),
    "int4": np.arange(-8, 8),
    "uint4": np.arange(16),
    "float4_e2m1fn": np.concatenate([E2M1, np.negative(E2M1)]),
}


def weights(shape, recipe, seed=0):
    """Rows of different sizes, and not centred on zero."""
    sizes = 2.0 ** (np.arange(shape[-2]) % 5)[:, None]
    return jaxops.quantize(((normal(seed, shape) + 0.5) * sizes).astype("float32"), recipe)


@pytest.mark.parametrize("vector_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", EVERY_VALUE)
def test_every_code_decodes_exactly_in_every_place(run, dtype, vector_dtype):
    # Row r has code r + c in column c, so a few columns show each code at each place in a word.
    every = EVERY_VALUE[dtype]
    numbers = every[np.add.outer(np.arange(len(every)), np.arange(512)) % len(every)]
    convert = np.asarray if vector_dtype == "bfloat16" else jnp.asarray
    zero_point = None if dtype.startswith("float") else 3
    q = Quantized(convert(numbers.astype(dtype)), 0.5, "tensor", zero_point=zero_point)
    expected = (numbers - (zero_point or 0)) * 0.5
    assert_same_bits(q.values, numbers.astype(dtype))
    np.testing.assert_array_equal(q.dequantize(), expected)
    rows, columns = np.eye(8, len(every), dtype="f"), np.eye(16, 512, 240, dtype=vector_dtype)
    np.testing.assert_array_equal(run(jaxops.gemv, q, rows, trans="T"), expected[:8])
    products = run(jaxops.gemv, q, columns, out_dtype="float32")
    np.testing.assert_array_equal(products, expected.T[240:256])


@each_recipe
@pytest.mark.parametrize("shape", [(7, 64), (2, 5, 77), (33,), (4, 1)], ids=str)
@pytest.mark.parametrize("size", [1, 1e-3, 300])
def test_quantize_rounds_to_the_nearest_value_and_uses_the_range(recipe, shape, size):
    x = normal(0, shape, scale=size)
    q = jaxops.quantize(x, recipe)
    assert (q.shape, q.dtype, q.block) == (shape, recipe.dtype, recipe.block)
    assert q.scale.dtype == recipe.scale_dtype
    scale, zero_point = oracle.scaling(q)
    jaxops.testing.assert_max_ulp(np.asarray(q.values), x / scale + zero_point, 0.5001)
    jaxops.testing.assert_max_ulp(q, x, 0.5001)
    # No scale is more than one step of its own dtype too large.
    values = EVERY_VALUE[q.dtype.name]
    span = oracle.block_maxima(abs(x), q.block)
    if q.zero_point is not None:
        span = oracle.block_maxima(x.clip(0), q.block) + oracle.block_maxima(
            -x.clip(None, 0), q.block
        )
    limits = ml_dtypes.finfo(q.scale.dtype)
    step = 0 if limits.minexp < -100 else float(limits.smallest_subnormal)
    step *= 1 if q.tensor_scale is None else oracle.exact(q.tensor_scale)
    assert np.all(scale <= span / values.max() * (1 + float(limits.eps) + 1e-6) + step)


@each_recipe
def test_zeros_infinities_and_nan(recipe):
    x = np.zeros((9, 64), "float32")
    x[3, :3], x[6, 0] = [1, np.inf, -np.inf], np.nan
    value = np.asarray(jaxops.quantize(x, recipe))
    np.testing.assert_array_equal(value[:3], 0)
    assert np.isfinite(value[:6]).all()
    assert value[3, 1] >= value[3, 0] > 0 >= value[3, 2]
    assert np.isnan(value[6, 0])


@pytest.mark.parametrize("recipe", [Int8(), Mxfp4()], ids=str)
def test_given_scales(recipe):
    scale = np.full((2, 1), 2, recipe.scale_dtype)
    q = jaxops.quantize(np.float32([[3, 5, 1e9], [np.nan, 0, 0]]), recipe, scale=scale)
    assert np.asarray(q)[0].tolist() == ([4, 4, 254] if recipe == Int8() else [3, 4, 12])
    assert np.isnan(q)[1].all()
    with pytest.raises(TypeError, match="takes no scale"):
        jaxops.quantize(np.ones(4), Int4(), scale=1.0)


@each_recipe
def test_four_bits_take_four_bits(recipe):
    q = jaxops.quantize(normal(0, (96, 1024)), recipe)
    bits = 4 if "4" in q.dtype.name else 8
    assert q.nbytes == sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(q))
    assert bits <= 8 * q.nbytes / q.size < bits + 0.8


@each_recipe
@pytest.mark.parametrize("trans", "NT")
@pytest.mark.parametrize(
    ("shape", "vectors", "dtype"),
    [((40, 576), 1, "bfloat16"), ((37, 77), 3, "float32"), ((2, 9, 160), 20, "float16")],
    ids=str,
)
def test_gemv(run, recipe, shape, vectors, dtype, trans):
    a = weights(shape, recipe)
    outputs, terms = shape[-2:] if trans == "N" else shape[:-3:-1]
    x, y = normal(1, (vectors, *shape[:-2], terms), dtype), normal(2, outputs, dtype)
    result = run(jaxops.gemv, a, x, y, alpha=0.5, trans=trans)
    assert result.dtype == dtype
    oracle.check_gemv(result, a, x, y, alpha=0.5, trans=trans)


@pytest.mark.parametrize("recipe", [Int4(), Nvfp4()], ids=str)
@pytest.mark.parametrize("trans", "NT")
def test_the_reference_on_a_matrix_that_it_widens_in_steps(recipe, trans):
    a = weights((2100, 2100), recipe)
    x = normal(1, (17, 2100))
    oracle.check_gemv(
        np.asarray(jaxops.gemv(a, x, trans=trans, implementation="xla")), a, x, trans=trans
    )


@either
@each_recipe
@pytest.mark.parametrize("tokens", [2, 9])
def test_experts_and_the_gradient_for_x(run, recipe, tokens):
    stack, x, routes = (
        weights((3, 10, 44), recipe),
        normal(1, (tokens, 44)),
        np.arange(tokens) % 4 - 1,
    )

    def program(stack, x, **options):
        product = jax.vmap(lambda x, i: jaxops.gemv(stack, x, index=i, **options))
        result, pull_back = jax.vjp(lambda x: product(x, routes), x)
        return result, pull_back(result)[0]

    result, gradient = run(program, stack, x)
    oracle.check_gemv(result, oracle.exact(stack)[routes], x)
    oracle.check_gemv(gradient, oracle.exact(stack)[routes], result, trans="T")


@each_recipe
def test_scan_vmap_and_indexing(recipe):
    stack, x = weights((3, 10, 44), recipe), normal(1, 44)
    for over in (jax.lax.map, lambda fn, xs: jax.vmap(fn)(xs)):
        oracle.check_gemv(np.asarray(over(lambda a: a @ x, stack)), stack, x)
    for index in (1, (slice(1, 3), np.array([9, 0])), (np.array([2, 0]), np.array([4, 5])), (0, 7)):
        assert_same_bits(stack[index].dequantize(), np.asarray(stack)[index])
    rows = jax.vmap(lambda row: jaxops.quantize(row, recipe))(normal(2, (5, 44)))
    oracle.check_gemv(np.asarray(rows @ x), rows, x)


@each_recipe
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("width", [80, 44])
def test_on_a_mesh(recipe, kind, width):
    place, matrix = placer(kind), normal(0, (8, width))
    q = jaxops.quantize(matrix, recipe)
    jax.tree.map(assert_same_bits, jaxops.quantize(place(matrix, "i", "j"), recipe), q)
    sharded = place(q, "i", "j")
    assert_same_bits(sharded.dequantize(), q.dequantize())
    for trans, x in (("N", normal(1, width)), ("T", normal(1, 8))):
        product = functools.partial(jaxops.gemv, trans=trans)
        result, collectives = run_sharded(product, sharded, place(x, "j"))
        oracle.check_gemv(result, q, x, trans=trans)
        assert "all-reduce" in collectives or (trans, width) == ("N", 44)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_plain_matrix_of_bytes(run, dtype):
    a, x = np.arange(256 * 8).reshape(8, 256).astype(dtype), normal(0, 256, "bfloat16")
    result = run(jaxops.gemv, a, x)
    assert result.dtype == "float32"
    oracle.check_gemv(result, a, x)


def test_nvfp4s_scales_together_leave_float16s_range(run):
    values, scale = np.full((1, 64), 6, "float4_e2m1fn"), np.full((1, 4), 448, "float8_e4m3fn")
    q = Quantized(values, scale, (1, 16), tensor_scale=2.0**-10)
    assert run(jaxops.gemv, q, np.ones(64, "float16")) == 168
    oracle.check_gemv(run(jaxops.gemv, q, np.full(64, 1e35, "f")), q, np.full(64, 1e35, "f"))


@either
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize("tensor_scale", [3.0, [2.0, 3.0], normal(0, (2, 5, 1))], ids=np.shape)
def test_a_tensor_scale_with_any_values(run, dtype, tensor_scale):
    q = Quantized(
        normal(0, (2, 5, 8), dtype, 9), normal(1, (2, 2, 2)), (3, 4), tensor_scale=tensor_scale
    )
    for trans, x in (("N", normal(2, 8)), ("T", normal(2, 5))):
        oracle.check_gemv(run(jaxops.gemv, q, x, trans=trans), q, x, trans=trans)


@either
@pytest.mark.parametrize("trans", "NT")
def test_a_column_order(run, trans):
    stored = weights((2, 6, 44), Int4((1, 8)))
    order = np.stack([np.random.default_rng(seed).permutation(44) for seed in range(2)])
    expected = np.empty(stored.shape)
    np.put_along_axis(expected, order[:, None], oracle.exact(stored), -1)
    q = with_column_order(stored, order)
    for seen in (oracle.exact(q), np.asarray(q), np.asarray(q.mT).mT, np.stack(list(q))):
        np.testing.assert_array_equal(seen, expected)
    np.testing.assert_array_equal(q[1, 2:4], expected[1, 2:4])
    x, y = (normal(1, (3, size)) for size in ((44, 6) if trans == "N" else (6, 44)))
    result = run(jaxops.gemv, q, x, y, trans=trans, index=np.array([1, 0, 1]))
    oracle.check_gemv(result, expected[[1, 0, 1]], x, y, trans=trans)


@pytest.mark.parametrize("recipe", [Fp8(block="column"), Int4((2, 8))], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_it_acts_like_an_array(recipe, convert):
    q, stack = weights((6, 20), recipe), weights((2, 6, 20), recipe)
    assert (q.T.shape, q.T.T.shape, stack.mT.shape) == ((20, 6), (6, 20), (2, 20, 6))
    np.testing.assert_array_equal(oracle.exact(q.T), oracle.exact(q).T)
    assert_same_bits(q.T[3:5].astype("bfloat16"), q.dequantize("bfloat16").T[3:5])

    def array(*shape):
        return convert(normal(1, shape))

    pairs = [
        (q, array(20)),
        (q, array(20, 3)),
        (q, array(4, 20, 3)),
        (array(3, 20), q.T),
        (array(6), q),
        (stack, array(20, 3)),
        (stack, array(5, 1, 20, 3)),
        (array(2, 3, 6), stack),
        (q, q.T),
        (q[0], array(20)),
        (q[0], array(20, 3)),
        (array(3, 20), q[0]),
    ]
    for left, right in pairs:
        expected, actual = oracle.exact(left) @ oracle.exact(right), left @ right
        assert actual.shape == expected.shape
        tolerance = 2 * float(jnp.finfo(actual.dtype).eps) + oracle.SUM_BOUND
        sizes = abs(oracle.exact(left)) @ abs(oracle.exact(right))
        assert np.all(abs(oracle.exact(actual) - expected) <= tolerance * sizes)
    with pytest.raises(ValueError, match="no matrix product"):
        q @ array(6)
    with pytest.raises(ValueError, match="transposed Quantized cannot be mapped"):
        jax.vmap(Quantized.dequantize)(weights((8, 8), Fp8()).T)


@pytest.mark.parametrize("recipe", [*RECIPES.values(), Fp8(scale_dtype="float8_e8m0fnu")], ids=str)
def test_a_gradient_is_refused_or_cut_off_but_never_zero(recipe):
    w, stop = normal(0, (4, 32)), jax.lax.stop_gradient
    for through in (
        lambda w: jaxops.quantize(w, recipe).dequantize(),
        lambda w: jaxops.quantize(w, recipe) @ jnp.eye(32),
        lambda w: jaxops.rms_norm(w, out_dtype=recipe).dequantize(),
    ):
        with pytest.raises(TypeError, match="stop_gradient"):
            jax.grad(lambda w, through=through: through(w).sum())(w)
        straight_through = jax.grad(lambda w, through=through: (w + stop(through(w) - w)).sum())
        np.testing.assert_array_equal(straight_through(w), np.ones_like(w))


VALUES = np.ones((2, 8), "uint4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Int4(scale_dtype="int8"), TypeError, "scale_dtype is int8"),
        (lambda: Int8(symmetric="no"), TypeError, "symmetric='no'"),
        (lambda: Nvfp4(16), ValueError, "block=16"),
        (lambda: jaxops.quantize(1.0, Int4()), ValueError, "a scalar has none"),
        (lambda: Quantized(VALUES, 1, "tensor", zero_point=0.5), TypeError, "use integers"),
        (lambda: Quantized(VALUES, 1, "tensor", zero_point=-1), ValueError, "must fit uint8"),
        (lambda: Quantized(VALUES, 1, "tensor", zero_point=[1, 2]), ValueError, "zero_point has"),
        (
            lambda: Quantized(VALUES, 1, "tensor", tensor_scale=[1, 2, 3]),
            ValueError,
            "tensor_scale",
        ),
        (
            lambda: Quantized(VALUES.astype("f").astype("float8_e5m2"), 1, "tensor", zero_point=1),
            TypeError,
            "needs integer values",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
