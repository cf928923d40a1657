"""The primitive that turns codes into values. XLA fuses it with its users."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import blocks, fp8, subnormals
from jaxops._core.blocks import Block
from jaxops._core.dtypes import DType, arithmetic_dtype, narrow
from jaxops._core.equation import Definition, Run
from jaxops._core.formats import FORMATS
from jaxops._core.primitive import Op
from jaxops._core.sharding.axes import Axes, Shard

_NEVER_TINY = (jnp.dtype(jnp.float16), jnp.dtype(jnp.float8_e4m3fn))


class Operands(NamedTuple):
    """All have two axes or more. The codes are not packed."""

    codes: Any
    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None


@dataclasses.dataclass(frozen=True)
class Options:
    block: Block
    code_type: DType
    scale_type: DType
    out_dtype: DType
    may_have_tiny_scales: bool = True
    """On a CPU, scales that can meet subnormals take twice the time."""
    core_rank = 2

    @property
    def dtypes(self) -> dict[str, DType]:
        return {"the values": self.code_type, "the result": self.out_dtype}


def reference(operands: Operands, options: Options) -> list[jax.Array]:
    codes, scale, zero_point, tensor_scale = operands
    wide = jnp.finfo(arithmetic_dtype(options.out_dtype)).dtype

    def spread(grid: jax.Array) -> jax.Array:
        return blocks.spread_scale(grid, options.block, codes.shape)

    value = FORMATS[options.code_type].decode(codes).astype(wide)
    if zero_point is not None:
        value -= spread(zero_point.astype(wide))
    scale = fp8.unpack_scale(scale, options.scale_type)
    may_be_tiny = options.may_have_tiny_scales
    value = _times(value, scale, spread, may_be_tiny and options.scale_type not in _NEVER_TINY)
    if tensor_scale is not None:
        value = _times(value, tensor_scale, lambda each: each, may_be_tiny)
    return [narrow(value, options.out_dtype)]


def _times(
    value: jax.Array, scale: jax.Array, spread: Callable[[jax.Array], jax.Array], may_be_tiny: bool
) -> jax.Array:
    def multiply(scale: jax.Array) -> jax.Array:
        return value * spread(scale.astype(value.dtype))

    def multiply_without_flushing(scale: jax.Array) -> jax.Array:
        is_tiny, scale = subnormals.magnify_tiny(scale)
        product = multiply(scale)
        is_single = value.dtype == jnp.float32
        shrunk = subnormals.shrink(product) if is_single else product / subnormals.MAGNIFICATION
        return jnp.where(spread(is_tiny), shrunk, product)

    on_cpu = multiply_without_flushing if may_be_tiny else multiply
    return lax.platform_dependent(scale, cpu=on_cpu, default=multiply)


def _axes(operands: Operands, options: Options) -> Axes:
    labels = range(-operands.codes.ndim, 0)
    grid = blocks.grid_labels(labels, options.block, operands.codes.shape)
    return Axes(Operands(labels, grid, grid, labels), [labels], located=labels[-2:])


def _on_shard(
    run: Run[Operands, Options], operands: Operands, options: Options, shard: Shard
) -> Sequence[jax.Array]:
    block, places = blocks.cut_by_shard(options.block, operands.codes.shape, (-2, -1), shard)
    scale, zero_point = blocks.take_scales((operands.scale, operands.zero_point), places)
    own = operands._replace(scale=scale, zero_point=zero_point)
    return run(own, dataclasses.replace(options, block=block))


# Its callers refuse derivatives before they reach it.
dequantize_p = Op(Definition("dequantize", reference, _axes, _on_shard))
