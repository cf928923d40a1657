"""Times a norm or a product with its neighbours: fused, as written, and in plain JAX.

python -m benchmarks.fuse --shapes=16384x4096 --expressions=llama,gemma,gated,gated_backward
python -m benchmarks.fuse --shapes=8x4096x32x128 --expressions=rotated
python -m benchmarks.fuse --shapes=1x4096 --expressions=gate_and_up,qkv --weights=plain,uint4
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

import jaxops
from benchmarks import runner, shapes
from benchmarks.cases import Case, bytes_of, parse_recipe, random_arrays, with_jax
from jaxops import _peers
from jaxops._core.shapes import Shape


@dataclasses.dataclass(frozen=True)
class Ops:
    norm: Callable[..., Any]
    gemv: Callable[..., Any]
    around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn


def _llama(ops: Ops, x: jax.Array, w: jax.Array) -> jax.Array:
    return w * ops.norm(x, None)


def _gemma(ops: Ops, x: jax.Array, w: jax.Array, z: jax.Array) -> jax.Array:
    return z + ops.norm(x, w)


def _gated(ops: Ops, x: jax.Array, w: jax.Array, z: jax.Array) -> jax.Array:
    return ops.norm(x, w) * jax.nn.silu(z)


def _gated_backward(ops: Ops, x: jax.Array, w: jax.Array, z: jax.Array, dy: jax.Array) -> Any:
    return jax.vjp(ops.around(functools.partial(_gated, ops)), x, w, z)[1](dy)


def _rotated(ops: Ops, x: jax.Array, w: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    low, high = jnp.split(ops.norm(x, w), 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def _gate_and_up(ops: Ops, x: jax.Array, w: jax.Array, gate: Any, up: Any) -> jax.Array:
    h = ops.norm(x, w)
    return jax.nn.silu(ops.gemv(gate, h)) * ops.gemv(up, h)


def _qkv(ops: Ops, x: jax.Array, w: jax.Array, *matrices: Any) -> list[jax.Array]:
    h = ops.norm(x, w)
    return [ops.gemv(each, h) for each in matrices]


@dataclasses.dataclass(frozen=True)
class Expression:
    fn: Callable[..., Any]
    others: Callable[[Shape], list[Shape]]
    """The shapes of the arguments after `x` and the weight."""
    has_matrices: bool = False


# The matrices have the proportions of Llama-3-8B's.
_TABLE = {
    "llama": Expression(_llama, lambda _: []),
    "gemma": Expression(_gemma, lambda x: [x]),
    "gated": Expression(_gated, lambda x: [x]),
    "gated_backward": Expression(_gated_backward, lambda x: [x, x]),
    "rotated": Expression(_rotated, lambda x: [(*x[-3:-2], 1, x[-1] // 2)] * 2),
    "gate_and_up": Expression(_gate_and_up, lambda x: [(x[-1] * 7 // 2, x[-1])] * 2, True),
    "qkv": Expression(_qkv, lambda x: [(x[-1] // n, x[-1]) for n in (1, 4, 4)], True),
}
_SHAPES = flags.DEFINE_list("shapes", ["16384x4096"], "Those of x.")
_EXPRESSIONS = flags.DEFINE_list("expressions", list(_TABLE)[:4], f"Any of {list(_TABLE)}.")
flags.register_validator(_EXPRESSIONS, lambda names: {*names} <= {*_TABLE}, f"use {list(_TABLE)}")
_WEIGHTS = flags.DEFINE_list("weights", ["plain"], "As for benchmarks.gemv.")


def _plain_norm(x: jax.Array, weight: jax.Array | None) -> jax.Array:
    return _peers.rms_norm(x, jnp.ones(()) if weight is None else weight)


def _unpacked(x: jax.Array, w: jax.Array, *matrices: jaxops.Quantized) -> list[Any]:
    return [x, w, *map(_peers.unpack, matrices)]


def _case(name: str, dtype: str, weights: str, text: str) -> Case:
    expression, shape = _TABLE[name], shapes.parse_shape(text)
    draw = random_arrays(dtype, shape, shape[-1:], *expression.others(shape))

    def make_arguments(key: jax.Array) -> list[Any]:
        arrays: list[Any] = draw(key)
        x, w, *others = arrays
        if weights != "plain":
            others = [jaxops.quantize(each, parse_recipe(weights)) for each in others]
        return [x, w, *others]

    def spelled(ops: Ops) -> Callable[..., Any]:
        return ops.around(functools.partial(expression.fn, ops))

    types = jax.eval_shape(make_arguments, jax.random.key(0))
    ours = Ops(jaxops.rms_norm, jaxops.gemv)
    spellings = _peers.gemv_spellings(
        quantized=weights != "plain", vectors=math.prod(shape[:-1]), for_cpu=not runner.on_gpu()
    )
    peers = [
        with_jax("xla", spelled(Ops(_plain_norm, each)))
        for each in (spellings if expression.has_matrices else spellings[:1])
    ]
    if weights != "plain":
        # Plain JAX gets the values in its own dtypes too, besides in our words.
        peers += [dataclasses.replace(each, prepare=_unpacked) for each in peers]
    fused = with_jax("jaxops", spelled(dataclasses.replace(ours, around=jaxops.fuse)))
    contenders = [fused, *peers, with_jax("unfused", spelled(ours))]
    label = {"expression": name, "shape": text, "dtype": dtype, "weights": weights}
    written = bytes_of(jax.eval_shape(spelled(ours), *types))
    return Case(label, make_arguments, bytes_of(types), written, contenders)


def cases() -> Iterator[Case]:
    for name, dtype, text in itertools.product(
        _EXPRESSIONS.value, runner.DTYPES.value, _SHAPES.value
    ):
        for weights in _WEIGHTS.value if _TABLE[name].has_matrices else ["plain"]:
            yield _case(name, dtype, weights, text)


if __name__ == "__main__":
    runner.main(cases)
