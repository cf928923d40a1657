"""The norm's formulas, for the reference and the Pallas kernels alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dtypes import DType


class Rows(Protocol):
    """Moves values between whole rows and one number a row."""

    @property
    def length(self) -> int: ...

    def sums(self, *terms: jax.Array) -> Sequence[jax.Array]: ...

    def spread(self, per_row: jax.Array) -> jax.Array: ...

    def constant(self, value: float, dtype: DType) -> jax.Array | float:
        """A factor that the compiler must apply where it stands."""


class InverseRms(NamedTuple):
    """As `1 / rms` may be out of range, it is kept as `prescale * factor`."""

    factor: jax.Array
    prescale: jax.Array | None

    def times(self, x: jax.Array) -> jax.Array:
        return (x if self.prescale is None else x * self.prescale) * self.factor


class Normalised(NamedTuple):
    """`unit = x / rms`, and the parts of `InverseRms` spread over the rows."""

    unit: jax.Array
    factor: jax.Array
    prescale: jax.Array | None


class _Rescaling(NamedTuple):
    """The powers of two for rows whose squares leave the range of the arithmetic."""

    sum_exponent: int
    prescale_exponent: int
    above: bool
    threshold: float


def squares_can_overflow(stored: DType, arithmetic: DType) -> bool:
    return bool(2 * jnp.finfo(stored).maxexp > jnp.finfo(arithmetic).maxexp)


def _rescalings(stored: DType | None, arithmetic: DType, eps: float) -> list[_Rescaling]:
    limits = jnp.finfo(arithmetic)
    rescalings = []
    if stored is not None and squares_can_overflow(stored, arithmetic):
        # 2^-18 more leaves room for the sum of 2^35 squares.
        rescalings.append(_Rescaling(-limits.maxexp // 2 - 18, -8, True, float(limits.max)))
    # Squares that underflow cannot be felt beside a mean, or an eps, this large.
    safe_mean = 2.0 ** (limits.minexp + limits.nmant + 3)
    if eps < safe_mean:
        rescalings.append(_Rescaling(limits.maxexp * 3 // 4, limits.maxexp // 3, False, safe_mean))
    return rescalings


def inverse_rms(rows: Rows, x: jax.Array, stored: DType | None, eps: float) -> InverseRms:
    """Serves any finite row in one pass, by summing its squares at up to three scales.

    `stored` is the dtype that bounds `x`, or None if the caller has ruled out an overflow.
    """
    rescalings = _rescalings(stored, x.dtype, eps)
    scaled = [x * rows.constant(2.0**each.sum_exponent, x.dtype) for each in rescalings]
    plain_sum, *scaled_sums = rows.sums(*(value * value for value in (x, *scaled)))
    mean = plain_mean = plain_sum * (1 / rows.length) + eps
    if not rescalings:
        return InverseRms(lax.rsqrt(mean), None)

    prescale = correction = jnp.ones_like(mean)
    for each, scaled_sum in zip(rescalings, scaled_sums, strict=True):
        applies = plain_mean > each.threshold if each.above else plain_mean < each.threshold
        scaled_mean = scaled_sum * (1 / rows.length) + math.ldexp(eps, 2 * each.sum_exponent)
        mean = jnp.where(applies, scaled_mean, mean)
        prescale = jnp.where(applies, 2.0**each.prescale_exponent, prescale)
        remaining = 2.0 ** (each.sum_exponent - each.prescale_exponent)
        correction = jnp.where(applies, remaining, correction)
    return InverseRms(lax.rsqrt(mean) * correction, prescale)


def apply_inverse(rows: Rows, x: jax.Array, inverse: InverseRms) -> Normalised:
    spread = jax.tree.map(rows.spread, inverse)
    return Normalised(spread.times(x), *spread)


def normalise(rows: Rows, x: jax.Array, stored: DType | None, eps: float) -> Normalised:
    return apply_inverse(rows, x, inverse_rms(rows, x, stored, eps))


def apply_gain(value: jax.Array, weight: jax.Array | None, weight_offset: float) -> jax.Array:
    if weight is None:
        return value
    return value * (weight + weight_offset if weight_offset else weight)


def affine(
    unit: jax.Array, weight: jax.Array | None, bias: jax.Array | None, weight_offset: float
) -> jax.Array:
    scaled = apply_gain(unit, weight, weight_offset)
    return scaled if bias is None else scaled + bias


def component_along(rows: Rows, normalised: Normalised, direction: jax.Array) -> jax.Array:
    (total,) = rows.sums(direction * normalised.unit)
    return rows.spread(total * (1 / rows.length))


def over_rms(normalised: Normalised, value: jax.Array) -> jax.Array:
    value = value * normalised.factor
    return value if normalised.prescale is None else value * normalised.prescale


def apply_jacobian(normalised: Normalised, direction: jax.Array, along: jax.Array) -> jax.Array:
    """The Jacobian of `unit` is symmetric, so this serves forward and reverse mode."""
    return over_rms(normalised, direction - normalised.unit * along)
