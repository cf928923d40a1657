"""Draws random calls of gemv and the norms, and prints the ten furthest behind plain JAX.

python -m benchmarks.cliffs --count=200 --seed=1
python -m benchmarks.cliffs --seed=1 --calls=17,140

Compiling takes most of the time, so several processes share the calls. When all have compiled
theirs, they take turns to time them.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tqdm
from absl import app, flags

import jaxops
from benchmarks import random_calls, report, timer
from benchmarks.cases import Case, Contender
from jaxops import _timing

_SEED = flags.DEFINE_integer("seed", 0, "Another seed draws other calls.")
_COUNT = flags.DEFINE_integer("count", 200, "How many calls to draw.", lower_bound=1)
_CALLS = flags.DEFINE_list("calls", None, "Only the calls with these numbers.")
_DIGITS = flags.DEFINE_float(
    "digits", None, "Arrays have up to 10^digits elements: 8 on a GPU, else 7.", lower_bound=5
)
_JOBS = flags.DEFINE_integer("jobs", min(16, os.cpu_count() or 1), "Processes.", lower_bound=1)
_JSON = flags.DEFINE_string("json", None, "A file for all the results.")

_REPEATS = 5
# A CPU's speed drifts, so there the contenders take turns. Short calls vary most, and get as many
# rounds as fit in the time.
_FEWEST_CPU_ROUNDS, _MOST_CPU_ROUNDS, _CPU_SECONDS = 3, 100, 0.5
# A spelling that always took this many times as long as the fastest gets no more rounds.
_HOPELESS = 2
_WORST = 10
_NEGLIGIBLE_MICROSECONDS = 0.3
_LARGEST_DIFFERENCE = 0.1

type Row = dict[str, Any]

# In a worker, the calls that it has compiled, by number.
_compiled: dict[int, tuple[Case, list[Contender], Row]] = {}


def _start_worker() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _timing.keep_freed_memory()


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _device() -> str:
    return str(jax.local_devices()[0].device_kind)


def _compile(seed: int, digits: float | None, number: int) -> None:
    """Also checks that the contenders agree. The tests check the error bounds."""
    most_elements = 10 ** (digits or (8 if _on_gpu() else 7))
    case = random_calls.draw(seed, number, most_elements, _on_gpu())
    ours, *peers = case.contenders
    with random_calls.precision(case.label):
        arguments = case.make_arguments(jax.random.key(0))
        result, usable = ours.fn(*arguments), [ours]
        for peer in peers:
            # XLA lacks some spellings for some dtypes.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                difference = _difference(result, peer.fn(*peer.prepare(*arguments)))
                if not difference < _LARGEST_DIFFERENCE:
                    raise AssertionError(f"Results differ by {difference:.3g} on {case.label}")
                usable.append(peer)
        served = dict.fromkeys(each.implementation for each in jaxops.explain(ours.fn, *arguments))
    row = {"call": number, **case.label, "implementation": "+".join(served)}
    _compiled[number] = case, usable, row


@jax.jit
def _difference(ours: Any, theirs: Any) -> jax.Array:
    def arrays(result: Any) -> Iterator[jax.Array]:
        for leaf in jax.tree.leaves(result, lambda each: isinstance(each, jaxops.Quantized)):
            yield leaf.astype(jnp.complex64 if jnp.iscomplexobj(leaf) else jnp.float32)

    pairs = zip(arrays(ours), arrays(theirs), strict=True)
    return jnp.stack([jnp.abs(a - b).mean() / jnp.abs(b).mean() for a, b in pairs]).max()


def _seconds(contender: Contender, copies: Sequence[Sequence[Any]]) -> float:
    prepared = jax.block_until_ready([contender.prepare(*each) for each in copies])
    if not _on_gpu():
        return timer.wall_time(contender.fn, prepared, _REPEATS)
    return sum(seconds for _, seconds in timer.kernel_times(contender.fn, prepared, _REPEATS))


def _race(
    ours: Contender, peers: Sequence[Contender], copies: Sequence[Sequence[Any]]
) -> tuple[float, float]:
    """Our median round, and the fastest peer's. The best round would favour the side with more."""
    own: list[float] = []
    theirs: list[tuple[Contender, list[float]]] = [(peer, []) for peer in peers]
    deadline = time.perf_counter() + _CPU_SECONDS
    for done in range(1 if _on_gpu() else _MOST_CPU_ROUNDS):
        if done >= _FEWEST_CPU_ROUNDS and time.perf_counter() > deadline:
            break
        for contender, rounds in [(ours, own), *theirs]:
            rounds.append(_seconds(contender, copies))
        fastest = min(statistics.median(rounds) for _, rounds in theirs)
        theirs = [(peer, rounds) for peer, rounds in theirs if min(rounds) <= _HOPELESS * fastest]
    return statistics.median(own), fastest


def _time(number: int) -> Row:
    case, (ours, *peers), row = _compiled.pop(number)
    with random_calls.precision(case.label):
        count = _timing.copies_for_cold_cache(case.bytes_read, _REPEATS)
        copies = [case.make_arguments(jax.random.key(seed)) for seed in range(count)]
        own, theirs = _race(ours, peers, copies)
    times = {"jaxops us": own * 1e6, "xla us": theirs * 1e6}
    return row | {name: round(value, 2) for name, value in times.items()}


def _measure(numbers: Sequence[int]) -> tuple[list[Row], str]:
    """A worker keeps what it has compiled, so each is a pool of its own."""
    context, waiting = multiprocessing.get_context("spawn"), iter(numbers)
    compile_call = functools.partial(_compile, _SEED.value, _DIGITS.value)
    progress = tqdm.tqdm(total=2 * len(numbers), leave=False, disable=None)

    def feed(worker: concurrent.futures.Executor) -> list[int]:
        own = []
        for number in waiting:
            worker.submit(compile_call, number).result()
            own.append(number)
            progress.update()
        return own

    with progress, contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context, _start_worker))
            for _ in range(min(_JOBS.value, len(numbers)))
        ]
        with concurrent.futures.ThreadPoolExecutor(len(workers)) as feeders:
            shares = list(feeders.map(feed, workers))
        rows = []
        for worker, own in zip(workers, shares, strict=True):
            for row in worker.map(_time, own):
                rows.append(row | {"x xla": round(row["xla us"] / row["jaxops us"], 2)})
                progress.update()
        return rows, workers[0].submit(_device).result()


def _lag(row: Row) -> float:
    """Our time over plain JAX's, less one. A difference too small to matter counts as none."""
    excess = row["jaxops us"] - row["xla us"]
    return 0.0 if 0 < excess <= _NEGLIGIBLE_MICROSECONDS else float(excess / row["xla us"])


def main(_: list[str]) -> None:
    rows, device = _measure(list(map(int, _CALLS.value or range(_COUNT.value))))
    rows.sort(key=_lag, reverse=True)
    report.save(rows, device, _JSON.value)
    report.print_table(rows[:_WORST], device)
    slightly, far = (sum(_lag(row) > limit for row in rows) for limit in (0.05, 0.15))
    print(
        f"\nOf {len(rows)} calls, {slightly} are more than 5% behind plain JAX, and {far} more "
        f"than 15%. A lag of up to {_NEGLIGIBLE_MICROSECONDS} us does not count."
    )


if __name__ == "__main__":
    app.run(main)
