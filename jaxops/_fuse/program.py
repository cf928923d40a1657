"""A flat jaxpr while its equations are being grouped."""

import collections
from collections.abc import Collection, Iterator, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxops._fuse.jaxprs import needed_for, variables
from jaxops._fuse.neighbours import is_neighbour, xla_fuses


class Program:
    """A cursor walks over the equations once, and a group is made of those at and after it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.results = set(variables(jaxpr.outvars))
        self.passed: dict[JaxprEqn, None] = {}
        self.ahead = collections.deque(jaxpr.eqns)
        self.producer: dict[Var, JaxprEqn] = {}
        self.users: dict[Var, dict[JaxprEqn, None]] = collections.defaultdict(dict)
        self.order = {equation: number for number, equation in enumerate(jaxpr.eqns)}
        """Equations move, but their first order still puts each after its operands."""
        for equation in jaxpr.eqns:
            self._add(equation)
        self._stored = set(jaxpr.constvars + jaxpr.invars)
        for equation in jaxpr.eqns:
            self._stored.update(each for each in equation.outvars if self._is_stored(each))

    def walk(self) -> Iterator[JaxprEqn]:
        """Gives the equation at the cursor. If that is replaced, what stands there comes next."""
        while self.ahead:
            yield (equation := self.ahead[0])
            if self.ahead[0] is equation:
                self.passed[self.ahead.popleft()] = None

    def escapes(self, variable: Var, group: Collection[JaxprEqn]) -> bool:
        return variable in self.results or any(each not in group for each in self.users[variable])

    def reads_only_stored(self, equation: JaxprEqn) -> bool:
        """If not, XLA runs a kernel for a large operand anyway, and can add this work for free."""
        size = equation.outvars[0].aval.size
        return all(v in self._stored or v.aval.size < size for v in variables(equation.invars))

    def around(self, group: Collection[JaxprEqn]) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
        """The others between the cursor and the group's end: those before it, and those after."""
        waiting = {each for each in group if each not in self.passed}
        before, after, late = [], [], Dependents()
        for equation in self.ahead:
            if not waiting:
                break
            if equation in group:
                waiting.discard(equation)
                late.variables.update(equation.outvars)
            elif late.follows(equation):
                late.add(equation)
                after.append(equation)
            else:
                before.append(equation)
        return before, after

    def replace(self, group: Collection[JaxprEqn], by: JaxprEqn) -> None:
        before, after = self.around(group)
        for _ in range(len(before) + len(after) + sum(each not in self.passed for each in group)):
            self.ahead.popleft()
        self.ahead.extendleft(reversed([*before, by, *after]))
        for equation in group:
            self.passed.pop(equation, None)
            for variable in variables(equation.invars):
                self.users[variable].pop(equation, None)
        self.order[by] = max(map(self.order.__getitem__, group))
        self._add(by)
        self._stored.update(by.outvars)

    def finished(self) -> Jaxpr:
        return self.jaxpr.replace(eqns=needed_for(self.jaxpr.outvars, list(self.passed)))

    def _add(self, equation: JaxprEqn) -> None:
        self.producer |= dict.fromkeys(equation.outvars, equation)
        for variable in variables(equation.invars):
            self.users[variable][equation] = None

    def _is_stored(self, variable: Var) -> bool:
        """Whether it is in memory anyway, or elementwise work on what is."""
        producer = self.producer[variable]
        if variable in self.results or not all(map(xla_fuses, [producer, *self.users[variable]])):
            return True
        return is_neighbour(producer) and self.reads_only_stored(producer)


class Dependents:
    """The equations that must wait for some variables. Side effects also wait for each other."""

    def __init__(self, waited_for: Sequence[Var] = ()) -> None:
        self.variables = set(waited_for)
        self._has_effects = False

    def follows(self, equation: JaxprEqn) -> bool:
        waits_for_effects = self._has_effects and bool(equation.effects)
        return waits_for_effects or not self.variables.isdisjoint(variables(equation.invars))

    def add(self, equation: JaxprEqn) -> None:
        self.variables.update(equation.outvars)
        self._has_effects |= bool(equation.effects)
