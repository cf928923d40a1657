"""Times each feature through eager calls, jit, vmap, grad and scan, beside plain JAX under jit.

python -m benchmarks.interfaces --shapes=24x1000,5000x3000
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

import jaxops
from benchmarks import runner, shapes
from benchmarks.cases import Case, Contender, bytes_of, random_arrays, with_jax
from jaxops import _peers

type Function = Callable[..., Any]

_BATCH = 3
_BLOCKS = jaxops.Fp8(block=(128, 128))


class _Feature(NamedTuple):
    """Each function takes a matrix and a vector. `vmap` and `scan` go over a stack of matrices."""

    ours: Function
    plain_spellings: Sequence[Function]
    store: Function = lambda matrix: matrix
    differentiable: tuple[int, ...] = (0, 1)


def _on_pair(allclose: Function) -> Function:
    return lambda pair, _: allclose(*pair)


_FEATURES = {
    "rms_norm": _Feature(jaxops.rms_norm, [_peers.rms_norm]),
    "add_rms_norm": _Feature(
        lambda pair, w: jaxops.add_rms_norm(pair[0], pair[1], w),
        [lambda pair, w: _peers.add_rms_norm(pair[0], pair[1], w)],
        lambda x: (x, x[..., ::-1]),
    ),
    "gemv": _Feature(jaxops.gemv, _peers.gemv_spellings(quantized=False)),
    "gemv T": _Feature(
        functools.partial(jaxops.gemv, trans="T"),
        [functools.partial(fn, trans="T") for fn in _peers.gemv_spellings(quantized=False)],
        jnp.matrix_transpose,
    ),
    "gemv fp8": _Feature(
        jaxops.gemv,
        _peers.gemv_spellings(quantized=True),
        lambda a: jaxops.quantize(a, _BLOCKS),
        (1,),
    ),
    "quantize": _Feature(
        lambda x, _: jaxops.quantize(x), [lambda x, _: _peers.quantize(x)], differentiable=()
    ),
    "allclose": _Feature(
        _on_pair(jaxops.allclose),
        list(map(_on_pair, _peers.ALLCLOSE_SPELLINGS)),
        lambda x: (x, -jax.lax.optimization_barrier(-x)),
        (),
    ),
}


def _grad(fn: Function, feature: _Feature) -> Function:
    def loss(*arguments: Any) -> Any:
        results = jax.tree.leaves(fn(*arguments))
        return sum(jnp.sum(jnp.sin(result.astype(jnp.float32))) for result in results)

    return jax.grad(loss, feature.differentiable)


_INTERFACES: dict[str, Callable[[Function, _Feature], Function]] = {
    "eager": lambda fn, _: fn,
    "jit": lambda fn, _: fn,
    "vmap": lambda fn, _: jax.vmap(fn, (0, None)),
    "grad": _grad,
    "scan": lambda fn, _: lambda stack, x: jax.lax.map(lambda a: fn(a, x), stack),
}
_SHAPES = flags.DEFINE_list("shapes", ["24x1000", "5000x3000"], "The matrices.")
_CHOSEN_FEATURES = flags.DEFINE_list("features", list(_FEATURES), "Any of the default.")
_CHOSEN_INTERFACES = flags.DEFINE_list("interfaces", list(_INTERFACES), "Any of the default.")


def _case(name: str, interface: str, dtype: str, text: str) -> Case:
    feature, shape = _FEATURES[name], shapes.parse_shape(text)
    stack = (_BATCH,) if interface in ("vmap", "scan") else ()

    def make_arguments(key: jax.Array) -> list[Any]:
        matrix, vector = random_arrays(dtype, (*stack, *shape), shape[-1:])(key)
        return [feature.store(matrix), vector * shape[-1] ** -0.5]

    ours, *plain = (
        _INTERFACES[interface](fn, feature) for fn in (feature.ours, *feature.plain_spellings)
    )
    arguments = jax.eval_shape(make_arguments, jax.random.key(0))
    first = Contender("jaxops", ours) if interface == "eager" else with_jax("jaxops", ours)
    return Case(
        {"feature": name, "pass": interface, "shape": text, "dtype": dtype},
        make_arguments,
        bytes_of(arguments),
        bytes_of(jax.eval_shape(ours, *arguments)),
        [first, *(with_jax("xla", fn) for fn in plain)],
        # Kernel time would leave out the dispatch, and the copies that a loop may make.
        is_program=interface in ("eager", "scan"),
    )


def cases() -> Iterator[Case]:
    chosen = (_CHOSEN_FEATURES, _CHOSEN_INTERFACES, runner.DTYPES, _SHAPES)
    for name, interface, *rest in itertools.product(*(flag.value for flag in chosen)):
        if interface != "grad" or _FEATURES[name].differentiable:
            yield _case(name, interface, *rest)


if __name__ == "__main__":
    runner.main(cases)
