"""Measures the error of each op, dtype and implementation, beside the textbook formula's.

python -m benchmarks.accuracy_ops --dtypes=float32,bfloat16 --plot=errors.png
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tabulate
from absl import app, flags, logging

import jaxops
from jaxops import _peers
from jaxops.testing import UlpReport, ulp_report

_DTYPES = flags.DEFINE_list("dtypes", ["float32", "bfloat16", "float16"], "The dtypes to measure.")
_ROWS = flags.DEFINE_integer("rows", 512, "The rows of each input.", lower_bound=1)
_LENGTHS = flags.DEFINE_list("lengths", ["225", "4096"], "The lengths of the rows.")
_PLOT = flags.DEFINE_string("plot", None, "An image file for the histograms. It needs matplotlib.")
_EPS = 2.0**-20

type Reports = dict[tuple[str, str], dict[str, UlpReport]]


def _implementations() -> dict[str, Any]:
    return {name: name for name in ("pallas" if jax.default_backend() == "gpu" else "ffi", "xla")}


def _errors(
    norm: Any, product: Any, quantize: Any, x: Any, weight: Any, dy: Any
) -> Iterator[tuple[str, UlpReport]]:
    """Sums are measured at the sum of their terms' sizes, as their bounds are."""
    x64, weight64, dy64 = (np.float64(array) for array in (x, weight, dy))
    inverse_rms = 1 / np.sqrt(np.mean(x64 * x64, -1, keepdims=True) + _EPS)
    unit, g = x64 * inverse_rms, dy64 * weight64
    yield "rms_norm", ulp_report(jax.jit(norm)(x, weight), unit * weight64)

    dx, dweight = jax.jit(lambda x, weight, dy: jax.vjp(norm, x, weight)[1](dy))(x, weight, dy)
    dx64 = inverse_rms * (g - unit * np.mean(g * unit, -1, keepdims=True))
    dx_size = inverse_rms * (abs(g) + abs(unit) * np.mean(abs(g * unit), -1, keepdims=True))
    yield "rms_norm dx", ulp_report(dx, dx64, magnitude=dx_size)
    for name, actual, terms in (
        ("rms_norm dweight", dweight, (dy64 * unit).T),
        ("gemv", jax.jit(product)(dy, weight), g),
    ):
        yield name, ulp_report(actual, terms.sum(-1), magnitude=abs(terms).sum(-1))
    quantized = jax.jit(quantize)(x)
    yield "quantize", ulp_report(quantized.values, x64 / np.float64(quantized.scale))


def _wrong_verdicts(is_close: Callable[..., Any], dtype: str) -> int:
    """Of 100,000 pairs, each within 10% of its threshold."""
    rng = np.random.default_rng(0)
    b, rtol = rng.uniform(-4, 4, 100_000), 8 * float(jnp.finfo(dtype).eps) * 1.3
    a, b = (
        each.astype(jnp.dtype(dtype))
        for each in (b * (1 + rtol * rng.uniform(0.9, 1.1, b.size)), b)
    )
    distance, threshold = abs(np.float64(a) - np.float64(b)), rtol * abs(np.float64(b))
    verdicts = jax.vmap(lambda a, b: is_close(a, b, rtol, 0.0))(a, b)
    return int(
        np.sum(
            (verdicts != (distance <= threshold)) & (abs(distance - threshold) > 1e-6 * threshold)
        )
    )


def _measure(dtype: str, length: int, reports: Reports) -> None:
    rng = np.random.default_rng(length)
    # Rows span half of the dtype's exponents in each direction, and a little more.
    exponent = jnp.finfo(dtype).maxexp * 0.6
    sizes = 2 ** rng.uniform(-exponent, exponent, (_ROWS.value, 1))
    x, dy = rng.standard_normal((2, _ROWS.value, length))
    # Terms mostly of one sign keep the sums from cancelling, which would hide their error.
    arrays = [a.astype(jnp.dtype(dtype)) for a in (x * sizes, rng.uniform(0.5, 2, length), dy + 1)]
    contenders: dict[str, Any] = {
        name: (
            functools.partial(jaxops.rms_norm, eps=_EPS, implementation=implementation),
            functools.partial(jaxops.gemv, implementation=implementation),
            functools.partial(jaxops.quantize, implementation=implementation),
        )
        for name, implementation in _implementations().items()
    }
    contenders["textbook"] = (
        functools.partial(_peers.rms_norm, eps=_EPS),
        jnp.dot,
        _peers.quantize,
    )
    for name, functions in contenders.items():
        for result, report in _errors(*functions, *arrays):
            by_name = reports.setdefault((result, dtype), {})
            by_name[name] = by_name.get(name, UlpReport()) + report


def _plot(reports: Reports, path: str) -> None:
    from matplotlib.figure import Figure

    rows = math.ceil(len(reports) / 4)
    figure = Figure(figsize=(16, 3 * rows), layout="constrained")
    for position, (key, by_name) in enumerate(reports.items(), 1):
        axes = figure.add_subplot(
            rows, 4, position, title=", ".join(key), yscale="log", xlabel="ULP, at most"
        )
        for name, report in by_name.items():
            axes.plot(
                [f"{bound:g}" for bound in report.histogram],
                list(report.histogram.values()),
                "o",
                label=name,
                alpha=0.6,
            )
        axes.tick_params("x", rotation=60)
        axes.legend()
    figure.savefig(path)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    reports: Reports = {}
    for dtype in _DTYPES.value:
        for length in _LENGTHS.value:
            _measure(dtype, int(length), reports)
    rows = [
        {"result": result, "dtype": dtype} | {name: report.max for name, report in by_name.items()}
        for (result, dtype), by_name in reports.items()
    ]
    checks = {
        name: functools.partial(jaxops.allclose, implementation=each)
        for name, each in _implementations().items()
    }
    rows += [
        {"result": "allclose, wrong verdicts", "dtype": dtype}
        | {
            name: _wrong_verdicts(fn, dtype)
            for name, fn in (checks | {"textbook": jnp.allclose}).items()
        }
        for dtype in _DTYPES.value
    ]
    print(f"{jax.local_devices()[0].device_kind}, JAX {jax.__version__}; the worst error in ULP\n")
    print(tabulate.tabulate(rows, headers="keys", tablefmt="github", floatfmt=".3g"))
    if _PLOT.value:
        _plot(reports, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
