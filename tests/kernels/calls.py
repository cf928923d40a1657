"""Calls of the Pallas kernels, each with its check against the oracle."""

import functools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._core.chip import Instructions
from tests import oracle
from tests.support import DTYPES, normal

BLOCKS = ["tensor", "row", "column", (128, 128), (1, 128), (1, 32), (32, 1), (16, 12)]


class Call(NamedTuple):
    fn: Callable
    types: list
    check: Callable
    """Takes the result and then the arguments."""

    def run_and_check(self):
        arguments = [normal(seed, each.shape, each.dtype) for seed, each in enumerate(self.types)]
        self.check(jax.device_get(jax.jit(self.fn)(*arguments)), *arguments)


def sizes(rng, rank, digits):
    """Up to `10**digits` elements. Most sizes are round, or one or two off, where edges lie."""
    total, shares = rng.uniform(digits / 2, digits), [rng.random() ** 2 for _ in range(rank)]
    shape = []
    for share in shares:
        size, multiple = round(10 ** (total * share / sum(shares))), rng.choice([1, 8, 64, 1024])
        if size > multiple:
            size = size // multiple * multiple + rng.choice([0, 0, 0, 0, 1, 2])
        shape.append(size)
    return tuple(shape)


def _array(shape, dtype):
    return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))


def _recipe(rng):
    scale_dtype = rng.choice(["float32", "float32", "float8_e8m0fnu"])
    return jaxops.Fp8(rng.choice(["float8_e4m3fn", "float8_e5m2"]), rng.choice(BLOCKS), scale_dtype)


def _narrow_recipe(rng):
    block, options = rng.choice([*BLOCKS, (1, 128), (1, 64)]), {"symmetric": rng.random() < 0.5}
    scale_dtype = rng.choice(DTYPES)
    integers = [
        kind(block, scale_dtype=scale_dtype, **options) for kind in (jaxops.Int8, jaxops.Int4)
    ]
    floats = [kind(*rng.choice([[], [], [block]])) for kind in (jaxops.Mxfp4, jaxops.Nvfp4)]
    return rng.choice([*integers, integers[1], *floats])


def norm(shape, dtype="bfloat16"):
    """Both passes, along axis 1."""
    x, weight = _array(shape, dtype), _array([shape[1], 1][: len(shape) - 1], "float32")
    fn = functools.partial(jaxops.rms_norm, axis=1, implementation="pallas")

    def both_passes(x, weight, dy):
        y, pull_back = jax.vjp(fn, x, weight)
        return y, *pull_back(dy)

    def check(results, x, weight, dy):
        y, dx, dweight = results
        oracle.check_rms_norm(y, x, weight, axis=1)
        oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight, axis=1)

    return Call(both_passes, [x, weight, x], check)


def add_norm(shape, dtype="bfloat16", recipe=None):
    x = _array(shape, dtype)
    fn = functools.partial(jaxops.add_rms_norm, out_dtype=recipe, implementation="pallas")

    def check(results, x, residual, weight):
        y, total = results
        np.testing.assert_array_equal(total, (oracle.exact(x) + residual).astype(x.dtype))
        if recipe:
            oracle.check_quantized(y, oracle.rms_norm(total, weight), recipe, slack=1e-6)
        else:
            oracle.check_rms_norm(y, total, weight)

    return Call(fn, [x, x, _array(shape[1:], dtype)], check)


def gemv(shape, trans, vectors, a_dtype="bfloat16", x_dtype="bfloat16", recipe=None, x_scale=1):
    *batch, rows, columns = shape
    outputs, terms = (rows, columns) if trans == "N" else (columns, rows)
    x, y = _array((vectors, *batch, terms), x_dtype), _array((*batch, outputs), "float32")
    options = {"alpha": 0.5, "beta": -2.0, "trans": trans}

    def product(a, x, y):
        a, x = jaxops.quantize(a, recipe, implementation="xla") if recipe else a, x * x_scale
        return a, x, jaxops.gemv(a, x, y, out_dtype="float32", implementation="pallas", **options)

    def check(results, *arguments):
        a, x, result = results
        oracle.check_gemv(result, a, x, arguments[2], **options)

    return Call(product, [_array(shape, a_dtype), x, y], check)


