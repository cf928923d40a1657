"""A self-check: for each op, its implementation, its error and its speed beside plain JAX."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging

import jaxops
from jaxops import _peers, _timing

_CHECKED_ROWS = 64
_REPEATS = 25


class _Check(NamedTuple):
    name: str
    ours: Callable[..., Any]
    plain_spellings: Sequence[Callable[..., Any]]
    arguments: tuple[Any, ...]
    error: Callable[[Any], str]


def _true_norm(x: Any, weight: Any) -> Any:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def _backward(norm: Callable[..., jax.Array]) -> Callable[..., Any]:
    return lambda x, weight, dy: jax.vjp(norm, x, weight)[1](dy)


def _exact(array: jax.Array) -> Any:
    return np.asarray(array[:_CHECKED_ROWS] if array.ndim == 2 else array, np.float64)


def _ulps(actual: jax.Array, reference: Any, magnitude: Any = None) -> str:
    report = jaxops.testing.ulp_report(actual[:_CHECKED_ROWS], reference, magnitude=magnitude)
    return f"{report.max:.2f} ULP"


def _checks(rows: int, width: int) -> Iterator[_Check]:
    rng = np.random.default_rng(0)
    x, other, weight = (
        jnp.asarray(rng.random(shape, np.float32) * 2 - 1, jnp.bfloat16)
        for shape in ((rows, width), (rows, width), (width,))
    )
    x64, other64, weight64 = map(_exact, (x, other, weight))

    y64 = _true_norm(x64, weight64)
    yield _Check(
        "rms_norm", jaxops.rms_norm, [_peers.rms_norm], (x, weight), lambda y: _ulps(y, y64)
    )

    inverse_rms = 1 / np.sqrt(np.mean(x64 * x64, -1, keepdims=True) + 1e-6)
    unit, g = x64 * inverse_rms, other64 * weight64
    dx64 = inverse_rms * (g - unit * np.mean(g * unit, -1, keepdims=True))
    dx_size = inverse_rms * (abs(g) + abs(unit) * np.mean(abs(g * unit), -1, keepdims=True))
    yield _Check(
        "rms_norm backward",
        _backward(jaxops.rms_norm),
        [_backward(_peers.rms_norm)],
        (x, weight, other),
        lambda gradients: _ulps(gradients[0], dx64, dx_size),
    )
    yield _Check(
        "add_rms_norm",
        jaxops.add_rms_norm,
        [_peers.add_rms_norm],
        (x, other, weight),
        lambda results: _ulps(results[0], _true_norm(_exact(results[1]), weight64)),
    )
    yield _Check(
        "gemv",
        jaxops.gemv,
        _peers.gemv_spellings(quantized=False),
        (x, weight),
        lambda y: _ulps(y, x64 @ weight64),
    )
    quantized = jaxops.quantize(x, jaxops.Fp8(block=(128, 128)))
    dequantized64 = _exact(_peers.widen(quantized))
    yield _Check(
        "gemv, fp8 blocks",
        jaxops.gemv,
        _peers.gemv_spellings(quantized=True),
        (quantized, weight),
        lambda y: _ulps(y, dequantized64 @ weight64),
    )
    for name, b, expected in (("equal", x.copy(), True), ("different", other, False)):
        yield _Check(
            f"allclose, {name}",
            jaxops.allclose,
            _peers.ALLCLOSE_SPELLINGS,
            (x, b),
            lambda verdict, expected=expected: "right" if verdict == expected else "WRONG",  # type: ignore[misc]
        )


def _microseconds(fn: Callable[..., Any], arguments: tuple[jax.Array, ...], calls: int) -> float:
    jitted = jax.jit(fn)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
    count = _timing.copies_for_cold_cache(size, _REPEATS * calls)
    copies = jax.block_until_ready([jax.tree.map(jnp.copy, arguments) for _ in range(count)])
    rotation = itertools.cycle(copies)

    # On a GPU, calls in a row hide each other's dispatch.
    def burst() -> None:
        for _ in range(calls):
            result = jitted(*next(rotation))
        jax.block_until_ready(result)

    return _timing.median_seconds(burst, _REPEATS) / calls * 1e6


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    _timing.keep_freed_memory()
    device = jax.local_devices()[0]
    rows, width, calls = (2048, 4096, 1) if device.platform == "cpu" else (32768, 4096, 10)
    print(f"jaxops on {device.device_kind}, JAX {jax.__version__}")
    print(f"bfloat16 {rows} x {width}; wall time with a cold cache; error against NumPy float64")
    print("plain JAX's time is that of its fastest spelling\n")
    line = "{:<21}{:<16}{:>9}{:>12}{:>14}{:>10}".format
    print(line("op", "implementation", "error", "jaxops us", "plain JAX us", "speed-up"))
    for check in _checks(rows, width):
        (call,) = jaxops.explain(check.ours, *check.arguments)
        error = check.error(check.ours(*check.arguments))
        ours = _microseconds(check.ours, check.arguments, calls)
        plain = min(_microseconds(fn, check.arguments, calls) for fn in check.plain_spellings)
        figures = (f"{ours:.0f}", f"{plain:.0f}", f"{plain / ours:.2f}x")
        print(line(check.name, call.implementation, error, *figures), flush=True)


if __name__ == "__main__":
    app.run(main)
