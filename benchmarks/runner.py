"""The flags that the scripts share, and the loop that checks and times their cases."""

import dataclasses
import functools
import importlib.util
import itertools
import math
import os
import random
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from absl import app, flags, logging

import jaxops
from benchmarks import report, timer
from benchmarks.cases import Case, Contender, with_numpy
from benchmarks.shapes import Draw
from jaxops import _timing

DTYPES = flags.DEFINE_list("dtypes", ["bfloat16"], "The dtypes to time.")
IMPLEMENTATION: Any = flags.DEFINE_string("implementation", None, "Forces one of jaxops's.")
_PEERS = flags.DEFINE_list(
    "peers",
    None,
    "Besides xla, any of numpy, torch, cublas and liger. The default is all installed. With none, "
    "not even xla is timed, which is much quicker for quantised weights.",
)
_REPEATS = flags.DEFINE_integer("repeats", 25, "Timed calls for each median.", lower_bound=2)
_CACHE = flags.DEFINE_enum("cache", "cold", ["cold", "warm"], "Whether inputs are rotated.")
_JSON = flags.DEFINE_string("json", None, "A file for the results as JSON.")
_CSV = flags.DEFINE_string("csv", None, "A file for the results as CSV.")

# A shorter call is cheap to repeat, and one sample of it says little.
_LONG_CALL_SECONDS = 0.01
# A peer that is slower gets fewer repeats.
_PEER_SECONDS = 1.0
_FEWEST_REPEATS = 3
# A shared CPU's speed drifts by a third within seconds. So there the contenders and the plain read
# take turns, and each keeps its best round.
_CPU_ROUNDS = 3
_READ_REPEATS = 9
_PEER_PACKAGES = {
    "xla": "jax",
    "numpy": "numpy",
    "torch": "torch",
    "cublas": "torch",
    "liger": "liger_kernel",
}
flags.register_validator(
    _PEERS,
    lambda peers: peers == ["none"] or set(peers or ()) <= set(_PEER_PACKAGES),
    f"use none, or any of {list(_PEER_PACKAGES)}",
)


