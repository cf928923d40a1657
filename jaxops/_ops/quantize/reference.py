"""Quantisation in `jax.numpy`. It gives the same bits on every device, as the kernels do."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core import blocks, fp8, subnormals
from jaxops._core.dtypes import E8M0, DType, arithmetic_dtype, widen
from jaxops._core.formats import FORMATS
from jaxops._core.recipes import Recipe
from jaxops._core.sharding.axes import MeshAxes
from jaxops._ops.quantize.signature import Operands, Options

_INFINITY_BITS = 0x7F800000
# Its product with the smallest scale of a block is still a normal number.
_LEAST_TENSOR_SCALE = 2.0**-100


class Parameters(NamedTuple):
    """As the leaves of a `Quantized` hold them."""

    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None


def quantize(operands: Operands, options: Options) -> list[jax.Array]:
    x, given = operands
    if given is not None:
        return [encode(x, Parameters(given), options.recipe)]
    found = parameters(extreme_bits(x, options), options.recipe)
    return [encode(x, found, options.recipe), *jax.tree.leaves(found)]


def find_scale(x: jax.Array, options: Options) -> jax.Array:
    scale: jax.Array = parameters(extreme_bits(x, options), options.recipe).scale
    return scale


def encode(x: jax.Array, found: Parameters, recipe: Recipe) -> jax.Array:
    byte_dtype = jnp.dtype(recipe.scale_dtype) if recipe.has_tensor_scale else E8M0
    divisor = fp8.unpack_scale(found.scale, byte_dtype)
    if found.tensor_scale is not None:
        divisor *= found.tensor_scale
    quotient = _divide(widen(x, arithmetic_dtype(x.dtype)), divisor, recipe.block)
    if found.zero_point is not None:
        zero_point = blocks.spread_scale(found.zero_point, recipe.block, x.shape)
        quotient = jnp.rint(quotient) + zero_point.astype(jnp.float32)
    if not recipe.format.has_nan:
        quotient = jnp.where(jnp.isnan(quotient), 0.0, quotient)
    return recipe.format.encode(quotient)


def extreme_bits(x: jax.Array, options: Options) -> jax.Array:
    """The bits of each block's largest finite absolute value, in float32, along a new first axis.

    With zero points, there is one for the positive values and one for the negative ones. Where the
    values' dtype has no NaN, a NaN counts as the largest.
    """
    wide, recipe = widen(x, arithmetic_dtype(x.dtype)), options.recipe
    if wide.dtype != jnp.float32:
        limit = float(jnp.finfo(jnp.float32).max)
        wide = jnp.where(jnp.isinf(wide), 0, jnp.clip(wide, -limit, limit)).astype(jnp.float32)
    bits = subnormals.magnitude_bits(wide)
    counts = bits < _INFINITY_BITS if recipe.format.has_nan else bits != _INFINITY_BITS
    sides = (
        [counts] if recipe.symmetric else [counts & ~jnp.signbit(wide), counts & jnp.signbit(wide)]
    )
    return jnp.stack([_block_maxima(jnp.where(side, bits, 0), options) for side in sides])


def parameters(extremes: jax.Array, recipe: Recipe, mesh_axes: MeshAxes = ()) -> Parameters:
    """From `extreme_bits`. Each matrix is split over `mesh_axes`."""
    has_nan = (extremes > _INFINITY_BITS).any(0)
    extremes = jnp.where(has_nan[None], 0, extremes)
    above, *below = lax.bitcast_convert_type(extremes, jnp.float32)
    scale_dtype, tensor_scale, zero_point = jnp.dtype(recipe.scale_dtype), None, None
    if recipe.has_tensor_scale:
        largest = lax.pmax(above.max((-2, -1), keepdims=True, initial=0), mesh_axes)
        widest = np.float32(recipe.format.largest * FORMATS[scale_dtype].largest)
        tensor_scale = jnp.maximum(largest * float(1 / widest), _LEAST_TENSOR_SCALE)
        above = _divide(above, tensor_scale, "tensor")
    if below:
        # In halves, the range cannot overflow.
        half = above / 2 + below[0] / 2
        scale = jnp.where(half == 0, 1.0, 2 * fp8.scale_for(half, recipe))
    else:
        scale = fp8.scale_for(above, recipe)
    if scale_dtype not in (jnp.float32, E8M0):
        scale = _round_up(scale, scale_dtype)
    if below:
        zero_point = recipe.format.encode(_divide(below[0], scale, (1, 1)))
    if not recipe.format.has_nan:
        scale = jnp.where(has_nan, jnp.nan, scale)
    if scale_dtype in FORMATS:
        return Parameters(FORMATS[scale_dtype].encode(scale), zero_point, tensor_scale)
    packed = fp8.pack_scale(scale, recipe) if scale_dtype == E8M0 else scale.astype(scale_dtype)
    return Parameters(packed, zero_point, tensor_scale)


def _block_maxima(bits: jax.Array, options: Options) -> jax.Array:
    block = options.recipe.block
    if block == "tensor":
        return jnp.max(bits, tuple(range(-options.core_rank, 0)), keepdims=True, initial=0)
    *batch, rows, columns = blocks.scale_shape(block, bits.shape)
    height, width = blocks.block_sizes(block, bits.shape)
    ragged = [(0, rows * height - bits.shape[-2]), (0, columns * width - bits.shape[-1])]
    padded = jnp.pad(bits, [(0, 0)] * len(batch) + ragged)
    return padded.reshape(*batch, rows, height, columns, width).max((-3, -1), initial=0)


def _round_up(scale: jax.Array, dtype: DType) -> jax.Array:
    """The least value of `dtype` that is no smaller, so that no element of the block saturates."""
    limits = jnp.finfo(dtype)
    dropped = (1 << (23 - limits.nmant)) - 1
    bits = (lax.bitcast_convert_type(scale, jnp.int32) + dropped) & ~dropped
    rounded = lax.bitcast_convert_type(bits, jnp.float32)
    if limits.minexp > -126:
        gap = float(limits.smallest_subnormal)
        subnormal = jnp.ceil(scale * (1 / gap)) * gap
        rounded = jnp.where(scale < float(limits.smallest_normal), subnormal, rounded)
    return jnp.minimum(rounded, float(limits.max))


def _divide(x: jax.Array, divisor: jax.Array, block: blocks.Block) -> jax.Array:
    """The correctly rounded float32 quotient of each element and its block's divisor."""

    def spread(grid: jax.Array) -> jax.Array:
        return blocks.spread_scale(grid, block, x.shape)

    def in_dtype(dtype: Any, x: jax.Array, divisor: jax.Array) -> jax.Array:
        return (x.astype(dtype) / spread(divisor.astype(dtype))).astype(jnp.float32)

    def in_float64(x: jax.Array, divisor: jax.Array) -> jax.Array:
        # In float32, XLA approximates on a GPU, and may multiply by a reciprocal on a CPU.
        with jax.enable_x64(True):
            return in_dtype(jnp.float64, x, divisor)

    def without_flushing(x: jax.Array, divisor: jax.Array) -> jax.Array:
        is_tiny, divisor = subnormals.magnify_tiny(divisor)
        return in_float64(jnp.where(spread(is_tiny), subnormals.magnify(x), x), divisor)

    return lax.platform_dependent(
        x, divisor, cpu=without_flushing, cuda=in_float64, default=lambda *a: in_dtype(x.dtype, *a)
    )
