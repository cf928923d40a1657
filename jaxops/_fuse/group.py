"""Finds the equations that go into one kernel with a jaxops call."""

import dataclasses
import heapq
import math
from collections.abc import Collection, Sequence
from typing import Protocol

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxops._core.shapes import Shape
from jaxops._fuse.jaxprs import jaxpr_of, variables
from jaxops._fuse.neighbours import is_free, is_neighbour, operand_placements, xla_fuses
from jaxops._fuse.primitive import KernelCall
from jaxops._fuse.program import Dependents, Program

# Each equation is unrolled over a thread's elements, so more would take long to compile.
_MOST_EQUATIONS = 96


@dataclasses.dataclass
class Group:
    calls: list[JaxprEqn]
    members: dict[JaxprEqn, None] = dataclasses.field(default_factory=dict)
    """These leave the program."""
    copies: list[JaxprEqn] = dataclasses.field(default_factory=list)
    """Broadcasts and views that others need too."""
    domains: dict[Var, Shape] = dataclasses.field(default_factory=dict)
    """For each value that the kernel holds whole, the shape in which it does."""
    sums: dict[JaxprEqn, Shape] = dataclasses.field(default_factory=dict)
    """Members that add up rows, and the placements of their results."""

    def results(self, program: Program) -> list[Var]:
        """The whole values that escape, and then the sums that do."""
        own = (each for member in self.members for each in member.outvars)
        escaping = [each for each in own if program.escapes(each, self.members)]
        return sorted(escaping, key=lambda each: each not in self.domains)

    def jaxpr(self, program: Program) -> Jaxpr:
        equations = sorted([*self.members, *self.copies], key=program.order.__getitem__)
        return jaxpr_of(equations, self.results(program), program.jaxpr)


class Kind(Protocol):
    """What one family of kernels can take in."""

    has_prologue: bool

    def starts(self, equation: JaxprEqn) -> bool: ...

    def companions(self, first: JaxprEqn, program: Program) -> list[JaxprEqn]:
        """Later calls that could share the kernel."""

    def whole_results(self, call: JaxprEqn) -> Sequence[Var]: ...

    def sum_placement(self, group: Group, equation: JaxprEqn) -> Shape | None:
        """That of the result, if the equation is a sum that the kernel can keep."""

    def kernel_call(
        self, group: Group, as_written: Jaxpr, program: Program
    ) -> KernelCall | None: ...


def find_group(kind: Kind, first: JaxprEqn, program: Program) -> Group:
    calls = [first, *kind.companions(first, program)]
    while True:
        group = Group(calls)
        if (too_late := _take_epilogue(kind, group, program)) is None:
            break
        calls.remove(too_late)
    _trim(group, program)
    _take_producers(kind, group, program)
    return group


def _take_epilogue(kind: Kind, group: Group, program: Program) -> JaxprEqn | None:
    """Walks on to the last user of the group. Stops at a call that has to wait for the group."""
    unseen, late = set(group.calls), Dependents()
    for equation in program.ahead:
        if not unseen:
            break
        if equation not in unseen:
            if late.follows(equation):
                late.add(equation)
            continue
        unseen.remove(equation)
        is_call = equation in group.calls
        if is_call and (
            late.follows(equation) or (_reads(equation, group) and not kind.has_prologue)
        ):
            return equation
        if is_call:
            domains = {each: each.aval.shape for each in kind.whole_results(equation)}
        elif late.follows(equation) or len(group.members) >= _MOST_EQUATIONS:
            late.add(equation)
            continue
        elif domain := _domain_of(equation, group):
            domains = {equation.outvars[0]: domain}
        elif placement := kind.sum_placement(group, equation):
            domains, group.sums[equation] = {}, placement
        else:
            late.add(equation)
            continue
        group.members[equation] = None
        group.domains |= domains
        late.variables.update(each for each in equation.outvars if each not in domains)
        unseen.update(user for each in domains for user in program.users[each])
    return None


def _reads(equation: JaxprEqn, group: Group) -> list[Var]:
    return [each for each in variables(equation.invars) if each in group.domains]


