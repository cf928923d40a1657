"""Turns bytes into floats by moving them into a mantissa, which beats the hardware's conversion.

Mosaic's own way from int8 to bfloat16 needs an instruction that Ampere lacks.
"""

import itertools

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxops._core.chip import target_chip
from jaxops._core.dtypes import DType
from jaxops._core.mosaic.fragments import as_array, as_words
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.registers import map_registers, scalars_of, vector_of

# From 2^23 on, the last bits of a float32 count ones.
_TO_FLOAT32 = "prmt.b32 $0, $1, $2, 0x4550 + {first};"
# Those of bfloat16 do from 128 on, but it has only seven. The eighth bit is subtracted on its own.
_TO_BFLOAT16 = """{{
    .reg .b32 both, low, top, minus_one;
    prmt.b32 both, $1, $2, 0x4140 + 0x101 * {first};
    and.b32 low, both, 0xFF7FFF7F;
    and.b32 top, both, 0xFF80FF80;
    mov.b32 minus_one, 0xBF80BF80;
    fma.rn.bf16x2 $0, top, minus_one, low;
}}"""


def widen_bytes(integers: jax.Array, layout: Layout, dtype: DType) -> tuple[jax.Array, int]:
    """Gives float32 or bfloat16: the integers plus an offset, and that offset."""
    is_signed, is_single = integers.dtype == jnp.int8, dtype == jnp.float32
    # One code takes its bytes as unsigned, and the other as signed.
    flips_sign = is_signed == is_single
    offset = 2**23 + 128 * flips_sign if is_single else -128 * flips_sign
    if target_chip().interpreted:
        return (integers.astype(jnp.float32) + offset).astype(dtype), offset
    code, first_byte = (_TO_FLOAT32, 0x4B) if is_single else (_TO_BFLOAT16, 0x43)
    per_word = 4 // dtype.itemsize

    def widen(register: ir.Value) -> ir.Value:
        int32, floats = ir.IntegerType.get_signless(32), []
        word_type = ir.VectorType.get((per_word,), mgpu_utils.dtype_to_ir_type(dtype))
        # A zero that the assembler cannot see keeps it from making the constant anew for each use.
        zero = mgpu_utils.inline_ptx("mov.u32 $0, %ctaid.z;", result_types=int32)
        exponent = arith.ori(zero, mgpu.c(first_byte, int32))
        for four in itertools.batched(scalars_of(register), 4):
            (word,) = as_words(as_array((four * 4)[:4]))
            word = arith.xori(word, mgpu.c(0x80808080 - 2**32 if flips_sign else 0, int32))
            for first in range(0, len(four), per_word):
                bits = mgpu_utils.inline_ptx(
                    code.format(first=first), word, exponent, result_types=int32
                )
                floats += scalars_of(vector.bitcast(word_type, vector_of([bits])))
        return vector_of(floats[: ir.VectorType(register.type).shape[0]])

    return map_registers(widen, layout, [integers], layout, integers.shape, dtype), offset
