"""The error of each element, in gaps of its dtype."""

from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxops._core import blocks
from jaxops._core.dtypes import as_numpy
from jaxops._core.quantized import Quantized

type Array = NDArray[Any]


def ulp_error(
    actual: ArrayLike | Quantized,
    reference: ArrayLike | Quantized,
    *,
    magnitude: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """How far each element of `actual` is from `reference`, in gaps of `actual`'s dtype.

    The reference is not rounded, so a correctly rounded result scores at most 0.5. Neighbouring
    values are 1 apart, at powers of two too, and so are neighbouring integers. Two NaNs score 0,
    and NaN against a number scores inf. Infinity lies one gap past the largest finite value. A
    complex number scores its worse part, in gaps of the reference's modulus.

    Args:
      actual: Floats of any width, complex numbers or integers. The gaps of a `Quantized` are
        those of its values, times their scales.
      reference: The true values, usually float64. They broadcast to the shape of `actual`.
      magnitude: Takes the gap at this size instead, which suits sums that cancel.

    Example:
      >>> jaxops.testing.ulp_error(jnp.bfloat16([1.0078125, 1.0]), np.array([1.0, 1.001953125]))
      array([1.  , 0.25])
    """
    return aligned_error(**align(actual, reference, magnitude))


def align(actual: Any, reference: Any, magnitude: Any) -> dict[str, Array]:
    """The arguments of `aligned_error`, as NumPy views of one shape."""
    named = {"actual": actual, "reference": _exact(reference)}
    if magnitude is not None:
        named["magnitude"] = _exact(magnitude)
    if isinstance(actual, Quantized):
        named |= {"actual": actual.values, **_scaling(actual)}
    arrays = {name: as_numpy(name, value) for name, value in named.items()}
    shape = arrays["actual"].shape
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
            raise TypeError(f"{name} has dtype {array.dtype}; pass an array of numbers.")
        sizes = zip(array.shape[::-1], shape[::-1], strict=False)
        if array.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
            raise ValueError(f"{name} has shape {array.shape}; it must broadcast to {shape}.")
    if np.iscomplexobj(arrays["reference"]) and not np.iscomplexobj(arrays["actual"]):
        raise TypeError(
            f"reference is complex and actual is {arrays['actual'].dtype}; pass its .real."
        )
    return {name: np.broadcast_to(array, shape) for name, array in arrays.items()}


def _scaling(quantized: Quantized) -> dict[str, Array]:
    """The scale and the zero point of each element, in float64."""
    shape, sizes = quantized.shape, blocks.block_sizes(quantized.block, quantized.shape)

    def spread(grid: Array) -> Array:
        for axis in range(-min(2, len(shape)), 0):
            if grid.shape[axis] > 1:
                grid = grid.take(np.arange(shape[axis]) // sizes[axis], axis)
        return grid

    scale, zero_point, tensor_scale = (
        np.full((1,) * len(shape), absent, float) if grid is None else _widen(np.asarray(grid))
        for grid, absent in (
            (quantized.scale, 1),
            (quantized.zero_point, 0),
            (quantized.tensor_scale, 1),
        )
    )
    return {"scale": spread(scale) * tensor_scale, "zero_point": spread(zero_point)}


@np.errstate(invalid="ignore")
def scaled(values: Array, scale: Array, zero_point: Array) -> Array:
    return (_widen(values) - zero_point) * scale


def _exact(value: Any) -> Any:
    if not isinstance(value, Quantized):
        return value
    return scaled(np.asarray(value.values), **_scaling(value))


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def aligned_error(
    actual: Array, reference: Array, magnitude: Array | None = None, **scaling: Array
) -> Array:
    """With a scale and a zero point, `actual` holds the values of a `Quantized`."""
    if scaling:
        scale, reference, value = scaling["scale"], _widen(reference), scaled(actual, **scaling)
        unscaled = reference / scale + scaling["zero_point"]
        error = aligned_error(actual, unscaled, None if magnitude is None else magnitude / scale)
        # A scale that is zero, infinite or NaN gives no gap to measure in.
        is_same = (value == reference) | (np.isnan(value) & np.isnan(reference))
        return np.where(is_same, 0, np.where(np.isfinite(scale) & (scale != 0), error, np.inf))
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        return _integer_error(actual, reference)
    limits = ml_dtypes.finfo(actual.dtype)
    if not np.iscomplexobj(actual):
        return _real_error(actual, reference, magnitude, limits)
    if magnitude is None:
        parts = np.nan_to_num([_widen(reference.real), _widen(reference.imag)], posinf=0, neginf=0)
        magnitude = np.hypot(*parts)
    return np.maximum(
        _real_error(actual.real, reference.real, magnitude, limits),
        _real_error(actual.imag, reference.imag, magnitude, limits),
    )


def _widen(array: Array) -> Array:
    return array if array.dtype == np.longdouble else array.astype(np.float64)


def _locate(values: Array, limits: Any) -> tuple[Array, Array]:
    """Each size's binade, counted from the subnormals', and the size in that binade's gaps."""
    largest = np.float64(limits.max)
    top_exponent = np.frexp(largest)[1] - 1
    sizes = np.abs(np.where(np.isnan(values), 0, values))
    bounded = np.clip(sizes, np.float64(limits.smallest_normal), largest)
    exponents = np.frexp(bounded)[1] - 1
    infinity = np.ldexp(largest, limits.nmant - top_exponent) + 1
    gaps = np.ldexp(sizes, limits.nmant - exponents)
    return exponents - limits.minexp, np.where(sizes > largest, np.minimum(gaps, infinity), gaps)


def _real_error(actual: Array, reference: Array, magnitude: Array | None, limits: Any) -> Array:
    actual, reference = _widen(actual), _widen(reference)
    (actual_binade, actual_gaps), (true_binade, true_gaps) = (
        _locate(values, limits) for values in (actual, reference)
    )
    sign = np.where(np.signbit(actual) == np.signbit(reference), 1, -1)
    if magnitude is None:
        # Binades and gaps are subtracted apart, as their sum would outgrow float64's precision.
        binades = (actual_binade - sign * true_binade) * 2.0**limits.nmant
        error = np.abs(binades + (actual_gaps - sign * true_gaps))
    else:
        binade, _ = _locate(_widen(magnitude), limits)
        error = np.abs(
            np.ldexp(actual_gaps, actual_binade - binade)
            - sign * np.ldexp(true_gaps, true_binade - binade)
        )
        error = np.where(actual == reference, 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
    nans = np.isnan(actual).astype(int) + np.isnan(reference)
    return np.asarray(np.select([nans == 2, nans == 1], [0, np.inf], error), np.float64)


def _integer_error(actual: Array, reference: Array) -> Array:
    """Subtracts by halves, each of which float64 holds exactly."""

    def halves(array: Array) -> tuple[Array, Array]:
        if jnp.issubdtype(array.dtype, jnp.floating):
            return _widen(array), np.zeros(())
        array = array if array.dtype == np.uint64 else array.astype(np.int64)
        return (array >> 32) * 2.0**32, (array & 0xFFFFFFFF).astype(np.float64)

    (actual_high, actual_low), (true_high, true_low) = halves(actual), halves(reference)
    error = np.abs((actual_high - true_high) + (actual_low - true_low))
    return np.asarray(np.where(np.isnan(error), np.inf, error), np.float64)
