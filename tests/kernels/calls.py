"""Seeded random calls of the Pallas kernels, each with its check against the oracle."""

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

    def arguments(self):
        return [normal(seed, each.shape, each.dtype) for seed, each in enumerate(self.types)]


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


def _norm(rng, digits, has_fp8):
    shape, dtype = sizes(rng, rng.choice([2, 2, 3]), digits), rng.choice(DTYPES)
    x, weight = _array(shape, dtype), _array([shape[1], 1][: len(shape) - 1], "float32")
    norm = functools.partial(jaxops.rms_norm, axis=1, implementation="pallas")

    def both_passes(x, weight, dy):
        y, pull_back = jax.vjp(norm, x, weight)
        return y, *pull_back(dy)

    def check(results, x, weight, dy):
        y, dx, dweight = results
        oracle.check_rms_norm(y, x, weight, axis=1)
        oracle.check_rms_norm_gradients(x, weight, dy, dx=[dx], dweight=dweight, axis=1)

    return Call(both_passes, [x, weight, x], check)


def _add_norm(rng, digits, has_fp8):
    x = _array(sizes(rng, 2, digits), rng.choice(DTYPES))
    recipe = jaxops.Fp8() if has_fp8 and x.shape[1] <= 8192 and rng.random() < 0.5 else None
    fn = functools.partial(jaxops.add_rms_norm, out_dtype=recipe, implementation="pallas")

    def check(results, x, residual, weight):
        y, total = results
        np.testing.assert_array_equal(total, (oracle.exact(x) + residual).astype(x.dtype))
        if recipe:
            oracle.check_quantized(y, oracle.rms_norm(total, weight), recipe, slack=1e-6)
        else:
            oracle.check_rms_norm(y, total, weight)

    return Call(fn, [x, x, _array(x.shape[1:], x.dtype)], check)


def _gemv(rng, digits, has_fp8):
    *batch, rows, columns = shape = sizes(rng, rng.choice([2, 2, 2, 3]), digits)
    trans, vectors = rng.choice("NT"), rng.choice([1, 1, 2, 5, 8, 11, 16])
    outputs, terms = (rows, columns) if trans == "N" else (columns, rows)
    a_dtype, recipe = rng.choice(DTYPES), _recipe(rng) if has_fp8 and rng.random() < 0.4 else None
    x = _array((vectors, *batch, terms), rng.choice([a_dtype, a_dtype, rng.choice(DTYPES)]))
    y = _array((*batch, outputs), "float32")
    options = {"alpha": 0.5, "beta": -2.0, "trans": trans}

    def product(a, x, y):
        a = jaxops.quantize(a, recipe, implementation="xla") if recipe else a
        return a, jaxops.gemv(a, x, y, out_dtype="float32", implementation="pallas", **options)

    def check(results, _, x, y):
        oracle.check_gemv(results[1], results[0], x, y, **options)

    return Call(product, [_array(shape, a_dtype), x, y], check)


def _allclose(rng, digits, has_fp8):
    rows, length = sizes(rng, 2, digits)
    shape = rng.choice([(1, rows * length), (rows, length)])
    row, column = rng.randrange(shape[0]), rng.choice([0, shape[1] - 1, rng.randrange(shape[1])])
    each_row = jax.vmap(functools.partial(jaxops.allclose, implementation="pallas"))

    def check(results, _):
        assert results[0].all()
        np.testing.assert_array_equal(results[1], np.arange(shape[0]) != row)

    return Call(
        lambda a: (each_row(a, a), each_row(a, a.at[row, column].add(1))),
        [_array(shape, rng.choice(DTYPES))],
        check,
    )


def _quantize(rng, digits, has_fp8):
    x, recipe = _array(sizes(rng, rng.choice([2, 3]), digits), rng.choice(DTYPES)), _recipe(rng)
    fn = functools.partial(jaxops.quantize, recipe=recipe, implementation="pallas")
    return Call(fn, [x], lambda q, x: oracle.check_quantized(q, x, recipe))


def random_call(seed, chip, most_elements):
    """Neighbouring seeds give different ops."""
    has_fp8 = Instructions.FP8 in chip.instructions
    kinds = [_norm, _gemv, _allclose, _add_norm, _gemv, _quantize if has_fp8 else _norm]
    rng = random.Random(f"{chip.name} {seed}")
    return kinds[seed % len(kinds)](rng, math.log10(most_elements), has_fp8)
