"""Draws calls over what gemv and the norms accept, each with plain JAX's spellings of it."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import shapes
from benchmarks.cases import Case, Contender, bytes_of, parse_recipe, random_arrays, with_jax
from jaxops import _peers
from jaxops._core.dtypes import FP8S, promote

_GEMV_SHARE = 0.7
# A call may take this many multiply-adds for each element of the largest array that is allowed.
_WORK_PER_ELEMENT = 2**9

# What is listed more often is drawn more often.
_DTYPES = ["bfloat16"] * 3 + ["float16", "float32"]
_WIDE_DTYPES = ["float64", "complex64", "complex128"]
_FORMATS = ["e4m3fn", "e4m3fn", "e5m2", "e4m3fnuz", "int8", "uint8", "int4", "uint4", "uint4"]
_FIXED_FORMATS = ["mxfp4", "nvfp4", "e4m3fn:1x32:e8m0"]
_BLOCKS = ["tensor", "row", "row", "column", "128x128", "1x128", "1x128", "1x32", "1x16", "64x1"]


@dataclasses.dataclass(frozen=True)
class Gemv:
    shape: tuple[int, ...]
    """That of the matrices as stored, with the experts first."""
    trans: str
    vectors: int
    weights: str
    """A dtype, or a recipe as `parse_recipe` reads it."""
    dtype: str
    out_dtype: str
    picks: int
    """How many experts each vector chooses, or 0 without an index."""
    gradient: str

    @property
    def is_quantized(self) -> bool:
        return self.weights not in _DTYPES + _WIDE_DTYPES

    @property
    def terms(self) -> int:
        return self.shape[-1 if self.trans == "N" else -2]

    @property
    def result_shape(self) -> tuple[int, ...]:
        batch = (self.picks,) if self.picks else self.shape[:-2]
        outputs = self.shape[-2 if self.trans == "N" else -1]
        return (*[self.vectors] * (self.vectors > 1), *batch, outputs)

    @property
    def x_shape(self) -> tuple[int, ...]:
        *leading, _ = self.result_shape
        return (*leading[:-1], 1, self.terms) if self.picks else (*leading, self.terms)


def draw(seed: int, number: int, most_elements: float, on_gpu: bool) -> Case:
    """Each call has a generator of its own, so that one can be drawn again without the others."""
    rng = random.Random(f"{seed}/{number}")
    if rng.random() < _GEMV_SHARE:
        return gemv_case(_draw_gemv(rng, most_elements), most_elements, on_gpu)
    return _norm_case(rng, most_elements)


def precision(label: dict[str, Any]) -> AbstractContextManager[Any]:
    """The setting under which the case with this label must run."""
    return jax.enable_x64(label["dtype"] in ("float64", "complex128"))


def _draw_gemv(rng: random.Random, most_elements: float) -> Gemv:
    kind = rng.choices(["plain", "mixed", "wide", "quantized"], [6, 1, 2, 11])[0]
    weights = dtype = rng.choice(_WIDE_DTYPES if kind == "wide" else _DTYPES)
    if kind == "mixed":
        weights = rng.choice(sorted({*_DTYPES} - {dtype}))
    out_dtype = "float32" if kind == "mixed" else dtype
    if kind == "quantized":
        name = rng.choice(_FORMATS + _FIXED_FORMATS)
        weights = name if name in _FIXED_FORMATS else f"{name}:{rng.choice(_BLOCKS)}"
    if kind != "wide" and rng.random() < 0.1:
        out_dtype = "float32"
    trans = rng.choice("NTC" if "complex" in dtype else "NNT")
    gradient = rng.choice(["", "", "", "", "x", "x" if kind == "quantized" else "a"])
    is_indexed = rng.random() < 0.15
    while True:
        shape = shapes.random_sizes(rng, 2 if is_indexed else rng.choice([2, 2, 2, 3]))
        experts = [2 ** rng.randint(2, 7)] * is_indexed
        vectors = rng.choice([1, round(2 ** rng.uniform(1, 4)), round(2 ** rng.uniform(4, 12))])
        picks = min(rng.choice([1, 2, 8]), *experts) if is_indexed else 0
        call = Gemv((*experts, *shape), trans, vectors, weights, dtype, out_dtype, picks, gradient)
        size = max(map(math.prod, (call.shape, call.x_shape, call.result_shape)))
        # Plain JAX may multiply each vector by all the experts.
        all_results = vectors * math.prod(call.shape) // call.terms
        if max(size, all_results) * (4 if kind == "wide" else 1) <= most_elements and (
            vectors * math.prod(call.shape) <= _WORK_PER_ELEMENT * most_elements
        ):
            return call


def gemv_case(call: Gemv, most_elements: float, on_gpu: bool) -> Case:
    recipe = parse_recipe(call.weights) if call.is_quantized else None

    def make_arguments(key: jax.Array) -> list[Any]:
        keys = jax.random.split(key, 4)
        a = jax.random.normal(keys[0], call.shape, "float32" if recipe else call.weights)
        a *= call.terms**-0.5
        index = jax.random.randint(keys[1], call.result_shape[:-1], 0, call.shape[0], jnp.int32)
        return [
            jaxops.quantize(a, recipe, implementation="xla") if recipe else a,
            jax.random.normal(keys[2], call.x_shape, call.dtype),
            index if call.picks else None,
            jax.random.normal(keys[3], call.result_shape, call.out_dtype)
            if call.gradient
            else None,
        ]

    def contender(name: str, product: Callable[..., jax.Array]) -> Contender:
        def program(a: Any, x: jax.Array, index: Any, cotangent: Any) -> Any:
            if call.gradient == "a":
                return jax.vjp(lambda a: product(a, x, index), a)[1](cotangent)
            if call.gradient == "x":
                return jax.vjp(lambda x: product(a, x, index), x)[1](cotangent)
            return product(a, x, index)

        return with_jax(name, program)

    def ours(a: Any, x: jax.Array, index: Any) -> jax.Array:
        trans: Any = call.trans
        return jaxops.gemv(a, x, trans=trans, index=index, out_dtype=call.out_dtype)

    peers = [contender("xla", each) for each in _plain_products(call, most_elements, on_gpu)]
    if recipe:
        # Plain JAX gets the values in their own dtype.
        unpack = jax.jit(_peers.unpack)
        peers = [
            dataclasses.replace(each, prepare=lambda a, *rest: (unpack(a), *rest)) for each in peers
        ]
    label = {"op": "gemv", **dataclasses.asdict(call), "shape": shapes.as_text(call.shape)}
    return _case(label, make_arguments, [contender("jaxops", ours), *peers])


def _plain_products(
    call: Gemv, most_elements: float, on_gpu: bool
) -> Iterator[Callable[..., jax.Array]]:
    def spellings(vectors: int) -> list[Callable[..., jax.Array]]:
        found = _peers.gemv_spellings(
            quantized=call.is_quantized, vectors=vectors, for_cpu=not on_gpu
        )
        return [functools.partial(product, each) for each in found]

    def product(spelling: Callable[..., jax.Array], a: Any, x: jax.Array, _: Any) -> jax.Array:
        x = x if call.is_quantized else x.astype(promote(a, x))
        if call.trans == "C":
            return spelling(a, x.conj(), "T").conj()
        return spelling(a, x, call.trans, jnp.dtype(call.out_dtype))

    def of_picked(plain: Callable[..., jax.Array], a: Any, x: jax.Array, index: Any) -> jax.Array:
        picked = jax.tree.map(lambda each: jnp.take(each, index, 0, mode="clip"), a)
        return plain(picked, jnp.broadcast_to(x, (*index.shape, call.terms)), None)

    def of_all(plain: Callable[..., jax.Array], a: Any, x: jax.Array, index: Any) -> jax.Array:
        return jnp.take_along_axis(plain(a, x, None), index[..., None], -2)

    if not call.picks:
        yield from spellings(call.vectors)
        return
    yield from (functools.partial(of_all, each) for each in spellings(call.vectors))
    if math.prod(call.result_shape) * call.terms <= 4 * most_elements:
        yield from (functools.partial(of_picked, each) for each in spellings(1))


def _norm_case(rng: random.Random, most_elements: float) -> Case:
    while math.prod(shape := shapes.random_sizes(rng, rng.choice([2, 2, 3]))) > most_elements:
        pass
    name, dtype = rng.choice(["rms_norm", "add_rms_norm"]), rng.choice(_DTYPES)
    kind = rng.choice(["plain", "plain", "gradient", "gradient", "fp8"])
    out_dtype = f"{rng.choice(FP8S).name[7:]}:{rng.choice(_BLOCKS)}" if kind == "fp8" else ""
    recipe = parse_recipe(out_dtype) if out_dtype else None
    count = 1 + (name == "add_rms_norm")
    weight_shape = [shape[1], *[1] * (len(shape) - 2)]
    cotangents = [shape] * count * (kind == "gradient")

    def contender(label: str, library: Any) -> Contender:
        norm = functools.partial(getattr(library, name), axis=1, out_dtype=recipe)

        def with_gradients(*arrays: jax.Array) -> Any:
            results, pull_back = jax.vjp(norm, *arrays[:-count])
            return results, pull_back(arrays[-1] if count == 1 else arrays[-count:])

        return with_jax(label, with_gradients if cotangents else norm)

    return _case(
        {"op": name, "shape": shapes.as_text(shape), "dtype": dtype, "out_dtype": out_dtype}
        | {"gradient": "all" * bool(cotangents)},
        random_arrays(dtype, *[shape] * count, weight_shape, *cotangents),
        [contender("jaxops", jaxops), contender("xla", _peers)],
    )


def _case(
    label: dict[str, Any], make: Callable[[jax.Array], Sequence[Any]], contenders: list[Contender]
) -> Case:
    make = jax.jit(make)
    with precision(label):
        arguments = jax.eval_shape(make, jax.random.key(0))
        results = jax.eval_shape(contenders[0].fn, *arguments)
    return Case(label, make, bytes_of(arguments), bytes_of(results), contenders)
