"""Lowers one device's code with no trace of the program's mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh


def lower_without_mesh(
    context: mlir.LoweringRuleContext,
    *values: ir.Value,
    fn: Callable[..., Sequence[jax.Array]],
    device: AbstractDevice | None = None,
    **_: object,
) -> Any:
    """A lowering rule that traces `fn` on plain arrays, for `device` if there is one."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        avals_in, avals_out = jax.tree.map(
            lambda aval: ShapedArray(aval.shape, aval.dtype), (context.avals_in, context.avals_out)
        )
        return mlir.lower_fun(fn)(context.replace(avals_in=avals_in, avals_out=avals_out), *values)
