"""The assertion with relative and absolute tolerances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxops._core.dtypes import as_numpy
from jaxops._core.quantized import as_plain
from jaxops._ops.allclose.api import allclose
from jaxops.testing._leaves import chunks, fail, is_quantized
from jaxops.testing._ulp import Array, aligned_error

# By the bits of a float.
_TOLERANCES = {32: 1e-5, 64: 1e-10}


class _Comparison(NamedTuple):
    name: str
    actual: Any
    desired: Any
    rtol: float
    atol: float


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    equal_nan: bool = True,
    err_msg: str = "",
) -> None:
    """Raises `AssertionError` unless `|actual - desired| <= atol + rtol * |desired|` everywhere.

    `jaxops.allclose` decides on the device, and only a leaf that fails is copied to the host.

    Args:
      actual: An array, a `Quantized`, which counts as its float32 value, or a pytree of them.
      desired: Of the same structure. A leaf has the shape of `actual`'s, or is a scalar.
      rtol: The default is that of the less precise dtype of each pair: 1e-10 for float64, 1e-5 for
        float32, twice `eps` for narrower floats, and 0 for integers.
      atol: The default is 1e-10 for float64, 1e-5 for other floats, and 0 for integers.
      equal_nan: Whether two NaNs are close.
      err_msg: The first line of a failure's message.

    Example:
      >>> jaxops.testing.assert_allclose({"y": jnp.bfloat16([1, 2]) / 3}, {"y": [1 / 3, 2 / 3]})
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"{name}={tolerance} must be zero or more.")
    leaves, tree = jax.tree.flatten_with_path(actual, is_quantized)
    try:
        others = tree.flatten_up_to(desired)
    except ValueError as error:
        raise AssertionError(f"{err_msg}\nThe structures differ. {error}".strip()) from None

    failures, verdicts = [], []
    for (path, leaf), other in zip(leaves, others, strict=True):
        each = _pair(f"actual{jax.tree_util.keystr(path)}", leaf, other, rtol, atol)
        if each.desired.shape in (each.actual.shape, ()):
            verdicts.append((each, _is_surely_close(each, equal_nan)))
        else:
            failures.append(
                f"{each.name} has shape {each.actual.shape}, and should have {each.desired.shape}."
            )
    # The first verdict is read only when the device has been given all of them.
    failures += [_mismatches(each, equal_nan) for each, is_close in verdicts if not is_close]
    fail(failures, err_msg)


def _pair(
    name: str, actual: Any, desired: Any, rtol: float | None, atol: float | None
) -> _Comparison:
    actual, desired = (_as_array(name, as_plain(each)) for each in (actual, desired))
    if isinstance(actual, jax.Array) and isinstance(desired, jax.Array):
        desired = desired if desired.devices() == actual.devices() else np.asarray(desired)
    defaults = np.max([_default_tolerances(each.dtype) for each in (actual, desired)], 0).tolist()
    rtol, atol = (
        own if given is None else given for own, given in zip(defaults, (rtol, atol), strict=True)
    )
    return _Comparison(name, actual, desired, rtol, atol)


def _as_array(name: str, value: Any) -> Any:
    array = value if isinstance(value, jax.Array) else as_numpy(name, value)
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise TypeError(f"{name}, or what it should be, is {value!r:.80}; pass arrays of numbers.")
    return array


def _default_tolerances(dtype: np.dtype[Any]) -> tuple[float, float]:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0, 0
    limits = ml_dtypes.finfo(dtype)
    if limits.bits < 32:
        return 2 * float(limits.eps), _TOLERANCES[32]
    return (_TOLERANCES[min(64, limits.bits)],) * 2


def _are_integers(each: _Comparison) -> bool:
    return not any(jnp.issubdtype(a.dtype, jnp.inexact) for a in (each.actual, each.desired))


def _is_surely_close(each: _Comparison, equal_nan: bool) -> jax.Array | bool:
    if _are_integers(each) and each.actual.dtype.itemsize == each.desired.dtype.itemsize == 8:
        # `allclose` works in float64, which cannot tell all of these apart.
        return False
    return allclose(each.actual, each.desired, each.rtol, each.atol, equal_nan)


@np.errstate(all="ignore")
def _mismatches(each: _Comparison, equal_nan: bool) -> str:
    """Describes them, in memory that does not grow with the arrays. It is empty without any."""
    actual, desired = np.broadcast_arrays(each.actual, each.desired)
    count, worst, largest = 0, 0, 0.0
    for start, (part, target) in chunks([actual, desired]):
        wide, wanted = _widen(part), _widen(target)
        distance = aligned_error(part, target) if _are_integers(each) else np.abs(wide - wanted)
        allowed = each.atol + each.rtol * np.abs(wanted)
        is_close = np.where(np.isfinite(wanted), distance <= allowed, wide == wanted)
        is_close |= equal_nan & np.isnan(wide) & np.isnan(wanted)
        # With no tolerance at all, the distance alone must rank the elements.
        excess = distance / allowed if each.atol or each.rtol else distance
        excess = np.where(is_close, 0, np.nan_to_num(excess, nan=np.inf, posinf=np.inf))
        count += int(np.count_nonzero(~is_close))
        if excess.max() > largest:
            worst, largest = start + int(excess.argmax()), excess.max()
    if not count:
        return ""
    at = tuple(map(int, np.unravel_index(worst, actual.shape)))
    return (
        f"{each.name}: {count} of {actual.size} elements are not within rtol={each.rtol:.3g} and "
        f"atol={each.atol:.3g}. The worst is at {at}, where {actual[at].item()} should be "
        f"{desired[at].item()}."
    )


def _widen(array: Array) -> Array:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)
