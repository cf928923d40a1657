"""The calls that the native gemv kernels can serve, but XLA serves faster."""

from math import prod

import jax
import jax.numpy as jnp

from jaxops._core.blocks import block_sizes
from jaxops._core.dtypes import FP8S
from jaxops._core.ffi_library import instruction_set
from jaxops._core.shapes import is_at_most, is_static
from jaxops._ops.gemv import batches
from jaxops._ops.gemv.prefill import PREFILL_VECTORS, gpu_drawback, rounds_weights
from jaxops._ops.gemv.signature import MOST_VECTORS, Operands, Options
from jaxops._ops.gemv.xla.sums import needs_chunks

# The CUDA kernels load this many codes at once, or else one at a time.
_CUDA_LOAD = 16


def drawback(operands: Operands, options: Options, platform: str) -> str | None:
    if platform == "cuda":
        return gpu_drawback(operands, options, MOST_VECTORS) or _cuda_drawback(operands, options)
    if options.is_narrow(operands.a):
        return _narrow_drawback(operands, options)
    return _plain_drawback(operands, options)


def _cuda_drawback(operands: Operands, options: Options) -> str | None:
    shape = operands.a.shape
    block_rows, block_columns = block_sizes(options.block, shape)
    scales_terms = block_rows < shape[-2] if options.transpose else block_columns < shape[-1]
    splits_loads = scales_terms and block_columns < shape[-1] and block_columns % _CUDA_LOAD
    # With an index, the reference would copy the matrices.
    if (shape[-1] % _CUDA_LOAD or splits_loads) and not options.indexed:
        return f"XLA is faster for rows or blocks that are no multiple of {_CUDA_LOAD} wide"
    return None


def is_fp8(operands: Operands, options: Options) -> bool:
    return (options.code_type or operands.a.dtype) in FP8S


def _beats_xlas_dot(x: jax.Array) -> bool:
    """AVX2 has no bfloat16 products, and XLA's stand-in took 1.3 times our time on Zen 3."""
    return x.dtype == jnp.bfloat16 and instruction_set() == "avx2"


def _plain_drawback(operands: Operands, options: Options) -> str | None:
    a, x, vectors = operands.a, operands.x, batches.vector_count(operands)
    # XLA widens any other matrix in memory, which only very many vectors make up for.
    has_dot = a.dtype == x.dtype != jnp.float16
    is_many = not is_at_most(vectors, MOST_VECTORS if has_dot else PREFILL_VECTORS)
    is_one_dot = not needs_chunks(operands, options, jnp.dtype(jnp.float32))
    if is_many and is_one_dot and not _beats_xlas_dot(x):
        return f"XLA is faster for {vectors} vectors, where it may pick the order of its sums"
    if _has_short_sums(operands, options, 15):
        return "XLA is faster for rows too short to fill a vector"
    if _has_small_transposes(operands, options):
        return "XLA is faster for the transposes of small matrices"
    return None


def _has_small_transposes(operands: Operands, options: Options) -> bool:
    """The kernel's setup takes 0.2 us for each matrix, and complex numbers need steps around it."""
    a = operands.a
    if not is_static(a.shape[-2:]) or options.indexed or not options.transpose:
        return False
    if jnp.iscomplexobj(a):
        return prod(a.shape[-2:]) <= 2**12
    return prod(a.shape[-2:]) <= 2**7 and not is_at_most(a.size, 2**12)


def _narrow_drawback(operands: Operands, options: Options) -> str | None:
    if operands.x.dtype == jnp.bfloat16:
        is_rounded = rounds_weights(operands, options) and not _beats_xlas_dot(operands.x)
        return "XLA is faster where it may round the weights" if is_rounded else None
    # XLA stores its results faster, but decodes more slowly, and fp8 most of all.
    enough = operands.x.shape[-1] * (8 if is_fp8(operands, options) else 2)
    if _has_short_sums(operands, options, 64) and is_at_most(
        enough, batches.vector_count(operands)
    ):
        return "XLA is faster for many vectors on short rows"
    return None


def _has_short_sums(operands: Operands, options: Options, longest: int) -> bool:
    """Along the rows of a matrix that is large enough for it to matter."""
    shape = options.matrix_shape(operands.a)
    if not is_static(shape) or options.indexed or options.transpose:
        return False
    return shape[-1] <= longest and prod(shape) > 2**12