def gated_norm(shape, dtype="bfloat16"):
    """Both passes under `fuse`. The gate is a power of two, so the norm's own bounds hold."""
    x, weight = _array(shape, dtype), _array([shape[1], 1][: len(shape) - 1], "float32")

    @jaxops.fuse
    def fn(x, weight, z):
        y = jaxops.rms_norm(x, weight, axis=1, implementation="pallas")
        return y * jnp.where(z > 0, 1, -2).astype(y.dtype)

    def both_passes(x, weight, z, dy):
        y, pull_back = jax.vjp(fn, x, weight, z)
        return y, *pull_back(dy)[:2]

    def check(results, x, weight, z, dy):
        (y, dx, dweight), gate = results, np.where(z > 0, 1, -2)
        oracle.check_rms_norm((y / gate).astype(y.dtype), x, weight, axis=1)
        oracle.check_rms_norm_gradients(x, weight, dy * gate, dx=[dx], dweight=dweight, axis=1)

    return Call(both_passes, [x, weight, x, x], check)


def fused_products(outputs, terms, vectors, dtype="bfloat16", recipe=None):
    """A norm and three products under `fuse`, of which the last two meet."""
    norm, product = (
        functools.partial(op, implementation="pallas") for op in (jaxops.rms_norm, jaxops.gemv)
    )

    @jaxops.fuse
    def layer(x, weight, *matrices):
        h = norm(x, weight)
        first, second, third = (product(a, h, out_dtype="float32") for a in matrices)
        return first, second, second - third

    def fn(x, weight, *matrices):
        if recipe:
            matrices = [jaxops.quantize(a, recipe, implementation="xla") for a in matrices]
        return matrices, norm(x, weight), layer(x, weight, *matrices)

    def check(results, *_):
        (a, b, c), h, (first, second, difference) = results
        oracle.check_gemv(first, a, h)
        oracle.check_gemv(second, b, h)
        scale = oracle.gemv(abs(oracle.exact(b)) + abs(oracle.exact(c)), abs(oracle.exact(h)))
        exact = oracle.gemv(b, h) - oracle.gemv(c, h)
        oracle.check_within(difference, exact, oracle.SUM_BOUND * scale)

    matrices = [_array((count, terms), dtype) for count in (2 * outputs, outputs, outputs)]
    return Call(fn, [_array((vectors, terms), dtype), _array([terms], dtype), *matrices], check)


def allclose(shape, row, column, dtype="bfloat16"):
    """A verdict for each row: of equal arrays, and of arrays that differ in one place."""
    each_row = jax.vmap(functools.partial(jaxops.allclose, implementation="pallas"))

    def check(results, _):
        assert results[0].all()
        np.testing.assert_array_equal(results[1], np.arange(shape[0]) != row)

    def both(a):
        return each_row(a, a), each_row(a, a.at[row, column].add(1))

    return Call(both, [_array(shape, dtype)], check)


def quantize(shape, recipe, dtype="bfloat16"):
    fn = functools.partial(jaxops.quantize, recipe=recipe, implementation="pallas")
    return Call(fn, [_array(shape, dtype)], lambda q, x: oracle.check_quantized(q, x, recipe))


def random_call(seed, chip, most_elements):
    """Neighbouring seeds give different ops."""
    rng, has_fp8 = random.Random(f"{chip.name} {seed}"), Instructions.FP8 in chip.instructions
    kind = ["norm", "gemv", "allclose", "add_norm", "gemv", "quantize"][seed % 6]
    shape, dtype = sizes(rng, rng.choice([2, 2, 3]), math.log10(most_elements)), rng.choice(DTYPES)
    rows, length = math.prod(shape[:-1]), shape[-1]
    is_quantised = has_fp8 and rng.random() < 0.4
    if kind == "gemv":
        trans, vectors = rng.choice("NT"), rng.choice([1, 1, 2, 5, 8, 11, 16, 21, 70, 150])
        x_dtype = rng.choice([dtype, dtype, rng.choice(DTYPES)])
        recipe = (
            _recipe(rng) if is_quantised else _narrow_recipe(rng) if rng.random() < 0.5 else None
        )
        vectors = vectors if recipe else min(vectors, 16)
        return gemv(shape, trans, vectors, dtype, x_dtype, recipe)
    if kind == "allclose":
        rows, length = rng.choice([(1, rows * length), (rows, length)])
        column = rng.choice([0, length - 1, rng.randrange(length)])
        return allclose((rows, length), rng.randrange(rows), column, dtype)
    if kind == "add_norm":
        recipe = jaxops.Fp8() if is_quantised and length <= 16384 else None
        return add_norm((rows, length), dtype, recipe)
    if kind == "quantize" and has_fp8:
        return quantize(shape, _recipe(rng), dtype)
    return norm(shape, dtype)


