"""Tests an elementwise JAX function over a dtype."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax.typing import DTypeLike

from jaxops.testing._inputs import Argument, Inputs
from jaxops.testing._report import UlpReport, ulp_report
from jaxops.testing._ulp import Array, ulp_error

type Tolerance = float | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class SweepReport(UlpReport):
    """A `UlpReport` with `worst_input`, the arguments there, and whether it was `exhaustive`.

    Example:
      >>> report = jaxops.testing.sweep(jnp.negative, np.negative, jnp.float16)
      >>> report.count, report.max, report.exhaustive
      (65536, 0.0, True)
    """

    worst_input: tuple[Any, ...] = ()
    exhaustive: bool = False

    def _worst_place(self) -> str:
        return f"input {self.worst_input}"


def sweep(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    dtype: DTypeLike,
    *,
    arity: int = 1,
    domain: Any = None,
    max_ulp: Tolerance | None = None,
    atol: Tolerance | None = None,
    rtol: Tolerance | None = None,
    flushes_subnormals: bool = False,
    samples: int = 2**20,
    seed: int = 0,
) -> SweepReport:
    """Runs an elementwise function on the device, and measures its error against a reference.

    It tries every combination of values if there are at most 2**24: every 16-bit value, and every
    pair or triple of fp8. Otherwise it crosses the special values, and adds seeded random ones.

    With a tolerance, it raises `AssertionError` unless each result is within `max_ulp`, or within
    `atol + rtol * abs(expected)`. A tolerance is a number, or a function `(*inputs, expected)`.

    Args:
      fn: A JAX function of `arity` arrays.
      reference: Its NumPy counterpart. It gets float64 arrays, or 64-bit integers.
      dtype: Of the inputs: real floats or integers.
      arity: 1, 2 or 3.
      domain: `(low, high)`, both included, or one such pair or None for each argument.
      flushes_subnormals: Allows `fn` to take subnormal inputs for zero, and to give zero for a
        subnormal result, as XLA does on a CPU.
      samples: How many random inputs to add when the sweep is not exhaustive.

    Example:
      >>> report = jaxops.testing.sweep(jnp.sqrt, np.sqrt, jnp.bfloat16, domain=(1, 4), max_ulp=0.5)
      >>> report.count
      257
    """
    dtype = jnp.dtype(dtype)
    inputs = Inputs.plan(_arguments(dtype, arity, domain, samples), samples)
    wide = {"i": np.int64, "u": np.uint64}.get(dtype.kind, np.float64)
    jitted, report, failures = jax.jit(fn), SweepReport(), SweepReport()
    with (
        tqdm.tqdm(total=len(inputs), unit_scale=True, delay=2, leave=False) as progress,
        jax.enable_x64(dtype.itemsize == 8 or jax.config.jax_enable_x64),
    ):
        for batch in inputs.batches(seed):
            actual = np.asarray(jitted(*batch))
            if actual.shape != batch[0].shape:
                raise ValueError(
                    f"fn turned shape {batch[0].shape} into {actual.shape}; it must be elementwise."
                )
            with np.errstate(all="ignore"):
                arguments: list[Array] = [values.astype(wide) for values in batch]
                expected = np.broadcast_to(reference(*arguments), actual.shape)
                if flushes_subnormals:
                    flushed = map(_flush, arguments, [dtype] * arity)
                    expected = _nearest(actual, [expected, reference(*flushed)])
                failed = _failures(actual, expected, arguments, max_ulp, atol, rtol)
            report = _merge(report, actual, expected, *arguments)
            failures = _merge(failures, *(each[failed] for each in (actual, expected, *arguments)))
            progress.update(len(actual))
    if failures.count:
        raise AssertionError(
            f"{failures.count} of {report.count} results are out of tolerance: {failures}"
        )
    return dataclasses.replace(report, exhaustive=inputs.exhaustive)


def _arguments(dtype: np.dtype[Any], arity: int, domain: Any, samples: int) -> list[Argument]:
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise TypeError(
            f"dtype is {dtype}; use real floats or integers, and lax.complex inside fn."
        )
    if arity not in (1, 2, 3):
        raise ValueError(f"arity={arity!r} must be 1, 2 or 3.")
    if samples < 0:
        raise ValueError(f"samples={samples} must be zero or more.")
    is_shared = domain is None or all(each is not None and np.ndim(each) == 0 for each in domain)
    domains = [domain] * arity if is_shared else list(domain)
    if len(domains) != arity or any(d is not None and np.shape(d) != (2,) for d in domains):
        raise ValueError(f"domain={domain!r} must be (low, high), or {arity} such pairs.")
    arguments = [Argument(dtype, None if d is None else (d[0], d[1])) for d in domains]
    for argument in arguments:
        every = argument.every_value
        if not len(argument.special_values if every is None else every):
            raise ValueError(f"domain={argument.bounds} has no {dtype} at its ends; widen it.")
    return arguments


def _flush(values: Array, dtype: np.dtype[Any]) -> Array:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return values
    return np.where(abs(values) < float(jnp.finfo(dtype).smallest_normal), values * 0, values)


def _nearest(actual: Array, references: list[Array]) -> Array:
    """Of the references and their flushed values, the one that each result is nearest to."""
    allowed = np.broadcast_arrays(*references, *(_flush(each, actual.dtype) for each in references))
    return np.choose(np.argmin([ulp_error(actual, each) for each in allowed], 0), allowed)


def _failures(actual: Array, expected: Array, arguments: list[Array], *tolerances: Any) -> Array:
    if all(each is None for each in tolerances):
        return np.zeros(actual.shape, bool)
    max_ulp, atol, rtol = (
        each(*arguments, expected) if callable(each) else each or 0 for each in tolerances
    )
    passed = ulp_error(actual, expected) <= max_ulp
    if any(each is not None for each in tolerances[1:]):
        distance = abs(actual.astype(np.result_type(expected, np.float64)) - expected)
        passed |= (distance <= atol + rtol * abs(expected)) & np.isfinite(expected)
    return ~passed


def _merge(report: SweepReport, actual: Array, expected: Array, *arguments: Array) -> SweepReport:
    part = ulp_report(actual, expected)
    if part.worst_index is None:
        return report
    worst_input = tuple(values[part.worst_index].item() for values in arguments)
    return report + SweepReport(**vars(part), worst_input=worst_input)
