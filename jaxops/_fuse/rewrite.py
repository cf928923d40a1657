"""The pass that puts each jaxops call and its neighbours into one equation."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params, new_jaxpr_eqn

from jaxops._fuse.group import Kind, find_group
from jaxops._fuse.jaxprs import inline, jaxpr_of
from jaxops._fuse.neighbours import jit_body
from jaxops._fuse.norms import Norms
from jaxops._fuse.primitive import KernelCall, fused_p, work_in
from jaxops._fuse.products import Products, with_norm
from jaxops._fuse.program import Program

_KINDS: tuple[Kind, ...] = (Norms(), Products())
# The pass also runs in the bodies of these, which are ordinary code.
_WITH_BODIES = (
    "cond",
    "custom_jvp_call",
    "custom_vjp_call",
    "jit",
    "remat2",
    "scan",
    "shard_map",
    "while",
)


def call_fused(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` with its calls fused. The arguments are pytrees of arrays."""
    jaxpr, types = jax.make_jaxpr(fn, return_shape=True)(*args)
    results = jaxpr_as_fun(rewrite(jaxpr))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def rewrite(jaxpr: Jaxpr) -> Jaxpr:
    if not _has_calls(jaxpr):
        return jaxpr
    flat = inline(jaxpr, lambda each: _group_body(each) or jit_body(each))
    program = Program(flat.replace(eqns=list(map(_rewrite_bodies, flat.eqns))))
    for equation in program.walk():
        for kind in (each for each in _KINDS if each.starts(equation)):
            group = find_group(kind, equation, program)
            as_written = group.jaxpr(program)
            if call := kind.kernel_call(group, as_written, program):
                _replace(program, group.members, as_written, call, equation)
        if equation.primitive is fused_p:
            _join_norm(program, equation)
    return inline(program.finished(), _plain_call)


def _has_calls(jaxpr: Jaxpr) -> bool:
    return any(
        any(kind.starts(each) for kind in _KINDS)
        or any(map(_has_calls, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


def _rewrite_bodies(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name not in _WITH_BODIES:
        return equation

    def rewritten(value: Any) -> Any:
        if type(value) is tuple and any(isinstance(each, Jaxpr) for each in value):
            return tuple(map(rewritten, value))
        return rewrite(value) if isinstance(value, Jaxpr) else value

    return equation.replace(params={name: rewritten(v) for name, v in equation.params.items()})


def _replace(
    program: Program,
    members: Collection[JaxprEqn],
    as_written: Jaxpr,
    call: KernelCall,
    like: JaxprEqn,
) -> None:
    """The new equation has the variables of `as_written` as its own."""
    params = {"as_written": inline(as_written, _plain_call), "call": call}
    inputs, results = list(as_written.invars), list(as_written.outvars)
    program.replace(
        members, new_jaxpr_eqn(inputs, results, fused_p, params, set(), like.source_info, like.ctx)
    )


def _join_norm(program: Program, products: JaxprEqn) -> None:
    """The two groups stay inside the new one, and run where its kernel cannot."""
    call = products.params["call"]
    if not call or call.is_cheap or call.sources.norm:
        return
    x = call.sources.x.variable
    norm = program.producer.get(x)
    if not norm or norm.primitive is not fused_p or not norm.params["call"] or norm.outvars != [x]:
        return
    if not program.escapes(x, [products]) and (joined := with_norm(norm.params["call"], call)):
        both = jaxpr_of([norm, products], products.outvars, program.jaxpr)
        _replace(program, [norm, products], both, joined, products)


def _group_body(equation: JaxprEqn) -> Jaxpr | None:
    """An earlier pass's groups are made anew, as they may have more neighbours now."""
    is_group = equation.primitive is fused_p and equation.params["call"]
    return equation.params["as_written"] if is_group else None


def _plain_call(equation: JaxprEqn) -> Jaxpr | None:
    """The body of a group that has taken in nothing."""
    body = _group_body(equation)
    if body is None or getattr(equation.params["call"].options, "rearranged_by", None):
        return None
    return body if len(work_in(body)) == 1 else None
