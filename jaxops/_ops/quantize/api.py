"""`quantize`: argument checks, and the call of the primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._core import fp8
from jaxops._core.choice import Implementation, check_implementation
from jaxops._core.conversions import pack_words
from jaxops._core.dtypes import E8M0, as_float_array
from jaxops._core.quantized import Quantized, as_plain, assemble
from jaxops._core.recipes import Fp8, Recipe
from jaxops._core.shapes import with_rank
from jaxops._core.storage import Leaves, fit_scale
from jaxops._ops.quantize.primitive import quantize_p
from jaxops._ops.quantize.signature import Operands, Options

_BY_ROW = Fp8()


def quantize(
    x: ArrayLike | Quantized,
    recipe: Recipe = _BY_ROW,
    *,
    scale: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Quantized:
    """Rounds `x / scale` to the recipe's dtype, within 0.5001 ULP. Large values saturate.

    NaN stays NaN. Where the dtype has none, its block's scale becomes NaN.

    Args:
      x: The array to quantise.
      recipe: An `Fp8`, `Int8`, `Int4`, `Mxfp4` or `Nvfp4`.
      scale: Scales to use, in any form that `Quantized` takes. By default a block's scale maps its
        finite values into the range of the dtype, and is 1 for a block of zeros.
      implementation: Forces one implementation. See `jaxops.explain`.

    Example:
      >>> q = jaxops.quantize(jnp.array([[1.0, 500.0]]), jaxops.Fp8(block="tensor"), scale=1.0)
      >>> print(q.dequantize())
      [[  1. 448.]]
    """
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe={recipe!r} must be a jaxops.Fp8, Int8, Int4, Mxfp4 or Nvfp4, as in Fp8()."
        )
    return _quantize(x, scale, recipe, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _quantize(
    x: Any, scale: Any, recipe: Recipe, implementation: Implementation | None
) -> Quantized:
    check_implementation(implementation)
    x = as_float_array("x", as_plain(x))
    sources, scale_dtype = (x, scale), recipe.scale_dtype
    if scale is not None:
        if not recipe.symmetric or recipe.has_tensor_scale:
            raise TypeError(f"{recipe} finds more than scales, so it takes no scale argument.")
        scale, scale_dtype = fit_scale(scale, recipe.block, x.shape, recipe.format)
        if jnp.dtype(recipe.scale_dtype).itemsize == 1 and scale_dtype != recipe.scale_dtype:
            raise TypeError(
                f"scale is {scale_dtype}, but the recipe needs float8_e8m0fnu or uint8."
            )
        if scale_dtype.itemsize == 1 and scale_dtype != E8M0:
            scale, scale_dtype = fp8.unpack_scale(scale, scale_dtype), jnp.dtype(jnp.float32)
    rank = max(2, x.ndim)
    options = Options(recipe, rank if recipe.block == "tensor" else 2)

    def call(scale: jax.Array | None) -> list[jax.Array]:
        operands = jax.tree.map(lambda array: with_rank(array, rank), Operands(x, scale))
        results = quantize_p(jax.lax.stop_gradient(operands), options, implementation)
        return [each.reshape(each.shape[rank - x.ndim :]) for each in results]

    codes, *found = call(scale)
    if scale is not None and not recipe.format.has_nan:
        has_nan = jnp.isnan(fp8.unpack_scale(call(None)[1]))
        scale = jnp.where(has_nan, 255 if scale_dtype == E8M0 else jnp.nan, scale)
    names = [
        "scale",
        *["zero_point"] * (not recipe.symmetric),
        *["tensor_scale"] * recipe.has_tensor_scale,
    ]
    grids = dict(zip(names, found or [scale], strict=True))
    leaves = Leaves(pack_words(codes, recipe.format), **grids)
    return assemble(leaves, recipe.dtype, scale_dtype, recipe.block, x.shape, sources)
