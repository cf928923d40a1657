"""A norm, its backward pass or both, with the work before and after."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxops._core.shapes import Shape, full_shape
from jaxops._fuse.calls import is_fusible, operands_of
from jaxops._fuse.group import Group
from jaxops._fuse.neighbours import is_supported, keeps_sharding, place, xla_fuses
from jaxops._fuse.primitive import KernelCall
from jaxops._fuse.program import Program
from jaxops._fuse.translation import Translation
from jaxops._ops.rms_norm import graphs
from jaxops._ops.rms_norm.primitive import backward_p, fused_backward_p, fused_forward_p, rms_norm_p
from jaxops._ops.rms_norm.signature import FusedOperands, Options

# A kernel cannot take these in, but XLA fuses them with a norm that is written in `jax.numpy`.
_REARRANGEMENTS = ("concatenate", "pad", "rev", "slice", "split")


class Norms:
    has_prologue = True

    def starts(self, equation: JaxprEqn) -> bool:
        if equation.primitive not in (rms_norm_p, backward_p) or not is_fusible(equation):
            return False
        has_floats = all(map(is_supported, (*equation.invars, *equation.outvars)))
        return has_floats and bool(self.whole_results(equation))

    def companions(self, first: JaxprEqn, program: Program) -> list[JaxprEqn]:
        """The backward pass that normalises the same rows."""
        if first.primitive is backward_p:
            return []
        x = first.outvars[1] if len(first.outvars) > 1 else first.invars[0]
        own = [
            each
            for each in program.users[x]
            if each.primitive is backward_p and each.invars[0] is x and self.starts(each)
        ]
        later = (each for each in own if each not in program.passed)
        return [each for each in later if _statistics(each) == _statistics(first)][:1]

    def whole_results(self, call: JaxprEqn) -> Sequence[Var]:
        if call.primitive is rms_norm_p:
            return call.outvars
        return call.outvars[: len(call.params["options"].input_dtypes)]

    def sum_placement(self, group: Group, equation: JaxprEqn) -> Shape | None:
        """The backward kernel adds up rows for any parameter, if all have the same shape."""
        backward = group.calls[-1]
        if equation.primitive.name != "reduce_sum" or backward.primitive is not backward_p:
            return None
        (terms,), (result,), axes = equation.invars, equation.outvars, equation.params["axes"]
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(terms.aval.shape))
        domain, norm = group.domains[terms], _norm(backward)
        placement = place(kept, terms.aval.shape, domain)
        if not (placement and is_supported(result) and keeps_sharding(result, placement)):
            return None
        parameters = backward.outvars[len(self.whole_results(backward)) :]
        others = {*group.sums.values(), *(each.aval.shape for each in parameters)}
        row = tuple(domain[at] if at in norm.axes else 1 for at in range(norm.axes[0], 0))
        return placement if others <= {placement} and placement[norm.axes[0] :] == row else None

    def kernel_call(self, group: Group, as_written: Jaxpr, program: Program) -> KernelCall | None:
        translation, last = Translation(as_written), group.calls[-1]
        terms: dict[Var, Any] = {}
        for call in group.calls:
            operands = jax.tree.map(lambda v: translation.value(v, v.aval.shape), operands_of(call))
            build: Any = graphs.forward if call.primitive is rms_norm_p else graphs.backward
            nodes = build(operands, call.params["options"])
            translation.define(self.whole_results(call), nodes.results)
            terms |= zip(call.outvars[len(nodes.results) :], nodes.terms, strict=True)

        domain = last.outvars[0].aval.shape
        for each in group.sums:
            term = translation.value(each.invars[0], domain)
            terms[each.outvars[0]] = term, each.outvars[0].aval.dtype
        nodes = dataclasses.replace(
            nodes,
            results=[translation.value(v, domain) for v in as_written.outvars if v not in terms],
            terms=[terms[each] for each in as_written.outvars if each in terms],
        )
        sources = FusedOperands(tuple(translation.sources))
        if not sources.arrays or full_shape(sources) != domain:
            # All operands are broadcast along some axis, so the kernel would not know its size.
            return None
        options = nodes.options(_norm(last), _summed_axes(group))
        if last.primitive is rms_norm_p:
            options = dataclasses.replace(options, rearranged_by=_rearrangement(group, program))
        op = fused_forward_p if last.primitive is rms_norm_p else fused_backward_p
        return KernelCall(op, sources, options, last.params["requested"], is_cheap=True)


def _norm(call: JaxprEqn) -> Options:
    options = call.params["options"]
    return options if call.primitive is rms_norm_p else options.norm


def _statistics(call: JaxprEqn) -> tuple[Any, ...]:
    norm = _norm(call)
    return norm.axes, norm.eps, call.outvars[0].aval.shape, call.params["requested"]


def _summed_axes(group: Group) -> tuple[int, ...]:
    last = group.calls[-1]
    for placement in group.sums.values():
        axes = range(-len(placement), 0)
        return tuple(at for at in axes if placement[at] == 1 and at not in _norm(last).axes)
    return last.params["options"].summed_axes if last.primitive is backward_p else ()


def _rearrangement(group: Group, program: Program) -> str | None:
    """Names one after the norm, if nothing else needs the norm's results in memory."""
    results = group.results(program)
    users = [user for each in results for user in program.users[each] if user not in group.members]
    if program.results.intersection(results) or not all(map(xla_fuses, users)):
        return None
    names = (each.primitive.name for each in users)
    return next((name for name in names if name in _REARRANGEMENTS), None)
