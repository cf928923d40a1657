"""What is particular to the CPU's gemv kernels: each decoder, with each way of applying scales."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Quantized
from tests import oracle
from tests.support import ON_GPU, normal

pytestmark = pytest.mark.skipif(ON_GPU, reason="the CUDA kernels serve only fp8")

gemv = functools.partial(jaxops.gemv, implementation="ffi", out_dtype="float32")
# A dtype of values, whether it has zero points, and a dtype of scales.
FORMATS = [
    ("int8", False, "float32"),
    ("uint8", True, "float16"),
    ("int4", False, "float16"),
    ("uint4", True, "bfloat16"),
    ("float4_e2m1fn", False, "float8_e4m3fn"),
    ("float8_e4m3fn", False, "float8_e8m0fnu"),
]
each_format = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: "-".join(map(str, kind)))


def from_codes(codes, dtype):
    mask = 15 if dtype in ("int4", "uint4", "float4_e2m1fn") else 255
    return (codes & mask).astype(np.uint8).view(dtype)


def zero_points(codes, dtype):
    return from_codes(codes, "uint8" if dtype.startswith("u") else "int8")


def weights(kind, shape, block, tensor_scale=None):
    dtype, has_zero_points, scale_dtype = kind
    rng = np.random.default_rng(0)
    values = from_codes(rng.integers(256, size=shape), dtype)
    values[np.isnan(values.astype(float))] = 0
    grid = (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], block, strict=True)))
    scale = (2.0 ** rng.uniform(-4, 4, grid)).astype(scale_dtype)
    zero_point = zero_points(rng.integers(16, size=grid), dtype) if has_zero_points else None
    return Quantized(values, scale, block, zero_point=zero_point, tensor_scale=tensor_scale)


def check_both_orders(a, counts, size=1.0, dtype="float32"):
    """One program for all the products, because compiling takes most of the time."""
    cases = [(trans, count) for trans in "NT" for count in counts]
    xs = [normal(1, (count, a.shape[trans == "N"]), dtype, scale=size) for trans, count in cases]
    program = jax.jit(
        lambda a, xs: [gemv(a, x, trans=t) for (t, _), x in zip(cases, xs, strict=True)]
    )
    value = oracle.exact(a)
    for (trans, _), x, result in zip(cases, xs, program(a, xs), strict=True):
        oracle.check_gemv(np.asarray(result), value, x, trans=trans)


@pytest.mark.parametrize("width", [256, 8, 1], ids="blocks of {}".format)
@pytest.mark.parametrize(
    ("dtype", "has_zero_points"),
    [
        *((dtype, each) for dtype in ("int8", "uint8", "int4", "uint4") for each in (False, True)),
        ("float4_e2m1fn", False),
    ],
)
def test_every_code_is_exact_in_every_place(dtype, has_zero_points, width):
    rows, columns = np.indices((256, 256))
    zero_point = zero_points(3 * rows + 2 * columns, dtype)[:, ::width] if has_zero_points else None
    scale = np.ones((256, 256 // width), "float32")
    a = Quantized(from_codes(rows + columns, dtype), scale, (1, width), zero_point=zero_point)
    identity = np.eye(256, dtype="float32")
    for trans, expected in (("N", oracle.exact(a).T), ("T", oracle.exact(a))):
        product = functools.partial(gemv, a, trans=trans)
        for x in (identity, identity.astype("bfloat16")):
            in_passes = jax.lax.map(product, x.reshape(16, 16, 256)).reshape(256, 256)
            np.testing.assert_array_equal(in_passes, expected)
            np.testing.assert_array_equal(product(x), expected)


@pytest.mark.parametrize("scale_dtype", ["float8_e8m0fnu", "float8_e4m3fn"])
def test_every_scale_of_one_byte(scale_dtype):
    scale = from_codes(np.arange(256), scale_dtype)
    a = Quantized(np.ones((256, 8), "float4_e2m1fn"), scale, "row")
    np.testing.assert_array_equal(gemv(a, np.eye(8, dtype="f")[3]), scale.astype(float))


@each_format
@pytest.mark.parametrize(
    ("shape", "block", "counts"),
    [
        ((13, 8), (13, 8), [1, 3]),
        ((133, 584), (1, 584), [1, 2, 15]),
        ((133, 584), (133, 1), [2]),
        ((131, 1160), (2, 384), [1, 5]),
        ((70, 4360), (1, 128), [1, 2]),
        ((261, 200), (1, 32), [1, 2, 7]),
        ((9, 1096), (3, 16), [16]),
        ((35, 304), (5, 100), [1, 3]),
        ((401, 72), (64, 1), [1]),
        ((401, 136), (33, 7), [2]),
        ((50, 584), (16, 1), [1, 15]),
        ((40, 4360), (17, 3), [1]),
        ((7, 1000), (2, 300), [1]),
    ],
    ids=str,
)
def test_blocks_and_the_edges_of_tiles(kind, shape, block, counts):
    check_both_orders(weights(kind, shape, block), counts)


@pytest.mark.parametrize("kind", [*FORMATS[2:5], ("int4", True, "float32")], ids=str)
@pytest.mark.parametrize(
    ("shape", "block"), [((70, 4360), (1, 32)), ((13, 8), (1, 8)), ((35, 584), (3, 584))], ids=str
)
def test_four_bits_with_bfloat16_vectors(kind, shape, block):
    """Some processors multiply these in pairs."""
    check_both_orders(weights(kind, shape, block), [1, 2, 7], dtype="bfloat16")


@pytest.mark.parametrize(("dtype", "lowest"), [("uint4", 0), ("int4", -8)])
@pytest.mark.parametrize("reach", [(0, 16), (0, 17), (-1, 15)], ids=str)
def test_pairs_are_exact_with_zero_points_in_and_past_the_codes_range(dtype, lowest, reach):
    rows, columns = np.indices((18 * 16, 256))
    zero_point = zero_points(lowest + np.clip(rows // 16 - (reach[0] < 0), *reach), dtype)[:, ::8]
    values, scale = from_codes(rows + columns, dtype), np.ones(zero_point.shape, "float32")
    a = Quantized(values, scale, (1, 8), zero_point=zero_point)
    identity = np.eye(16, 256, dtype="bfloat16")
    np.testing.assert_array_equal(gemv(a, identity), oracle.exact(a).T[:16])


@pytest.mark.parametrize("size", [2.0**-122, 3e37])
def test_pairs_take_the_smallest_and_the_largest_vectors(size):
    a = weights(FORMATS[2], (9, 256), (1, 32), tensor_scale=1 / size)
    x = (np.random.default_rng(0).uniform(1, 2, 256) * size).astype("bfloat16")
    x[::2] /= 32
    oracle.check_gemv(np.asarray(gemv(a, x)), a, x)


FOUR_BITS = [*FORMATS[2:5], ("int4", True, "bfloat16"), ("uint4", True, "float32")]


@pytest.mark.parametrize("kind", FOUR_BITS, ids=str)
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((2, 101, 584), (1, 24)),
        ((2, 97, 40), (1, 16)),
        ((2, 99, 264), (2, 128)),
        ((2, 96, 328), (1, 27)),
    ],
    ids=str,
)
def test_one_bfloat16_vector_of_any_range(kind, shape, block):
    """AVX2 takes it as integers, with more steps for small elements, or else as floats."""
    a, rng = weights(kind, shape, block), np.random.default_rng(0)
    value, product = oracle.exact(a), jax.jit(gemv)
    for spread, size in ((0, 1), (4, 1), (30, 1), (0, 2.0**-100), (0, 2.0**-110), (2, 2.0**90)):
        x = (
            normal(1, (2, shape[-1]))
            * size
            * 2 ** (spread * rng.normal(size=shape[-1]).clip(-3, 3))
        )
        x = x.astype("bfloat16")
        oracle.check_gemv(np.asarray(product(a, x)), value, x)


@pytest.mark.parametrize("zero", [8, 31, 32, 255])
def test_a_small_element_counts_where_its_large_neighbours_meet_zeros(zero):
    """The bound is then relative to that one product, so the vector must keep every bit."""
    codes = np.full((256, 256), 8) + np.eye(256, dtype=int)
    zero_point = np.full((256, 8), 8, "uint8")
    zero_point[-1] = zero
    scale = np.ones((256, 8), "bfloat16")
    a = Quantized(from_codes(codes, "uint4"), scale, (1, 32), zero_point=zero_point)
    x = np.full(256, -255.0)
    x[np.arange(24) * 9] *= -(0.5 ** np.arange(24))
    x = x.astype("bfloat16")
    result = np.asarray(gemv(a, x))
    np.testing.assert_array_equal(result[:-1], x[:-1].astype("float32"))
    oracle.check_gemv(result, a, x)


@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
def test_one_bfloat16_vector_with_an_extreme_element(special):
    a, x = weights(FORMATS[3], (96, 256), (1, 32), 1e-4), normal(1, (256,), "bfloat16").copy()
    x[77] = special
    oracle.check_gemv(np.asarray(gemv(a, x)), a, x)


def test_long_sums_of_one_bfloat16_value():
    scale = np.full((96, 1100), 1.1, "bfloat16")
    a, x = (
        Quantized(np.full((96, 35200), 7, "int4"), scale, (1, 32)),
        np.full(35200, 1.1, "bfloat16"),
    )
    oracle.check_gemv(np.asarray(gemv(a, x)), a, x)


@each_format
def test_each_part_of_a_stack_is_picked(kind):
    stack = weights(kind, (3, 21, 72), (2, 16), tensor_scale=normal(3, (3, 21, 1)))
    index = np.array([2, 0, -2])
    for trans, x in (("N", normal(1, (3, 72), "bfloat16")), ("T", normal(1, (3, 21), "float16"))):
        result = np.asarray(gemv(stack, x, index=index, trans=trans))
        oracle.check_gemv(result, oracle.exact(stack)[index], x, trans=trans)


@pytest.mark.parametrize("kind", FORMATS[:-1], ids=str)
@pytest.mark.parametrize("block", [(1, 128), (1, 16), (40, 3)], ids=str)
def test_sums_that_overflow_before_their_scales(kind, block):
    check_both_orders(weights(kind, (40, 136), block, tensor_scale=1e-8), counts=[2], size=3e37)


@pytest.mark.parametrize("width", [128, 32, 16, 4, 3])
@pytest.mark.parametrize(("smallest", "size"), [(2.0**-20, 1.0), (2.0**-126, 2.0**40)])
def test_small_scales_on_small_codes_lose_no_bits(width, smallest, size):
    values = from_codes(np.arange(40 * 256).reshape(40, 256) % 7 + 1, "float8_e4m3fn")
    scale = np.full((40, -(-256 // width)), 1.1 * smallest, "float32")
    check_both_orders(Quantized(values, scale, (1, width)), counts=[1, 3], size=size)


@pytest.mark.parametrize("width", [128, 32, 5])
def test_a_nan_scale_spoils_only_the_sums_that_its_block_is_in(width):
    scale = np.ones((9, -(-264 // width)), "bfloat16")
    scale[8, 1] = scale[3, -1] = np.nan
    check_both_orders(Quantized(np.ones((9, 264), "int4"), scale, (1, width)), counts=[1, 3])


@pytest.mark.parametrize("shape", [(4, 140000), (140000, 8)], ids=str)
@pytest.mark.parametrize("width", [2**20, 128, 32])
def test_long_sums_of_one_value(shape, width):
    scale = np.full((shape[0], -(-shape[1] // width)), 1.1, "float32")
    a, trans = Quantized(np.full(shape, 7, "int4"), scale, (1, width)), "NT"[shape[1] == 8]
    for count, dtype in ((1, "float32"), (3, "float32"), (3, "bfloat16")):
        x = np.full((count, 140000), 1.1, dtype)
        oracle.check_gemv(np.asarray(gemv(a, x, trans=trans)), a, x, trans=trans)


@pytest.mark.parametrize("recipe", [jaxops.Int4(), jaxops.Nvfp4()], ids=str)
def test_a_stack_and_its_scales_are_read_as_stored(recipe):
    stack = jax.eval_shape(lambda: jaxops.quantize(jnp.ones((64, 256, 1024)), recipe))
    program = jax.jit(lambda stack, x, index: gemv(stack, x, index=index))
    memory = program.lower(stack, jnp.ones(1024), 3).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**14


@pytest.mark.parametrize(
    ("columns", "vectors", "expected"), [(8, 1, "ffi"), (8, 16, "xla"), (32, 16, "ffi")]
)
def test_many_vectors_on_very_short_rows_go_to_xla(columns, vectors, expected):
    a = weights(("uint4", True, "bfloat16"), (1024, columns), (1, columns))
    (call,) = jaxops.explain(jaxops.gemv, a, normal(0, (vectors, columns)))
    assert call.implementation == expected


@each_format
@pytest.mark.parametrize("trans", "NT")
def test_tokens_that_pick_one_expert_are_multiplied_together(kind, trans):
    """The experts get 520 tokens, which is more than one group, and 5, 1 and none."""
    stack = weights(kind, (4, 24, 40), (2, 16), tensor_scale=normal(3, (4, 24, 1)))
    routes = np.random.default_rng(0).permutation(np.repeat([3, -4, 1], [520, 5, 1]))
    terms, outputs = (40, 24) if trans == "N" else (24, 40)
    x, y, alpha = normal(1, (526, terms), "bfloat16"), normal(2, (526, outputs)), normal(4, 526)
    result = gemv(stack, x, y, alpha=alpha, beta=0.5, index=routes, trans=trans)
    picked = oracle.exact(stack)[routes]
    oracle.check_gemv(np.asarray(result), picked, x, y, alpha=alpha, beta=0.5, trans=trans)


def test_groups_keep_apart_the_stacks_of_a_batch():
    stack, x = normal(0, (3, 2, 9, 20)), normal(1, (4, 12, 2, 20))
    routes = np.arange(12) % 3
    oracle.check_gemv(np.asarray(gemv(stack, x, index=routes)), stack[routes], x)


@pytest.mark.parametrize("trans", "NTC")
@pytest.mark.parametrize("vectors", [1, 9])
def test_complex64_as_a_real_product(trans, vectors):
    def complex_normal(seed, *shape):
        return normal(seed, shape) + 1j * normal(seed + 1, shape)

    terms, outputs = (301, 13) if trans == "N" else (13, 301)
    stack, routes = complex_normal(0, 3, 13, 301), np.array([2, 0])
    x, y = complex_normal(2, vectors, 2, terms), complex_normal(4, outputs)
    options = {"alpha": 0.5 - 2j, "beta": 1j, "trans": trans}
    result = gemv(stack, x, y, index=routes, out_dtype=None, **options)
    oracle.check_gemv(np.asarray(result), stack[routes], x, y, **options)
