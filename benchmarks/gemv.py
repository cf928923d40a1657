"""Times gemv, alone or as the steps of a scan over stacked matrices.

python -m benchmarks.gemv --shapes=14336x4096 --vectors=1,8 --trans=N,T
python -m benchmarks.gemv --shapes=14336x4096 --weights=e4m3fn:128x128,int8,uint4:1x32,nvfp4
python -m benchmarks.gemv --tables=large,skinny --vectors=1 --trans=N,T
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

import jaxops
from benchmarks import runner, shapes
from benchmarks.cases import (
    Case,
    Contender,
    bytes_of,
    parse_recipe,
    random_arrays,
    with_jax,
    with_numpy,
    with_torch,
)
from jaxops import _peers
from jaxops._core.recipes import Recipe

_settings = runner.define_shapes(
    "14336x4096 or 3x100x200, as stored", shapes.GEMV_TABLES, "models", shapes.random_gemv_shape
)
_VECTORS = flags.DEFINE_list("vectors", ["1", "8"], "How many vectors meet the matrix.")
_TRANS = flags.DEFINE_list("trans", ["N"], "Any of N and T.")
_WEIGHTS = flags.DEFINE_list(
    "weights",
    ["plain"],
    "plain; int8, int4, mxfp4 or nvfp4; uint8 or uint4, which have zero points; or an fp8 dtype. "
    "A block may follow, as in uint4:1x32, e4m3fn:row, e5m2:128x128 or e4m3fn:1x32:e8m0.",
)
_SCAN = flags.DEFINE_integer("scan", 0, "Times a scan over this many square matrices instead.")


def _scan_over_slices(product: Callable[..., jax.Array], stack: Any, x: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda x, a: (product(a, x), None), x, stack)[0]


def _scan_over_indices(product: Callable[..., jax.Array], stack: Any, x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, len(stack), lambda index, x: product(stack, x, index=index), x)


def _torch_has_kernel(recipe: Recipe, shape: Sequence[int]) -> bool:
    is_int4 = recipe.format.dtype in (jnp.int4, jnp.uint4)
    has_groups = recipe.block in [(1, size) for size in (32, 64, 128, 256)]
    is_aligned = len(shape) == 2 and shape[0] % 8 == shape[1] % 256 == 0
    return is_int4 and has_groups and is_aligned and runner.on_gpu() and runner.wants_peer("torch")


def _torch_int4(recipe: Recipe) -> Contender:
    """PyTorch's weights are `(code - 8) * scale + offset`, two codes to a byte."""
    import torch

    def product(packed: Any, grids: Any, x: Any) -> Any:
        rows = torch._weight_int4pack_mm(x.view(-1, x.shape[-1]), packed, recipe.block[1], grids)
        return rows.view(*x.shape[:-1], -1)

    @jax.jit
    def convert(a: jaxops.Quantized) -> tuple[jax.Array, jax.Array]:
        least = jnp.iinfo(a.dtype).min
        codes = (a.values.astype(jnp.int32) - least).astype(jnp.uint8)
        zero_point = jnp.int32(0 if a.zero_point is None else a.zero_point) - least
        grids = jnp.stack([a.scale.T, ((8 - zero_point) * a.scale).T], -1).astype(jnp.bfloat16)
        return codes[:, ::2] << 4 | codes[:, 1::2], grids

    contender = with_torch(
        "torch", product, lambda codes, *rest: (torch._convert_weight_to_int4pack(codes, 8), *rest)
    )
    return dataclasses.replace(contender, prepare=lambda a, x: contender.prepare(*convert(a), x))


def _contenders(
    dtype: str, recipe: Recipe | None, trans: Any, vectors: int, shape: Sequence[int]
) -> Iterator[Contender]:
    def contender(name: str, product: Callable[..., jax.Array]) -> Contender:
        return with_jax(
            name, functools.partial(_scan_over_slices, product) if _SCAN.value else product
        )

    ours = functools.partial(jaxops.gemv, trans=trans, implementation=runner.IMPLEMENTATION.value)
    yield contender("jaxops", ours)
    for spelling in _peers.gemv_spellings(quantized=recipe is not None, vectors=vectors):
        plain = contender("xla", functools.partial(spelling, trans=trans))
        yield plain
        if recipe is not None and recipe.format.per_word > 1:
            # Plain JAX gets four-bit values in its own dtypes too, besides in our words.
            yield dataclasses.replace(plain, prepare=lambda a, x: (_peers.unpack(a), x))
    if _SCAN.value:
        yield with_jax("jaxops", functools.partial(_scan_over_indices, ours))
    if _SCAN.value:
        return
    if recipe is not None:
        if trans == "N" and dtype == "bfloat16" and _torch_has_kernel(recipe, shape):
            yield _torch_int4(recipe)
        return

    def as_rows(a: Any, x: Any) -> Any:
        matrix = a.mT if trans == "N" else a
        if vectors == 1:
            return (x[..., None, :] @ matrix)[..., 0, :]
        return (x.swapaxes(0, -2) @ matrix).swapaxes(0, -2)

    def library_product(a: Any, x: Any) -> Any:
        return (a if trans == "N" else a.T) @ x if x.ndim == 1 else as_rows(a, x)

    torch_name = "cublas" if runner.on_gpu() else "torch"
    if runner.wants_peer(torch_name):
        yield with_torch(torch_name, library_product)
        if vectors == 1:
            yield with_torch(torch_name, as_rows)
    if runner.wants_peer("numpy") and not runner.on_gpu() and dtype == "float32":
        yield with_numpy(library_product)


def _case(dtype: str, weights: str, trans: str, vectors: int, text: str) -> Case:
    *batch, rows, columns = shapes.parse_shape(text)
    outputs, terms = (rows, columns) if trans == "N" else (columns, rows)
    recipe = None if weights == "plain" else parse_recipe(weights)
    a_shape = (*([_SCAN.value] if _SCAN.value else []), *batch, rows, columns)
    arrays = random_arrays(dtype, a_shape, (*([vectors] if vectors > 1 else []), *batch, terms))

    def make_arguments(key: jax.Array) -> list[Any]:
        a, x = arrays(key)
        a = a * terms**-0.5
        return [jaxops.quantize(a, recipe) if recipe else a, x]

    steps = _SCAN.value or 1
    return Case(
        {"shape": text, "trans": trans, "vectors": vectors, "dtype": dtype, "weights": weights},
        make_arguments,
        bytes_of(jax.eval_shape(make_arguments, jax.random.key(0))),
        steps * jnp.dtype(dtype).itemsize * vectors * math.prod(batch) * outputs,
        list(_contenders(dtype, recipe, trans, vectors, a_shape)),
        steps,
        is_program=bool(_SCAN.value),
    )


def cases() -> Iterator[Case]:
    choices = (runner.DTYPES.value, _WEIGHTS.value, _TRANS.value, list(map(int, _VECTORS.value)))
    return itertools.starmap(_case, _settings(*choices))


if __name__ == "__main__":
    runner.main(cases)
