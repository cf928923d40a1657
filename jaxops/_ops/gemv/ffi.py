"""gemv through its handlers: any kernel dtype or format on the CPU, and fp8 matrices on CUDA."""

import dataclasses
import functools
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.blocks import block_sizes
from jaxops._core.chip import target_chip
from jaxops._core.choice import dtype_refusal
from jaxops._core.dtypes import KERNEL_FLOATS
from jaxops._core.ffi_kernel import ffi_kernel, handler_scale
from jaxops._core.ffi_library import call_handler, constant
from jaxops._core.formats import FORMATS
from jaxops._core.shapes import Shape, ceil_div, is_static
from jaxops._ops.gemv import batches, ffi_complex
from jaxops._ops.gemv.ffi_drawbacks import drawback, is_fp8
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options

_REAL_DTYPES = (*KERNEL_FLOATS, *FORMATS)


def _cuda_splits(terms: int, result_shape: tuple[int, ...], transpose: bool) -> int:
    """Into how many parts the terms are cut. A second kernel adds up the parts' sums.

    The constants are those of ffi/common/cuda_tiling.h.
    """
    if not transpose:
        return ceil_div(terms, constant("cuda_max_terms_along_row"))
    *batch, vectors, outputs = result_shape
    vector_groups = ceil_div(vectors, constant("cuda_block_vectors"))
    tiles = prod(batch) * vector_groups * ceil_div(outputs, constant("cuda_block_columns"))
    to_fill_the_chip = ceil_div(4 * target_chip().multiprocessors, tiles)
    to_meet_the_bound = ceil_div(terms, constant("cuda_max_terms_down_column"))
    return max(to_meet_the_bound, min(to_fill_the_chip, terms // 64))


def _call(platform: str, flat: Operands, options: Options) -> jax.Array:
    if not ffi_complex.serves(flat, options):
        return _call_handler(platform, options, flat, batches.flat_result_shape(flat, options))
    real = dataclasses.replace(options, out_dtype=jnp.dtype(jnp.float32))
    return ffi_complex.multiply(functools.partial(_call_handler, platform, real), flat, options)


def _call_handler(platform: str, options: Options, flat: Operands, shape: Shape) -> jax.Array:
    splits = _cuda_splits(flat.x.shape[-1], shape, options.transpose) if platform == "cuda" else 1
    block_rows, block_columns = block_sizes(options.block, options.matrix_shape(flat.a))
    return call_handler(
        "gemv",
        flat._replace(scale=handler_scale(flat.scale)) if platform == "cuda" else flat,
        [(shape, options.out_dtype), ((splits, *shape), jnp.float32) if splits > 1 else None],
        transpose=options.transpose,
        scale_type=options.scale_type.name,
        code_type=options.code_type.name if options.code_type else "",
        block_rows=np.int64(block_rows),
        block_columns=np.int64(block_columns),
    )[0]


def _most_vectors(operands: Operands, platform: str) -> int:
    vectors = batches.vector_count(operands)
    # A symbolic number of vectors is padded to whole passes, so those must be short.
    if platform == "cpu" and is_static((vectors,)) and vectors > MOST_VECTORS:
        return constant("max_gemm_vectors")
    return MOST_VECTORS


def _run(operands: Operands, options: Options, platform: str) -> list[jax.Array]:
    # The CPU's matrix product fills its lanes with outputs, and its dot products with terms.
    rows, terms = operands.a.shape[-2], operands.x.shape[-1]
    has_few_outputs = not options.transpose and rows <= 8 and terms > 32
    most_vectors = MOST_VECTORS if has_few_outputs else _most_vectors(operands, platform)
    return batches.run_flat(functools.partial(_call, platform), operands, options, most_vectors)


def _refusal(operands: Operands, options: Options, platform: str) -> str | None:
    if not ffi_complex.serves(operands, options) and (
        reason := dtype_refusal(operands, options, _REAL_DTYPES)
    ):
        return reason
    return batches.refusal(operands, options, _most_vectors(operands, platform))


kernel = ffi_kernel(
    _run,
    _refusal,
    drawback,
    on_cuda=is_fp8,
    dtypes=(*_REAL_DTYPES, jnp.dtype(jnp.complex64)),
)
