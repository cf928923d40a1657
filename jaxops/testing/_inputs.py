"""The inputs of a sweep: every combination if they are few, else special and random ones."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxops.testing._ulp import Array

_MOST_EXHAUSTIVE = 2**24
_BATCH = 2**16


@dataclasses.dataclass(frozen=True)
class Argument:
    """The values of a dtype between two bounds. Without bounds, NaN is one of them."""

    dtype: np.dtype[Any]
    bounds: tuple[float, float] | None

    @functools.cached_property
    def every_value(self) -> Array | None:
        bits = self._limits.bits
        if bits > 16:
            return None
        return self._within(np.arange(2**bits, dtype=self._unsigned).view(self.dtype))

    @functools.cached_property
    @np.errstate(over="ignore", invalid="ignore")
    def special_values(self) -> Array:
        limits = self._limits
        if self._is_integer:
            near_ends = [limits.min, limits.min + 1, limits.max - 1, limits.max]
            values = [*near_ends, -2, -1, 0, 1, 2, *self._integer_range]
            return self._within(
                np.array([v for v in values if limits.min <= v <= limits.max], self.dtype)
            )
        sizes = [
            0,
            limits.smallest_subnormal,
            limits.smallest_normal,
            limits.eps,
            0.5,
            1,
            2,
            math.pi,
        ]
        sizes = [
            *map(float, sizes),
            1 - float(limits.epsneg),
            1 + float(limits.eps),
            float(limits.max),
            math.inf,
        ]
        values = [*sizes, *(-size for size in sizes), math.nan, *(self.bounds or ())]
        return self._within(np.array(values, np.float64).astype(self.dtype))

    def random_values(self, rng: np.random.Generator, count: int) -> Array:
        """Half are spread evenly over the dtype's values, and half are of everyday size."""
        if self._is_integer:
            return rng.integers(*self._integer_range, count, self.dtype, endpoint=True)
        low, high = self._float_range
        ranks = rng.integers(self._rank(low), self._rank(high), count, endpoint=True)
        sizes = abs(ranks).astype(self._unsigned).view(self.dtype)
        anywhere = np.where(ranks < 0, -sizes, sizes)
        everyday = rng.uniform(max(float(low), -8), max(min(float(high), 8), float(low), -8), count)
        everyday = everyday.astype(self.dtype)
        usable = (rng.random(count) < 0.5) & (low <= everyday) & (everyday <= high)
        return np.where(usable, everyday, anywhere)

    @property
    def _is_integer(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.integer))

    @property
    def _limits(self) -> Any:
        return ml_dtypes.iinfo(self.dtype) if self._is_integer else ml_dtypes.finfo(self.dtype)

    @property
    def _unsigned(self) -> str:
        return f"u{self.dtype.itemsize}"

    @property
    def _integer_range(self) -> tuple[int, int]:
        low, high = self.bounds or (-math.inf, math.inf)
        return math.ceil(max(low, self._limits.min)), math.floor(min(high, self._limits.max))

    @property
    def _float_range(self) -> tuple[Any, Any]:
        """The least and the greatest finite value within the bounds."""
        largest = float(self._limits.max)
        bounds = np.clip(self.bounds or (-largest, largest), -largest, largest)
        low, high = bounds.astype(self.dtype)
        return (
            low if float(low) >= bounds[0] else np.nextafter(low, high),
            high if float(high) <= bounds[1] else np.nextafter(high, low),
        )

    def _rank(self, value: Any) -> int:
        """Numbers the floats in order, with zero at 0."""
        return int(abs(value).view(self._unsigned)) * (-1 if value < 0 else 1)

    @np.errstate(invalid="ignore")
    def _within(self, values: Array) -> Array:
        if self.bounds is None:
            return values
        wide = values.astype(np.float64)
        return values[(self.bounds[0] <= wide) & (wide <= self.bounds[1])]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Every combination of the `crossed` values, and then `samples` random ones."""

    arguments: Sequence[Argument]
    crossed: Sequence[Array]
    samples: int
    exhaustive: bool

    @classmethod
    def plan(cls, arguments: Sequence[Argument], samples: int) -> "Inputs":
        every = [each.every_value for each in arguments if each.every_value is not None]
        if every and math.prod(map(len, every)) <= _MOST_EXHAUSTIVE:
            return cls(arguments, every, 0, exhaustive=True)
        return cls(
            arguments, [each.special_values for each in arguments], samples, exhaustive=False
        )

    def __len__(self) -> int:
        return math.prod(map(len, self.crossed)) + self.samples

    def batches(self, seed: int) -> Iterator[list[Array]]:
        shape = tuple(map(len, self.crossed))
        for start in range(0, math.prod(shape), _BATCH):
            places = np.unravel_index(
                np.arange(start, min(start + _BATCH, math.prod(shape))), shape
            )
            yield [values[at] for values, at in zip(self.crossed, places, strict=True)]
        rng = np.random.default_rng(seed)
        for start in range(0, self.samples, _BATCH):
            count = min(_BATCH, self.samples - start)
            yield [each.random_values(rng, count) for each in self.arguments]
