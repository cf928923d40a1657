"""The primitive that multiplies fp8 codes by their blocks' scales. XLA fuses it with its users."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, fp8, subnormals
from jaxops._core.blocks import Block
from jaxops._core.choice import Implementation
from jaxops._core.dtypes import DType, arithmetic_dtype, narrow, widen
from jaxops._core.equation import Definition, Run
from jaxops._core.gradient_guard import forbidden_tangent
from jaxops._core.primitive import Op
from jaxops._core.sharding.axes import Axes, Shard


class Operands(NamedTuple):
    """Both have two axes or more."""

    codes: Any
    scale: Any


@dataclasses.dataclass(frozen=True)
class Options:
    block: Block
    code_type: DType
    out_dtype: DType
    core_rank = 2

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the values": self.code_type, "the result": self.out_dtype}


def reference(operands: Operands, options: Options) -> list[jax.Array]:
    codes, wide = operands.codes, arithmetic_dtype(options.out_dtype)
    values = widen(lax.bitcast_convert_type(codes, options.code_type), wide)

    def spread(scale: jax.Array) -> jax.Array:
        return blocks.spread_scale(scale, options.block, codes.shape)

    def multiply(scale: jax.Array) -> jax.Array:
        return values * spread(scale.astype(wide))

    def multiply_without_flushing(scale: jax.Array) -> jax.Array:
        is_tiny, scale = subnormals.magnify_tiny(scale)
        product = multiply(scale)
        shrunk = (
            subnormals.shrink(product)
            if wide == jnp.float32
            else product / subnormals.MAGNIFICATION
        )
        return jnp.where(spread(is_tiny), shrunk, product)

    scale = fp8.unpack_scale(operands.scale)
    product = lax.platform_dependent(scale, cpu=multiply_without_flushing, default=multiply)
    return [narrow(product, options.out_dtype)]


def axes(operands: Operands, options: Options) -> Axes:
    labels = range(-operands.codes.ndim, 0)
    grid = blocks.grid_labels(labels, options.block, operands.codes.shape)
    return Axes(Operands(labels, grid), [labels], located=labels[-2:])


def _on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    block, places = blocks.cut_by_shard(options.block, operands.codes.shape, (-2, -1), shard)
    own = operands._replace(scale=blocks.take_scales(operands.scale, places))
    return run(own, dataclasses.replace(options, block=block))


dequantize_p = Op(Definition("dequantize", reference, axes, _on_shard))


@dequantize_p.define_jvp
def _jvp(
    operands: Operands, tangents: Operands, options: Options, implementation: Implementation | None
) -> Any:
    (result,) = dequantize_p(operands, options, implementation)
    return [result], [forbidden_tangent(result, tangents)]
