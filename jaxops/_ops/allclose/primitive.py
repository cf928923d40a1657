"""The allclose primitive."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.choice import Implementation
from jaxops._core.equation import Definition, Run
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._core.sharding.axes import Axes, Shard
from jaxops._ops.allclose import ffi, reference
from jaxops._ops.allclose.signature import Operands, Options


def _axes(operands: Operands, options: Options) -> Axes:
    labels = range(-operands.a.ndim, 0)
    return Axes(Operands(*[labels] * len(operands)), [labels[: len(labels) - options.core_rank]])


def _on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    (verdict,) = run(operands, options)
    return [shard.sum((~verdict).astype(jnp.int32), range(-options.core_rank, 0)) == 0]


allclose_p = Op(
    Definition(
        "allclose",
        reference.allclose,
        _axes,
        _on_shard,
        {"pallas": pallas_kernel("jaxops._ops.allclose.pallas"), "ffi": ffi.kernel},
        reference_has_loops=True,
    )
)


@allclose_p.define_jvp
def _jvp(
    operands: Operands, _: Operands, options: Options, implementation: Implementation | None
) -> Any:
    return allclose_p(operands, options, implementation), [None]
