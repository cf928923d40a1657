"""The primitive for a group of equations that one kernel can compute."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive, Var, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import mlir, xla

from jaxops._core.choice import Implementation
from jaxops._core.equation import Expansion, record
from jaxops._core.primitive import Op
from jaxops._core.shapes import Shape
from jaxops._core.sharding import automatic, explicit
from jaxops._fuse.neighbours import is_free


@dataclasses.dataclass(frozen=True)
class Source:
    """An input of the group, as a kernel takes it."""

    variable: Var
    shape: Shape

    @property
    def dtype(self) -> Any:
        """A kernel reads a mask as numbers."""
        dtype = self.variable.aval.dtype
        return jnp.dtype(jnp.bfloat16) if dtype == jnp.bool else dtype


@dataclasses.dataclass(frozen=True, eq=False)
class KernelCall:
    op: Op
    sources: Any
    """The op's operands, with a `Source` for each array."""
    options: Any
    requested: Implementation | None
    is_cheap: bool
    """Whether a backward pass should rather compute the group again than store its values."""
    needs_one_device: bool = False

    def __repr__(self) -> str:
        return self.op.name

    def refusal(self, platform: str, context: mlir.LoweringRuleContext) -> str | None:
        if platform != "cuda" and not self.requested:
            return "it needs an NVIDIA GPU"
        mesh = explicit.mesh_of(context.avals_in)
        shards = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
        if self.needs_one_device and automatic.device_count(context.module_context) > shards:
            return "a norm joins its products only on one device, or inside shard_map"
        types = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), self.sources)
        return self.op.definition.kernels["pallas"].refusal(types, self.options, platform)

    def run(self, as_written: Jaxpr, *arrays: jax.Array) -> list[jax.Array]:
        inputs = dict(zip(as_written.invars, arrays, strict=True))
        operands = jax.tree.map(
            lambda each: inputs[each.variable].astype(each.dtype).reshape(each.shape), self.sources
        )
        results = self.op(operands, self.options, self.requested)
        return list(map(_with_type, results, as_written.out_avals))


def _with_type(array: jax.Array, aval: Any) -> jax.Array:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.lax.reshape(array, aval.shape, out_sharding=sharding)


# Its parameters are the equations `as_written`, and a `call` or None. Transformations work on the
# equations alone, and the call is only a faster way to lower them.
fused_p = Primitive("fused")
fused_p.multiple_results = True
fused_p.def_impl(functools.partial(xla.apply_primitive, fused_p))
fused_p.def_abstract_eval(lambda *_, as_written, call: as_written.out_avals)


def work_in(jaxpr: Jaxpr) -> list[str]:
    """The names of the operations that cost something."""
    names = []
    for equation in jaxpr.eqns:
        if bodies := list(jaxprs_in_params(equation.params)):
            names += work_in(*bodies)
        elif not is_free(equation):
            names.append(equation.primitive.name)
    return names


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *values: Any,
    as_written: Jaxpr,
    call: KernelCall | None,
) -> Any:
    expansion = Expansion(as_written, refusal=call.refusal(platform, context) if call else None)
    if call and not expansion.refusal:
        traced = jax.make_jaxpr(functools.partial(call.run, as_written))(*context.avals_in)
        expansion = Expansion(traced, tuple(work_in(as_written)))
    record(as_written, expansion)
    return mlir.lower_fun(jaxpr_as_fun(expansion.jaxpr))(context, *values)


for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform or ""), platform=_platform)
