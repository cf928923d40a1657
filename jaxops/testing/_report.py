"""Summaries of ULP errors, and the assertion built on them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxops._core.quantized import Quantized
from jaxops.testing._leaves import chunks, fail, is_quantized
from jaxops.testing._ulp import Array, align, aligned_error, scaled

_BIN_EDGES = (0.0, 0.5, *(2.0**power for power in range(11)), np.inf)


@dataclasses.dataclass(frozen=True)
class UlpReport:
    """The errors of an array in brief. Adding two reports merges them.

    Attributes:
      count: The number of elements.
      max: The largest error, or 0 without elements.
      total: The sum of the errors.
      worst_index: Where the largest error is, in the array that it came from.
      worst_actual: The value there.
      worst_reference: The reference there.
      histogram: For each bound, how many errors are within it and above the bound before it.

    Example:
      >>> first = jaxops.testing.ulp_report(np.float16([1, 2]), [1, 2])
      >>> print(first + jaxops.testing.ulp_report(np.float16([2048]), [2051]))
      max 1.5 ULP at (0,), where 2048.0 should be 2051; mean 0.5 over 3 elements
    """

    count: int = 0
    max: float = 0.0
    total: float = 0.0
    worst_index: tuple[int, ...] | None = None
    worst_actual: Any = None
    worst_reference: Any = None
    histogram: dict[float, int] = dataclasses.field(
        default_factory=lambda: dict.fromkeys(_BIN_EDGES, 0)
    )

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, UlpReport):
            return NotImplemented
        return dataclasses.replace(
            other if other.max > self.max or not self.count else self,
            count=self.count + other.count,
            total=self.total + other.total,
            histogram={edge: self.histogram[edge] + other.histogram[edge] for edge in _BIN_EDGES},
        )

    def __str__(self) -> str:
        if not self.count:
            return "no elements"
        return (
            f"max {self.max:.4g} ULP at {self._worst_place()}, where {self.worst_actual} should be "
            f"{self.worst_reference}; mean {self.mean:.3g} over {self.count} elements"
        )

    def _worst_place(self) -> str:
        return str(self.worst_index)


def ulp_report(
    actual: ArrayLike | Quantized,
    reference: ArrayLike | Quantized,
    *,
    magnitude: ArrayLike | None = None,
) -> UlpReport:
    """Summarises `ulp_error`, in memory that does not grow with the arrays.

    Example:
      >>> report = jaxops.testing.ulp_report(jnp.bfloat16([1.0, 1.0078125]), np.ones(2))
      >>> report.max, report.mean, report.worst_index
      (1.0, 0.5, (1,))
    """
    return sum((report for report, _ in _chunks(actual, reference, magnitude)), UlpReport())


def assert_max_ulp(
    actual: Any, reference: Any, max_ulp: Any, *, magnitude: Any = None, err_msg: str = ""
) -> None:
    """Raises `AssertionError` if any element's `ulp_error` is above `max_ulp`.

    `actual` may be a pytree of arrays, with a `reference` of the same structure. `magnitude` then
    has that structure too, or is one value for all. `max_ulp` is a number, or a pytree with one for
    each leaf or subtree. `err_msg` becomes the first line of a failure's message.

    Example:
      >>> jaxops.testing.assert_max_ulp({"y": jnp.float32(1) / 3}, {"y": 1 / 3}, 0.5)
    """
    leaves, tree = jax.tree.flatten_with_path(actual, is_quantized)
    bounds = tree.flatten_up_to(jax.tree.broadcast(max_ulp, tree.unflatten([0] * len(leaves))))
    if not all(bound >= 0 for bound in bounds):
        raise ValueError(f"max_ulp={max_ulp} must be zero or more.")
    references = tree.flatten_up_to(reference)
    is_shared = magnitude is None or jax.tree_util.all_leaves([magnitude], is_quantized)
    magnitudes = [magnitude] * len(leaves) if is_shared else tree.flatten_up_to(magnitude)
    failures = []
    for (path, leaf), truth, size, bound in zip(
        leaves, references, magnitudes, bounds, strict=True
    ):
        report, failed = UlpReport(), 0
        for part, errors in _chunks(leaf, truth, size):
            report, failed = report + part, failed + int(np.count_nonzero(errors > bound))
        if failed:
            failures.append(
                f"actual{jax.tree_util.keystr(path)}: {failed} of {report.count} elements are "
                f"off by more than {bound} ULP: {report}"
            )
    fail(failures, err_msg)


def _chunks(actual: Any, reference: Any, magnitude: Any) -> Iterator[tuple[UlpReport, Array]]:
    arrays = align(actual, reference, magnitude)
    shape = arrays["actual"].shape
    for start, pieces in chunks(list(arrays.values())):
        parts = dict(zip(arrays, pieces, strict=True))
        errors = aligned_error(**parts)
        worst = int(errors.argmax())
        values = parts["actual"]
        if "scale" in parts:
            values = scaled(values, parts["scale"], parts["zero_point"])
        counts = np.bincount(np.searchsorted(_BIN_EDGES, errors), minlength=len(_BIN_EDGES))
        report = UlpReport(
            count=errors.size,
            max=float(errors[worst]),
            total=float(errors.sum()),
            worst_index=tuple(map(int, np.unravel_index(start + worst, shape))),
            worst_actual=values[worst].item(),
            worst_reference=parts["reference"][worst].item(),
            histogram=dict(zip(_BIN_EDGES, counts.tolist(), strict=True)),
        )
        yield report, errors