def random_fused_call(seed, chip, most_elements):
    rng = random.Random(f"fused {chip.name} {seed}")
    shape = sizes(rng, rng.choice([2, 2, 3]) if seed % 2 else 2, math.log10(most_elements / 4))
    if seed % 2:
        # In float16, half of a subnormal result would be rounded again.
        return gated_norm(shape, rng.choice(["float32", "bfloat16"]))
    has_fp8 = Instructions.FP8 in chip.instructions
    recipe = rng.choice([None, _narrow_recipe(rng), _recipe(rng) if has_fp8 else None])
    vectors = rng.choice([1, 1, 1, 2, 4, 8, 16, 21 if recipe else 3])
    return fused_products(*shape, vectors, rng.choice(DTYPES), recipe)


def one_of_each_kind(chip):
    """Small, ragged calls that between them take each kind of plan that a chip has."""
    norms = [(301, 225), (601, 4096), (290, 6000), (130, 12290), (9, 33000), (5, 140001)]
    calls = [norm(shape) for shape in (*norms, (3, 40, 24), (2, 700, 72), (2, 9000, 40))]
    calls += [add_norm((5, 70000)), allclose((1, 9001), 0, 9000), allclose((3, 300001), 1, 5)]
    for shape, trans, vectors in [
        ((203, 3001), "N", 1),
        ((15, 131071), "N", 1),
        ((75, 8200), "N", 11),
        ((2112, 320), "T", 8),
        ((3001, 203), "T", 1),
        ((1001, 136), "T", 3),
    ]:
        calls.append(gemv(shape, trans, vectors))
    calls += [
        gemv((203, 4224), "N", 8, recipe=jaxops.Int4(), x_scale=2.0**120),
        gemv((203, 1056), "N", 1, recipe=jaxops.Nvfp4()),
        gemv((203, 1004), "N", 3, recipe=jaxops.Int8(symmetric=False)),
        gemv((1001, 136), "T", 1, x_dtype="float32", recipe=jaxops.Mxfp4()),
        gemv((203, 1160), "N", 21, recipe=jaxops.Int4(), x_scale=2.0**120),
        gemv((328, 136), "T", 5, x_dtype="float32", recipe=jaxops.Int4()),
        gemv((136, 512), "T", 19, recipe=jaxops.Int4()),
        gemv((328, 136), "T", 40, recipe=jaxops.Int8("column")),
    ]
    calls += [
        *map(gated_norm, [(301, 225), (130, 12290), (2, 700, 72)]),
        fused_products(203, 3001, 1),
        fused_products(64, 1160, 2, recipe=jaxops.Int4()),
        fused_products(48, 8192, 1, recipe=jaxops.Int4()),
        fused_products(128, 1152, 21, recipe=jaxops.Int8()),
    ]
    if Instructions.FP8 not in chip.instructions:
        return calls
    in_blocks = jaxops.Fp8("float8_e5m2", (128, 128))
    return [
        *calls,
        add_norm((9, 12416), recipe=jaxops.Fp8(block=(1, 128))),
        add_norm((1056, 4000), recipe=jaxops.Fp8(block="column")),
        quantize((9, 12290), jaxops.Fp8()),
        quantize((203, 301), in_blocks),
        # Their sums overflow before they are scaled.
        gemv((8456, 384), "N", 8, x_dtype="float32", recipe=in_blocks, x_scale=2.0**112),
        gemv((203, 4224), "N", 8, recipe=in_blocks, x_scale=2.0**112),
        gemv((203, 2001), "N", 1, recipe=jaxops.Fp8("float8_e5m2"), x_scale=2.0**112),
        gemv((4224, 136), "T", 3, recipe=in_blocks, x_scale=2.0**112),
    ]