def _domain_of(equation: JaxprEqn, group: Group) -> Shape | None:
    """That of the group's values which it reads, if it is elementwise work in it."""
    domain, *others = {group.domains[each] for each in _reads(equation, group)}
    if others or not is_neighbour(equation) or equation.outvars[0].aval.size != math.prod(domain):
        return None
    return domain if operand_placements(equation, domain) is not None else None


def _trim(group: Group, program: Program) -> None:
    """Gives back the end of the epilogue, where XLA needs a kernel after it anyway.

    That kernel can do such work for nothing, so the best cut is the one with the fewest bytes.
    """
    needed = {each for call in group.calls for each in variables(call.invars)}
    kept: dict[JaxprEqn, None] = {}
    for member in reversed(group.members):
        if member in group.calls or needed.intersection(member.outvars):
            kept[member] = None
            needed.update(variables(member.invars))
    order = [*reversed(kept), *(each for each in group.members if each not in kept)]

    def results(count: int) -> list[Var]:
        return Group([], dict.fromkeys(order[:count])).results(program)

    whole = (each for each in results(len(order)) if each in group.domains)
    users = (user for each in whole for user in program.users[each])
    has_xla_kernel = any(user not in group.members and xla_fuses(user) for user in users)

    def cost(count: int) -> tuple[bool, int]:
        types = [each.aval for each in results(count)]
        size = sum(each.size * each.dtype.itemsize for each in types)
        return any(each.dtype == jnp.bool for each in types), size * has_xla_kernel

    for member in order[min(range(len(order), len(kept) - 1, -1), key=cost) :]:
        del group.members[member]
        group.sums.pop(member, None)
        group.domains.pop(member.outvars[0], None)


def _take_producers(kind: Kind, group: Group, program: Program) -> None:
    """Takes in the work that leads to the operands, from the last equation to the first."""
    placements: dict[Var, set[Shape]] = {}
    waiting: list[tuple[int, int, JaxprEqn]] = []
    domain, before = group.calls[0].outvars[0].aval.shape, set(program.around(group.members)[0])
    in_memory = set() if kind.has_prologue else {v for call in group.calls for v in call.invars}

    def need(equation: JaxprEqn, own: Sequence[Shape]) -> None:
        for atom, placement in zip(equation.invars, own, strict=True):
            if not isinstance(atom, Var) or (producer := program.producer.get(atom)) is None:
                continue
            if producer not in group.members and is_neighbour(producer) and atom not in in_memory:
                if atom not in placements:
                    heapq.heappush(waiting, (-program.order[producer], id(producer), producer))
                placements.setdefault(atom, set()).add(placement)

    for member in group.members:
        if member not in group.calls and member not in group.sums:
            need(member, operand_placements(member, group.domains[member.outvars[0]]) or [])
        elif member in group.calls and kind.has_prologue:
            need(member, [each.aval.shape for each in member.invars])

    while waiting and len(group.members) < _MOST_EQUATIONS:
        *_, producer = heapq.heappop(waiting)
        (variable,) = producer.outvars
        found = [operand_placements(producer, each) for each in placements[variable]]
        if None in found or not (is_free(producer) or program.reads_only_stored(producer)):
            continue
        if not program.escapes(variable, group.members):
            group.members[producer] = None
        elif is_free(producer):
            group.copies.append(producer)
        elif placements[variable] == {domain} and _can_store(
            kind, variable, group, before, program
        ):
            group.members[producer], group.domains[variable] = None, domain
        else:
            continue
        for each in found:
            need(producer, each or [])


def _can_store(
    kind: Kind, variable: Var, group: Group, before: Collection[JaxprEqn], program: Program
) -> bool:
    """Whether the kernel can give a value of its prologue to the others who use it."""
    users = (each for each in program.users[variable] if each not in group.members)
    is_in_time = not any(each in program.passed or each in before for each in users)
    return kind.has_prologue and variable.aval.dtype != jnp.bool and is_in_time
