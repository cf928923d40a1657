"""Which equations a kernel can take in, and where their operands then lie.

A kernel works on one shape, its domain. A value's placement is the shape of that rank which lines
it up with the domain: 1 where it broadcasts. Reshapes cost nothing, since only placements count.
"""

import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxops._core.dtypes import KERNEL_FLOATS
from jaxops._core.elementwise import OPERATIONS
from jaxops._core.primitive import Op
from jaxops._core.shapes import Shape, is_static
from jaxops._core.sharding.explicit import spec_of

_VIEWS = ("broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "transpose")
_ON_BOOLEANS = ("and", "not", "or")
_HIGHEST_POWER = 8
_LIBRARY_CALLS = ("conv_general_dilated", "dot_general", "ffi_call", "ragged_dot_general", "sort")


def is_in_default_context(equation: JaxprEqn) -> bool:
    """Not under `set_xla_metadata` or JAX 0.11's `compute_on`, which only XLA could honour."""
    return not (equation.ctx.xla_metadata or getattr(equation.ctx, "compute_type", None))


def jit_body(equation: JaxprEqn) -> Jaxpr | None:
    """The body of a `jit` that does nothing but call it."""
    if equation.primitive.name != "jit" or not is_in_default_context(equation):
        return None
    params, body = equation.params, equation.params["jaxpr"]
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    has_layouts = any((*params["in_layouts"], *params["out_layouts"]))
    return None if is_placed or has_layouts or body.consts or body.effects else body


def is_view(equation: JaxprEqn) -> bool:
    """Whether its result holds the operand's elements, in their order."""
    name, params = equation.primitive.name, equation.params
    if (
        name not in _VIEWS
        or len(equation.invars) != 1
        or (name == "reshape" and params["dimensions"])
    ):
        return False
    operand, result = equation.invars[0].aval, equation.outvars[0].aval
    if not is_static(operand.shape + result.shape):
        return False
    moved = [axis for axis in params.get("permutation", ()) if operand.shape[axis] != 1]
    return operand.size == result.size and moved == sorted(moved)


def is_free(equation: JaxprEqn) -> bool:
    """Whether it only changes a placement."""
    return is_view(equation) or equation.primitive.name == "broadcast_in_dim"


def is_neighbour(equation: JaxprEqn) -> bool:
    """Whether it is elementwise, or free, and a kernel can compute it."""
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    if equation.effects or len(equation.outvars) != 1 or not is_in_default_context(equation):
        return False
    if name == "convert_element_type" and isinstance(atoms[0], Literal):
        is_real = not jnp.issubdtype(atoms[0].aval.dtype, jnp.complexfloating)
        return is_real and atoms[0].aval.shape == () and is_supported(atoms[1])
    if not all(map(is_supported, atoms)):
        return False
    if name in ("custom_jvp_call", "jit"):
        return _is_elementwise_call(equation)
    if is_free(equation) or name == "convert_element_type":
        return True
    if name == "integer_pow":
        return 0 < abs(equation.params["y"]) <= _HIGHEST_POWER
    booleans = [atom.aval.dtype == jnp.bool for atom in equation.invars]
    expected = (
        [True, False, False] if name == "select_n" else [name in _ON_BOOLEANS] * len(booleans)
    )
    return name in OPERATIONS and booleans == expected and not equation.params.get("accuracy")


def is_supported(atom: Any) -> bool:
    aval = atom.aval
    if getattr(aval, "dtype", None) is None or aval.dtype not in (*KERNEL_FLOATS, jnp.dtype(bool)):
        return False
    return is_plain(atom) and (not isinstance(atom, Literal) or aval.shape == ())


def is_plain(atom: Any) -> bool:
    aval = atom.aval
    is_partial = aval.sharding.spec.unreduced or aval.sharding.spec.reduced
    return is_static(aval.shape) and aval.size > 0 and not is_partial


def _is_elementwise_call(equation: JaxprEqn) -> bool:
    """Such a call goes in whole, so that it keeps its own derivative."""
    (body,), shape = jaxprs_in_params(equation.params), equation.outvars[0].aval.shape
    if equation.primitive.name == "jit" and jit_body(equation) is None:
        return False
    shapes = {
        each.aval.shape for own in (equation, *body.eqns) for each in (*own.invars, *own.outvars)
    }
    moves = any(own.primitive.name == "transpose" for own in body.eqns)
    return (
        shapes <= {shape, ()}
        and not body.consts
        and not moves
        and all(map(is_neighbour, body.eqns))
    )


def xla_fuses(equation: JaxprEqn) -> bool:
    """Whether XLA would put it in one kernel with elementwise work beside it."""
    is_call = isinstance(equation.primitive, Op) or any(jaxprs_in_params(equation.params))
    return is_neighbour(equation) or not (is_call or equation.primitive.name in _LIBRARY_CALLS)


def operand_placements(equation: JaxprEqn, placement: Shape) -> list[Shape] | None:
    """Those of a neighbour's operands, given that of its result. None if one has none."""
    result = equation.outvars[0]
    shape, placements = result.aval.shape, []
    for atom in equation.invars:
        own = atom.aval.shape or (1,) * len(shape)
        if is_view(equation):
            own = shape
        elif equation.primitive.name == "broadcast_in_dim":
            sizes = dict(zip(equation.params["broadcast_dimensions"], atom.aval.shape, strict=True))
            own = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        found = place(own, shape, placement)
        if found is None or not keeps_sharding(atom, found):
            return None
        placements.append(found)
    return placements if keeps_sharding(result, placement) else None


def place(part: Shape, whole: Shape, placement: Shape) -> Shape | None:
    """The placement of `part`, which broadcasts to `whole`, whose placement is given."""

    def ranges(shape: Shape) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    varies = [(low, high, size > 1) for (low, high), size in zip(ranges(whole), part, strict=True)]
    found = []
    for (start, end), size in zip(ranges(placement), placement, strict=True):
        kinds = {each for low, high, each in varies if max(low, start) < min(high, end)}
        if len(kinds) > 1:
            return None
        found.append(size if True in kinds else 1)
    assert math.prod(found) == math.prod(part)
    return tuple(found)


def keeps_sharding(atom: Any, placement: Shape) -> bool:
    """Axes that are sharded by their type cannot be joined or cut."""
    sizes, placed = ([n for n in shape if n != 1] for shape in (atom.aval.shape, placement))
    return sizes == placed or not any(spec_of(atom.aval))
