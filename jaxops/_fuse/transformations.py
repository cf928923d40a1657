"""A group under `vmap` and `grad`: its equations are transformed as written, and fused again."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching

from jaxops._fuse.jaxprs import inline, needed_for, variables
from jaxops._fuse.neighbours import jit_body
from jaxops._fuse.primitive import KernelCall, fused_p
from jaxops._fuse.rewrite import call_fused


def register() -> None:
    batching.fancy_primitive_batchers[fused_p] = _batch
    ad.primitive_jvps[fused_p] = _jvp
    ad.primitive_transposes[fused_p] = _transpose


def _batch(
    axis: Any, arrays: Sequence[Any], mapped_axes: Sequence[Any], *, as_written: Jaxpr, call: Any
) -> Any:
    if all(at is None for at in mapped_axes):
        results = fused_p.bind(*arrays, as_written=as_written, call=call)
        return results, [None] * len(results)
    is_mapped = _depend_on(as_written, [n for n, at in enumerate(mapped_axes) if at is not None])
    out_axes = [0 if each else None for each in is_mapped]
    mapped = jax.vmap(jaxpr_as_fun(as_written), tuple(mapped_axes), out_axes)
    return call_fused(mapped, *arrays), out_axes


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, as_written: Jaxpr, call: KernelCall | None
) -> Any:
    moving = {at: each for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    def push_forward(primals: Sequence[Any], moving: dict[int, Any]) -> Any:
        fn = _function_of(as_written, dict(enumerate(primals)))
        return jax.jvp(fn, [{at: primals[at] for at in moving}], [moving])

    if call and not call.is_cheap:
        results, own = push_forward(primals, moving)
    else:
        # The tangents are a group too, which takes only the inputs. So the backward pass stores
        # nothing else, and can be fused when that group is transposed.
        results = fused_p.bind(*primals, as_written=as_written, call=call)
        linear = jax.make_jaxpr(lambda *args: push_forward(*args)[1])(primals, moving)
        closed = linear.replace(constvars=[], invars=[*linear.constvars, *linear.invars])
        inputs = [*linear.consts, *primals, *moving.values()]
        own = fused_p.bind(*inputs, as_written=inline(closed, jit_body), call=None)
    return results, [
        tangent if moves else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, tangent, moves in zip(results, own, _depend_on(as_written, moving), strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, as_written: Jaxpr, call: Any) -> Any:
    known = {at: each for at, each in enumerate(arrays) if not ad.is_undefined_primal(each)}
    seeds = {at: each for at, each in enumerate(cotangents) if not isinstance(each, ad.Zero)}
    wanted = as_written.replace(outvars=[as_written.outvars[at] for at in seeds])
    wanted = inline(wanted, jit_body)
    linear = [at for at in range(len(arrays)) if at not in known and any(_depend_on(wanted, [at]))]

    def pull_back(known: dict[int, Any], seeds: list[Any]) -> Any:
        zeros = {at: ad.zeros_like_aval(arrays[at].aval) for at in linear}
        unused = {
            at: ad.zeros_like_aval(each.aval) for at, each in enumerate(arrays) if at not in known
        }
        return jax.linear_transpose(_function_of(wanted, unused | known), zeros)(seeds)[0]

    gradients = call_fused(pull_back, known, list(seeds.values()))
    return [gradients.get(at) for at in range(len(arrays))]


def _function_of(jaxpr: Jaxpr, inputs: dict[int, Any]) -> Callable[[dict[int, Any]], Any]:
    """The jaxpr as a function of some of its inputs, by their positions."""
    return lambda changed: jaxpr_as_fun(jaxpr)(
        *(changed.get(at, inputs[at]) for at in sorted(inputs))
    )


def _depend_on(jaxpr: Jaxpr, positions: Collection[int]) -> list[bool]:
    """For each result, whether it depends on one of these inputs."""
    inputs = {jaxpr.invars[at] for at in positions}

    def depends(result: Any) -> bool:
        read = [result, *(each for own in needed_for([result], jaxpr.eqns) for each in own.invars)]
        return not inputs.isdisjoint(variables(read))

    return list(map(depends, jaxpr.outvars))