def define_shapes(
    example: str, tables: Mapping[str, Sequence[str]], default: str, draw: Draw
) -> Callable[..., Iterable[tuple[Any, ...]]]:
    """Defines the flags for shapes, and returns a function that joins them to other settings."""
    given = flags.DEFINE_list("shapes", None, f"Shapes, such as {example}.")
    names = flags.DEFINE_list("tables", [default], f"Else these: all, or any of {list(tables)}.")
    flags.register_validator(names, lambda n: set(n) <= {"all", *tables}, f"use {list(tables)}")
    count = flags.DEFINE_integer("random", 0, "Else this many seeded random cases.", lower_bound=0)

    def settings(*choices: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
        if count.value:
            rng = random.Random(0)
            return [(*map(rng.choice, choices), draw(rng)) for _ in range(count.value)]
        listed = [
            text for name in tables if {name, "all"} & {*names.value} for text in tables[name]
        ]
        return itertools.product(*choices, given.value or dict.fromkeys(listed))

    return settings


def wants_peer(name: str) -> bool:
    if _PEERS.value is not None:
        return name in _PEERS.value
    return importlib.util.find_spec(_PEER_PACKAGES[name]) is not None


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def main(make_cases: Callable[[], Iterable[Case]]) -> None:
    # PyTorch needs its share of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _timing.keep_freed_memory()

    def run(_: list[str]) -> None:
        logging.set_verbosity(logging.WARNING)
        cases = tqdm.tqdm(list(make_cases()), unit="case", leave=False, disable=None)
        report.write([_measure(case) for case in cases], _JSON.value, _CSV.value)

    app.run(run)


def _measure(case: Case) -> report.Result:
    first = jax.jit(case.make_arguments)(jax.random.key(0))
    count = _timing.copies_for_cold_cache(case.bytes_read, _REPEATS.value)
    others = range(count - 1 if _CACHE.value == "cold" else 0)
    copies = jax.block_until_ready([first, *(jax.tree.map(jnp.copy, first) for _ in others)])
    expected = jax.block_until_ready(case.contenders[1].fn(*first))
    seconds: dict[str, float] = {}
    fastest: dict[str, Callable[[], float]] = {}
    takes_turns = not on_gpu() and not case.is_program
    for contender in case.contenders:
        is_ours = contender.name == "jaxops"
        if _PEERS.value == ["none"] and not is_ours:
            continue
        once = _check(case, contender, jax.block_until_ready(contender.prepare(*first)), expected)
        best = seconds.get(contender.name, math.inf)
        if _is_far_behind(once, best):
            continue
        affordable = math.inf if is_ours else max(_FEWEST_REPEATS, _PEER_SECONDS // once)
        repeats = int(min(_REPEATS.value, affordable))
        prepared = [contender.prepare(*arguments) for arguments in copies]
        measure = functools.partial(_time, contender, prepared, repeats, wall=case.is_program)
        seconds[contender.name] = min(best, measure())
        if takes_turns and seconds[contender.name] < best:
            fastest[contender.name] = measure
    sizes = case.bytes_read // case.steps, case.bytes_written // case.steps
    limit = _ceilings().limit(*sizes)
    for _ in range(_CPU_ROUNDS - 1 if takes_turns else 0):
        seconds = {name: min(seconds[name], measure()) for name, measure in fastest.items()}
        limit = min(limit, _ceilings().limit(*sizes))
    calls = jaxops.explain(case.contenders[0].fn, *copies[0])
    return report.Result(
        case.label,
        "+".join(dict.fromkeys(call.implementation for call in calls)),
        (case.bytes_read + case.bytes_written) // case.steps,
        limit,
        {name: time / case.steps for name, time in seconds.items()},
    )


def _is_far_behind(seconds: float, best_seconds: float) -> bool:
    """Whether one call shows that a spelling is not worth timing repeatedly."""
    return seconds > _LONG_CALL_SECONDS and seconds > 2 * best_seconds


def _time(
    contender: Contender, copies: Sequence[Sequence[Any]], repeats: int = 0, wall: bool = False
) -> float:
    arguments = (contender.fn, copies, repeats or _REPEATS.value, contender.wait)
    if wall or not on_gpu():
        return timer.wall_time(*arguments)
    return sum(seconds for _, seconds in timer.kernel_times(*arguments))


@jax.jit
def _relative_error(actual: Any, expected: jax.Array) -> jax.Array:
    actual, expected = jnp.asarray(actual, jnp.float32), expected.astype(jnp.float32)
    return jnp.linalg.norm(actual - expected) / (jnp.linalg.norm(expected) + 1e-30)


def _arrays(result: Any) -> list[Any]:
    leaves = jax.tree.leaves(result, is_leaf=lambda leaf: isinstance(leaf, jaxops.Quantized))
    return [leaf.dequantize() if isinstance(leaf, jaxops.Quantized) else leaf for leaf in leaves]


def _check(case: Case, contender: Contender, arguments: Sequence[Any], expected: Any) -> float:
    """Catches a contender that computes something else, and returns the seconds of a warm call.

    The tests check the error bounds.
    """
    result = contender.fn(*arguments)
    contender.wait(result)
    pairs = zip(_arrays(contender.to_jax(result)), _arrays(expected), strict=True)
    for actual, truth in pairs:
        if not (error := _relative_error(actual, truth)) < 0.05:
            raise AssertionError(f"{contender.name} is off by {error:.3g} on {case.label}")
    return timeit.timeit(lambda: contender.wait(contender.fn(*arguments)), number=1)


@dataclasses.dataclass(frozen=True)
class _Ceilings:
    """The seconds of an empty launch, and of each byte copied and each byte read."""

    launch: float
    per_byte_copied: float
    per_byte_read: Callable[[], float]
    """On a CPU, each call measures it again."""

    def limit(self, bytes_read: int, bytes_written: int) -> float:
        """The time of a plain copy of the bytes written, and a plain read of the other bytes."""
        only_read = max(0, bytes_read - bytes_written)
        return self.launch + bytes_written * self.per_byte_copied + only_read * self.per_byte_read()


@functools.cache
def _ceilings() -> _Ceilings:
    size = 2**31 if on_gpu() else 2**28
    large = jax.random.normal(jax.random.key(0), (size // 2**14, 2**12), jnp.float32)
    copy = Contender("copy", jax.jit(jnp.negative))
    launch = _time(copy, [(large[0, :1],)])
    # On a CPU, a result of the full size may be fresh memory, and page faults would be timed.
    pieces = [(piece,) for piece in jnp.split(large, 1 if on_gpu() else 32)]
    per_byte_copied = (_time(copy, pieces) - launch) * len(pieces) / size

    def read(reader: Contender, repeats: int = 0) -> float:
        return (_time(reader, [reader.prepare(large)], repeats) - launch) / size

    xla_sum = Contender("read", jax.jit(lambda array: array.sum(1)))
    if on_gpu():
        per_byte_read = read(xla_sum)
        return _Ceilings(launch, per_byte_copied, lambda: per_byte_read)
    # BLAS reads up to twice as fast as XLA's sum does.
    blas = with_numpy(lambda array: array @ np.ones(array.shape[1], array.dtype))
    fastest = min(xla_sum, blas, key=read)
    return _Ceilings(launch, per_byte_copied, lambda: read(fastest, _READ_REPEATS))
