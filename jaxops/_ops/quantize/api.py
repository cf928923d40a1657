"""`quantize`: argument checks, and the call of the primitive."""

import functools
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxops._core import fp8
from jaxops._core.choice import Implementation, check_implementation
from jaxops._core.dtypes import as_float_array
from jaxops._core.fp8 import Fp8
from jaxops._core.gradient_guard import derived_from
from jaxops._core.quantized import Quantized, as_plain, fit_scale, pack
from jaxops._core.shapes import with_rank
from jaxops._ops.quantize.primitive import quantize_p
from jaxops._ops.quantize.signature import Operands, Options

_BY_ROW = Fp8()


def quantize(
    x: ArrayLike | Quantized,
    recipe: Fp8 = _BY_ROW,
    *,
    scale: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Quantized:
    """Rounds `x / scale` to fp8, within 0.5001 ULP. Large values saturate, and NaN stays NaN.

    Args:
      x: The array to quantise.
      recipe: The fp8 dtype, the blocks and the scales' dtype.
      scale: Scales to use, in any form that `Quantized` takes. By default a block's scale maps its
        largest finite size to the largest fp8 value, and is 1 for a block of zeros.
      implementation: Forces one implementation. See `jaxops.explain`.

    Example:
      >>> q = jaxops.quantize(jnp.array([[1.0, 500.0]]), jaxops.Fp8(block="tensor"), scale=1.0)
      >>> print(q.dequantize())
      [[  1. 448.]]
    """
    if not isinstance(recipe, Fp8):
        raise TypeError(f"recipe={recipe!r} must be a jaxops.Fp8, such as Fp8(block=(128, 128)).")
    return _quantize(x, scale, recipe, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _quantize(x: Any, scale: Any, recipe: Fp8, implementation: Implementation | None) -> Quantized:
    check_implementation(implementation)
    x = as_float_array("x", as_plain(x))
    if scale is not None:
        scale = fit_scale(scale, recipe.block, x.shape)
        if fp8.packed_scale_dtype(recipe) == "uint8" != scale.dtype:
            raise TypeError(
                f"scale is {scale.dtype}, but the recipe needs float8_e8m0fnu or uint8."
            )
    rank = max(2, x.ndim)
    operands = jax.tree.map(lambda array: with_rank(array, rank), Operands(x, scale))
    options = Options(recipe, rank if recipe.block == "tensor" else 2)
    codes, *found = quantize_p(jax.lax.stop_gradient(operands), options, implementation)
    scale = found[0].reshape(found[0].shape[rank - x.ndim :]) if found else scale
    return pack(codes.reshape(x.shape), derived_from(scale, operands), recipe.block, recipe.dtype)
