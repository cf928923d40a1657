"""Turns a group's neighbours into an elementwise graph."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxops._core.elementwise import GraphBuilder, Value
from jaxops._core.shapes import Shape
from jaxops._fuse.jaxprs import Atom
from jaxops._fuse.neighbours import is_free, operand_placements
from jaxops._fuse.primitive import Source


class Translation:
    """Adds the nodes for a value when it is asked for. The group's inputs become `sources`."""

    def __init__(self, group: Jaxpr) -> None:
        self.builder = GraphBuilder()
        self.sources: list[Source] = []
        self._producers = {each: equation for equation in group.eqns for each in equation.outvars}
        self._values: dict[tuple[Var, Shape], Value] = {}

    def define(self, variables: Sequence[Var], values: Sequence[Value]) -> None:
        """For the results of a jaxops call, whose shape is the domain."""
        for variable, value in zip(variables, values, strict=True):
            self._values[variable, variable.aval.shape] = value

    def value(self, atom: Atom, placement: Shape) -> Value:
        if isinstance(atom, Literal):
            return self._constant(atom)
        if (atom, placement) not in self._values:
            self._values[atom, placement] = self._translate(atom, placement)
        return self._values[atom, placement]

    def _translate(self, variable: Var, placement: Shape) -> Value:
        equation = self._producers.get(variable)
        if equation is None:
            self.sources.append(source := Source(variable, placement))
            array = self.builder.array(len(self.sources) - 1, source.dtype)
            return array.astype(variable.aval.dtype)
        placements = operand_placements(equation, placement)
        assert placements is not None
        return self._apply(equation, list(map(self.value, equation.invars, placements)))

    def _constant(self, literal: Literal) -> Value:
        dtype = literal.aval.dtype
        value = self.builder.constant(float(np.asarray(literal.val).astype(dtype)))
        return value.astype(dtype) if dtype == np.bool else value

    def _apply(self, equation: JaxprEqn, operands: Sequence[Value]) -> Value:
        name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
        if is_free(equation) or name == "convert_element_type":
            # A constant is held in float32, and has the dtype of its use.
            return operands[0].astype(dtype)
        if name == "integer_pow":
            exponent = equation.params["y"]
            power = functools.reduce(operator.mul, [operands[0]] * abs(exponent))
            return (
                self.builder.apply("div", dtype, 1, power) if exponent < 0 else power.astype(dtype)
            )
        for body in jaxprs_in_params(equation.params):
            return self._call(body, operands)
        return self.builder.apply(name, dtype, *operands)

    def _call(self, body: Jaxpr, operands: Sequence[Value]) -> Value:
        values = dict(zip(body.invars, operands, strict=True))

        def read(atom: Atom) -> Value:
            return self._constant(atom) if isinstance(atom, Literal) else values[atom]

        for equation in body.eqns:
            values[equation.outvars[0]] = self._apply(equation, list(map(read, equation.invars)))
        return read(body.outvars[0]).astype(body.out_avals[0].dtype)
