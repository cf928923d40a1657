"""The products of one vector, with the norm before them and the work after."""

import dataclasses
from collections.abc import Sequence
from math import prod

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxops._fuse.calls import is_fusible, operands_of
from jaxops._fuse.group import Group
from jaxops._fuse.neighbours import is_supported
from jaxops._fuse.primitive import KernelCall, Source
from jaxops._fuse.program import Program
from jaxops._fuse.translation import Translation
from jaxops._ops.gemv.fused import FusedOperands, FusedOptions, fused_gemv_p
from jaxops._ops.gemv.primitive import gemv_p
from jaxops._ops.rms_norm.primitive import fused_forward_p

# No kernel takes more in one pass over a matrix.
_MOST_VECTORS = 128
# Each product has code of its own in the kernel.
_MOST_PRODUCTS = 4
# Every block repeats the norm. That is worth a launch only while its registers hold all of it.
_MOST_NORMALISED_ELEMENTS = 8192
_MOST_NORMALISED_VECTORS = 4


class Products:
    has_prologue = False

    def starts(self, equation: JaxprEqn) -> bool:
        """A call with one matrix, whose result has a row for each vector."""
        if equation.primitive is not gemv_p or not is_fusible(equation):
            return False
        operands, options = operands_of(equation), equation.params["options"]
        batch, result = operands.x.aval.shape[:-1], equation.outvars[0]
        stack = operands.a.aval.shape[options.stack_axis] if options.indexed else 1
        counts = (prod(each.aval.shape[:-2]) for each in operands.matrices.values())
        has_one_matrix = max(counts) == stack and (
            not options.indexed or operands.index.aval.size == 1
        )
        has_own_rows = result.aval.shape[:-1] == batch and prod(batch) <= _MOST_VECTORS
        return has_one_matrix and has_own_rows and is_supported(result) and is_supported(operands.x)

    def companions(self, first: JaxprEqn, program: Program) -> list[JaxprEqn]:
        x = operands_of(first).x
        alike = [
            each
            for each in program.users[x]
            if each is not first and self.starts(each) and _format(each) == _format(first)
        ]
        later = [each for each in alike if each not in program.passed]
        return sorted(later, key=program.order.__getitem__)[: _MOST_PRODUCTS - 1]

    def whole_results(self, call: JaxprEqn) -> Sequence[Var]:
        return call.outvars

    def sum_placement(self, group: Group, equation: JaxprEqn) -> None:
        return None

    def kernel_call(self, group: Group, as_written: Jaxpr, program: Program) -> KernelCall:
        translation, first = Translation(as_written), group.calls[0]
        for number, call in enumerate(group.calls):
            product = translation.builder.given(number).astype(call.outvars[0].aval.dtype)
            translation.define(call.outvars, [product])
        results = [translation.value(each, group.domains[each]) for each in as_written.outvars]
        products = [
            jax.tree.map(lambda each: Source(each, each.aval.shape), operands_of(call))
            for call in group.calls
        ]
        sources = FusedOperands(
            products[0].x,
            tuple(each._replace(x=None) for each in products),
            tuple(translation.sources),
        )
        numbers = tuple(each.number for each in results)
        options = FusedOptions(first.params["options"], translation.builder.graph, numbers)
        return KernelCall(fused_gemv_p, sources, options, first.params["requested"], is_cheap=False)


def _format(call: JaxprEqn) -> tuple[object, ...]:
    """Calls that agree in this get the same mainloop."""
    operands = operands_of(call)
    dtypes = {name: each.aval.dtype for name, each in operands.matrices.items()}
    return operands.x, dtypes, call.params["options"], call.params["requested"]


def with_norm(norm: KernelCall, products: KernelCall) -> KernelCall | None:
    """One call for both, given that the products' vectors are the norm's only result."""
    if norm.op is not fused_forward_p or norm.requested != products.requested:
        return None
    x, rows = products.sources.x, norm.sources.x
    has_same_rows = norm.options.norm.axes == (-1,) and rows.shape[-1] == x.shape[-1]
    is_small = (
        rows.size <= _MOST_NORMALISED_ELEMENTS and prod(x.shape[:-1]) <= _MOST_NORMALISED_VECTORS
    )
    others = jax.tree.leaves(products.sources._replace(x=None))
    if not (has_same_rows and is_small) or any(each.variable is x.variable for each in others):
        return None
    return dataclasses.replace(
        products,
        sources=products.sources._replace(x=None, norm=norm.sources),
        options=dataclasses.replace(products.options, x_shape=x.shape, norm=norm.options),
        needs_one_device=True,
    )
