"""Quantisation's division, correctly rounded so that every device gives the same codes.

Mosaic's `/` is `div.full`, which can be two ULPs off. `div.rn` has a branch to a slow path for
every element. With a correctly rounded reciprocal, one step of Markstein's correction gives the
same quotient without a branch, and the compiler finds each scale's reciprocal only once.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.typing import DTypeLike

from jaxops._core import fp8
from jaxops._core.chip import target_chip
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.registers import map_registers, scalars_of, vector_of

# $3 is the scale. $0 becomes a power of two with its sign, $1 their product, which is near 1, and
# $2 the reciprocal of that. The correction then stays clear of subnormals for any scale.
_NORMALISE = """{
    .reg .b32 exponent;
    and.b32 exponent, $3, 0x7f800000;
    min.u32 exponent, exponent, 0x7e800000;
    sub.u32 exponent, 0x7f000000, exponent;
    copysign.f32 $0, $3, exponent;
    mul.rn.f32 $1, $3, $0;
    rcp.rn.f32 $2, $1;
}"""

# $1 is the dividend, and the rest are the results above. The signs keep a negative zero. Where
# the estimate is not finite or the scale is infinite, the correction is NaN and is not needed.
_DIVIDE = """{
    .reg .f32 dividend, estimate, excess, corrected;
    .reg .pred failed;
    mul.rn.f32 dividend, $1, $2;
    mul.rn.f32 estimate, dividend, $4;
    neg.f32 dividend, dividend;
    fma.rn.f32 excess, estimate, $3, dividend;
    neg.f32 excess, excess;
    fma.rn.f32 corrected, excess, $4, estimate;
    setp.nan.f32 failed, corrected, corrected;
    selp.f32 $0, estimate, corrected, failed;
}"""


def encode_quotients(
    layout: Layout, values: jax.Array, scales: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """`fp8.encode(values / scales, dtype)`, with IEEE's float32 division.

    A quotient far outside fp8's range may be inexact, but has the same code.
    """
    if target_chip().interpreted:
        return fp8.encode(values / scales, dtype)

    def divide(value: ir.Value, scale: ir.Value) -> ir.Value:
        parts = mgpu_utils.inline_ptx(_NORMALISE, scale, result_types=[scale.type] * 3)
        return mgpu_utils.inline_ptx(_DIVIDE, value, *parts, result_types=value.type)

    def divide_vectors(values: ir.Value, scales: ir.Value) -> ir.Value:
        return vector_of(list(map(divide, scalars_of(values), scalars_of(scales))))

    quotients = map_registers(divide_vectors, layout, [values, scales], layout, values.shape)
    # The hardware's conversion saturates by itself, and a clamp would cost up to 4%.
    return lax.bitcast_convert_type(quotients.astype(dtype), jnp.uint8)
