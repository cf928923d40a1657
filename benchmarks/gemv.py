"""Times gemv, alone or as the steps of a scan over stacked matrices.

python -m benchmarks.gemv --shapes=14336x4096 --vectors=1,8 --trans=N,T
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

import jaxops
from benchmarks import runner
from benchmarks.cases import (
    SHAPES,
    Case,
    Contender,
    parse_shape,
    random_arrays,
    with_jax,
    with_torch,
)

_SHAPES = flags.DEFINE_list(
    "shapes",
    [f"{rows}x{columns}" for rows, columns in SHAPES["gemv_models"]["sizes"]],
    "Matrices as stored, such as 14336x4096.",
)
_VECTORS = flags.DEFINE_list("vectors", ["1", "8"], "How many vectors meet the matrix.")
_TRANS = flags.DEFINE_list("trans", ["N"], "Any of N and T.")
_SCAN = flags.DEFINE_integer("scan", 0, "Times a scan over this many square matrices instead.")


def dot(a: jax.Array, x: jax.Array, trans: str) -> jax.Array:
    return jnp.matmul(x, a.T if trans == "N" else a, precision="highest")


def multiply_and_sum(a: jax.Array, x: jax.Array, trans: str) -> jax.Array:
    matrix = (a if trans == "N" else a.T).astype(jnp.float32)
    return jnp.sum(matrix * x[..., None, :].astype(jnp.float32), -1).astype(x.dtype)


def _scanned(product: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def program(stack: jax.Array, x: jax.Array, **options: Any) -> jax.Array:
        return jax.lax.scan(lambda x, a: (product(a, x, **options), None), x, stack)[0]

    return program


def _contenders(trans: str, vectors: int) -> Iterator[Contender]:
    ours = functools.partial(jaxops.gemv, implementation=runner.IMPLEMENTATION.value)
    spellings: list[tuple[str, Callable[..., jax.Array]]] = [("jaxops", ours), ("xla", dot)]
    if vectors == 1:
        spellings.append(("xla", multiply_and_sum))
    for name, product in spellings:
        yield with_jax(name, _scanned(product) if _SCAN.value else product, trans=trans)
    torch_name = "cublas" if runner.on_gpu() else "torch"
    if runner.wants_peer(torch_name) and not _SCAN.value:
        yield with_torch(torch_name, lambda a, x: x @ (a.T if trans == "N" else a))
        if vectors == 1:
            yield with_torch(torch_name, lambda a, x: (a if trans == "N" else a.T).mv(x))


def _case(dtype: str, text: str, trans: str, vectors: int) -> Case:
    rows, columns = parse_shape(text)
    outputs, terms = (rows, columns) if trans == "N" else (columns, rows)
    stack = (_SCAN.value,) if _SCAN.value else ()
    arrays = random_arrays(
        dtype, (*stack, rows, columns), (vectors, terms) if vectors > 1 else (terms,)
    )

    def make_arguments(key: jax.Array) -> list[jax.Array]:
        a, x = arrays(key)
        return [a * terms**-0.5, x]

    steps, itemsize = _SCAN.value or 1, jnp.dtype(dtype).itemsize
    return Case(
        {"shape": text, "trans": trans, "vectors": vectors, "dtype": dtype},
        make_arguments,
        steps * itemsize * (outputs + vectors) * terms,
        steps * itemsize * vectors * outputs,
        list(_contenders(trans, vectors)),
        steps,
    )


def cases() -> Iterator[Case]:
    vectors = map(int, _VECTORS.value)
    settings = itertools.product(runner.DTYPES.value, _SHAPES.value, _TRANS.value, vectors)
    return itertools.starmap(_case, settings)


if __name__ == "__main__":
    runner.main(cases)
