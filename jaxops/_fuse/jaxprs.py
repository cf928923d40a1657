"""Edits of jaxprs that know nothing of kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxops._fuse.neighbours import is_view

type Atom = Var | Literal


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def inline(jaxpr: Jaxpr, body_of: Callable[[JaxprEqn], Jaxpr | None]) -> Jaxpr:
    """Puts bodies in place of their calls, drops dead code, and views or reshards only once.

    After that, two calls that take one array also take one variable.
    """
    equations: list[JaxprEqn] = []
    views: dict[Any, Sequence[Atom]] = {}

    def visit(body: Jaxpr, arguments: Sequence[Atom], caller: JaxprEqn | None) -> list[Atom]:
        renamed: dict[Any, Atom] = dict(zip(body.invars, arguments, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

        for equation in body.eqns:
            own = equation.replace(invars=read(equation.invars))
            if caller:
                # A body may be inlined many times, so each copy gets variables of its own.
                names = caller.source_info.name_stack + own.source_info.name_stack
                own = own.replace(
                    outvars=[Var(each.aval) for each in own.outvars],
                    source_info=own.source_info.replace(name_stack=names),
                )
            results: Sequence[Atom] = own.outvars
            if (inner := body_of(own)) is not None:
                results = visit(inner, own.invars, own)
            elif (is_view(own) or own.primitive.name == "reshard") and variables(own.invars):
                results = views.setdefault((own.invars[0], own.outvars[0].aval), results)
            if results is own.outvars:
                equations.append(own)
            renamed.update(zip(equation.outvars, results, strict=True))
        return read(body.outvars)

    results = visit(jaxpr, jaxpr.invars, None)
    kept = needed_for(results, equations)
    return jaxpr.replace(eqns=kept, outvars=results, debug_info=jaxpr.debug_info)


def needed_for(results: Sequence[Atom], equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    live, kept = set(variables(results)), []
    for equation in reversed(equations):
        if equation.effects or live.intersection(equation.outvars):
            live.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def jaxpr_of(equations: Sequence[JaxprEqn], results: Sequence[Var], within: Jaxpr) -> Jaxpr:
    """Pure equations as a jaxpr. Its inputs are the variables that they read and do not define."""
    defined = {each for equation in equations for each in equation.outvars}
    read = (each for equation in equations for each in variables(equation.invars))
    inputs = list(dict.fromkeys(each for each in read if each not in defined))
    debug_info = within.debug_info.with_unknown_names()
    return Jaxpr([], inputs, results, equations, debug_info=debug_info)
