"""What a benchmark script describes: cases, and the contenders that compute them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops
from benchmarks.shapes import parse_shape
from jaxops._core.recipes import Recipe

# By the dtype of the values. The unsigned ones have zero points.
_RECIPES: dict[str, Recipe] = {
    "int8": jaxops.Int8(),
    "uint8": jaxops.Int8(symmetric=False),
    "int4": jaxops.Int4(symmetric=True),
    "uint4": jaxops.Int4(),
    "mxfp4": jaxops.Mxfp4(),
    "nvfp4": jaxops.Nvfp4(),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    """One spelling of a case. Where several share a name, the fastest counts."""

    name: str
    fn: Callable[..., Any]
    prepare: Callable[..., Sequence[Any]] = lambda *arguments: arguments
    """Turns the case's JAX arrays into the arguments of `fn`, outside the timing."""
    wait: Callable[[Any], Any] = jax.block_until_ready
    to_jax: Callable[[Any], Any] = lambda result: result


@dataclasses.dataclass(frozen=True)
class Case:
    label: dict[str, Any]
    make_arguments: Callable[[jax.Array], Sequence[Any]]
    """Takes a random key."""
    bytes_read: int
    bytes_written: int
    contenders: Sequence[Contender]
    """jaxops first, and then plain JAX, against which all results are checked."""
    steps: int = 1
    """Times and sizes are reported for one step."""
    is_program: bool = False
    """A whole program is measured in wall time, on a GPU too."""


def bytes_of(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def with_jax(name: str, fn: Callable[..., Any], **options: Any) -> Contender:
    return Contender(name, jax.jit(functools.partial(fn, **options)))


def with_torch(
    name: str, fn: Callable[..., Any], prepare: Callable[..., Sequence[Any]] = lambda *a: a
) -> Contender:
    import torch

    def to_jax(result: Any) -> Any:
        if isinstance(result, tuple):
            return [to_jax(each) for each in result]
        return result if isinstance(result, bool) else jnp.from_dlpack(result.detach().contiguous())

    def wait(_: Any) -> None:
        if jax.default_backend() == "gpu":
            torch.cuda.synchronize()

    return Contender(
        name, fn, lambda *arrays: prepare(*map(torch.from_dlpack, arrays)), wait, to_jax
    )


def with_numpy(fn: Callable[..., Any]) -> Contender:
    return Contender(
        "numpy", fn, lambda *arrays: list(map(np.asarray, arrays)), wait=lambda _: None
    )


def parse_recipe(text: str) -> Recipe:
    """Reads a format and an optional block, such as `uint4:1x32`, `nvfp4` or `e4m3fn:1x32:e8m0`."""
    name, *rest = text.split(":")
    if name in _RECIPES:
        recipe = _RECIPES[name]
    else:
        recipe = jaxops.Fp8(
            f"float8_{name}", scale_dtype="float8_e8m0fnu" if rest[1:] else "float32"
        )
    if not rest:
        return recipe
    block: Any = parse_shape(rest[0]) if rest[0][0].isdigit() else rest[0]
    return recipe.with_block(block)


def random_arrays(
    dtype: DTypeLike, *shapes: Sequence[int]
) -> Callable[[jax.Array], list[jax.Array]]:
    def make(key: jax.Array) -> list[jax.Array]:
        keys = jax.random.split(key, len(shapes))
        return [jax.random.normal(k, s, dtype) for k, s in zip(keys, shapes, strict=True)]

    return make
