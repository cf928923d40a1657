"""Times the example Llama, converted and fused or in plain JAX, with a real model's shapes.

    python -m benchmarks.decode --model=llama-3-8b --weights=bf16,fp8,int4 --batches=1,8
    python -m benchmarks.decode --model=smollm2-135m --passes=decode,prefill --llama_bench=PATH

As in llama-bench, the weights and the tokens are random, and a text starts with an empty cache.
It needs the `benchmarks` and `flax` extras.
"""

import dataclasses
import functools
import itertools
import pathlib
import shutil
import statistics
import tempfile
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from absl import app, flags, logging
from jax import lax

import jaxops.nnx
from benchmarks import llama_cpp, plain_llama, report
from examples import formats, llama
from jaxops import _peers, _timing


def _rope(head_dim: int) -> tuple[float, ...]:
    return tuple(np.geomspace(1, 1e-5, head_dim // 2).tolist())


_MODELS = {
    "llama-3-8b": llama.Config(128256, 4096, 14336, 32, 32, 8, 128, _rope(128)),
    "llama-3.2-1b": llama.Config(
        128256, 2048, 8192, 16, 32, 8, 64, _rope(64), tie_word_embeddings=True
    ),
    "smollm2-135m": llama.Config(
        49152, 576, 1536, 30, 9, 3, 64, _rope(64), tie_word_embeddings=True
    ),
}


def _define_choices(name: str, default: list[str], choices: list[str]) -> Any:
    holder = flags.DEFINE_list(name, default, f"Any of {choices}.")
    flags.register_validator(holder, lambda given: set(given) <= set(choices), f"use {choices}")
    return holder


_MODEL = flags.DEFINE_enum("model", "llama-3-8b", list(_MODELS), "Whose shapes to take.")
_WEIGHTS = _define_choices("weights", ["bf16", "fp8", "int4"], list(formats.RECIPES))
_PASSES = _define_choices("passes", ["decode"], ["decode", "prefill"])
_MODES = _define_choices("modes", ["unrolled"], ["unrolled", "scan"])
_PEERS = _define_choices("peers", ["xla"], ["xla", "none"])
_BATCHES = flags.DEFINE_list("batches", ["1"], "Numbers of sequences.")
flags.register_validator(
    _BATCHES, lambda given: all(n.isdecimal() and int(n) for n in given), "use positive integers"
)
_LAYERS = flags.DEFINE_integer("layers", None, "The default is the model's.", lower_bound=1)
_UNROLL = flags.DEFINE_integer("unroll", 1, "The layers in one step of the scan.", lower_bound=1)
_TOKENS = flags.DEFINE_integer("tokens", 128, "The length of each text.", lower_bound=2)
_REPEATS = flags.DEFINE_integer("repeats", 5, "Timed texts for each median.", lower_bound=1)
_LLAMA_BENCH = flags.DEFINE_string(
    "llama_bench", None, "llama.cpp's llama-bench, to time too on a CPU with one sequence."
)
flags.register_validator(
    _LLAMA_BENCH, lambda path: path is None or bool(shutil.which(path)), "name a program"
)
_JSON = flags.DEFINE_string("json", None, "A file for the results as JSON.")
_CSV = flags.DEFINE_string("csv", None, "A file for the results as CSV.")

# Plain JAX's spellings race on a part of the model, since each takes seconds to compile.
_TRIAL_LAYERS, _TRIAL_STEPS = 3, 8


class _Case(NamedTuple):
    weights: str
    pass_name: str
    batch: int
    mode: str


def _random_tensors(config: llama.Config) -> dict[str, jax.Array]:
    def draw(seed: int, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 1:
            return jnp.ones(shape, config.dtype)
        uniform = jax.random.uniform(jax.random.key(seed), shape, minval=-1)
        return (uniform * shape[1] ** -0.5).astype(config.dtype)

    shapes = llama.tensor_shapes(config)
    return {name: draw(seed, shape) for seed, (name, shape) in enumerate(shapes.items())}


def _decode(model: llama.Llama, tokens: jax.Array) -> Any:
    def step(cache: Any, position: jax.Array) -> Any:
        # Otherwise XLA widens plain JAX's weights ahead of the loop, which then reads more bytes.
        unhoisted, position = lax.optimization_barrier((model, position))
        states, cache = unhoisted(tokens[:, position, None], cache, position)
        return cache, _summary(unhoisted.logits(states))

    return lax.scan(step, model.empty_cache(*tokens.shape), jnp.arange(tokens.shape[1]))[1]


def _prefill(model: llama.Llama, tokens: jax.Array) -> Any:
    states, cache = model(tokens, model.empty_cache(*tokens.shape))
    return *_summary(model.logits(states[:, -1:])), cache


def _summary(logits: jax.Array) -> Any:
    """Some logits, by which the contenders are compared, and the largest, so that none is skipped.

    No token is picked, as llama-bench picks none.
    """
    return logits[..., :256], logits.max(-1)


def _program(case: _Case, model: llama.Llama, tokens: jax.Array, fuse: bool = False) -> Any:
    if case.mode == "scan":
        model.stack_layers(_UNROLL.value)
    fn = _prefill if case.pass_name == "prefill" else _decode
    fn = jaxops.fuse(fn) if fuse else fn
    # The model is flattened once, so that no call's time has that in it.
    leaves, structure = jax.tree.flatten(model)
    run = jax.jit(lambda leaves, tokens: fn(structure.unflatten(leaves), tokens))
    return lambda: jax.block_until_ready(run(leaves, tokens))[0]


def _plain_program(
    case: _Case, config: llama.Config, tensors: dict[str, jax.Array], tokens: jax.Array
) -> Callable[[], jax.Array]:
    recipe, is_prefill = formats.RECIPES[case.weights], case.pass_name == "prefill"
    layers = min(_TRIAL_LAYERS, config.num_hidden_layers)
    vocabulary = config.vocab_size * layers // config.num_hidden_layers
    part = dataclasses.replace(config, num_hidden_layers=layers, vocab_size=vocabulary)
    part_model = llama.load(part, _random_tensors(part))
    part_tokens = (tokens if is_prefill else tokens[:, :_TRIAL_STEPS]) % vocabulary

    def trial(spelling: Any) -> float:
        model = plain_llama.respell(part_model, recipe, spelling)
        return _timing.median_seconds(_program(case, model, part_tokens), 3)

    spellings = _peers.gemv_spellings(
        quantized=recipe is not None,
        vectors=tokens.size if is_prefill else case.batch,
        for_cpu=jax.default_backend() == "cpu",
    )
    model = plain_llama.respell(llama.load(config, tensors), recipe, min(spellings, key=trial))
    return _program(case, model, tokens)


def _measure(case: _Case, folder: pathlib.Path) -> dict[str, Any]:
    config = _MODELS[_MODEL.value]
    config = dataclasses.replace(
        config,
        num_hidden_layers=_LAYERS.value or config.num_hidden_layers,
        dtype=formats.float_dtype(case.weights),
    )
    tensors, shape = _random_tensors(config), (case.batch, _TOKENS.value)
    tokens = jax.random.randint(jax.random.key(0), shape, 0, config.vocab_size)
    model = jaxops.nnx.convert(llama.load(config, tensors), formats.RECIPES[case.weights])
    programs = {"jaxops": _program(case, model, tokens, fuse=True)}
    if "xla" in _PEERS.value:
        programs["xla"] = _plain_program(case, config, tensors, tokens)
    logits = np.array([program() for program in programs.values()], float)
    if not (error := np.linalg.norm(logits - logits[-1]) / np.linalg.norm(logits[-1])) < 0.05:
        raise AssertionError(f"jaxops and plain JAX differ by {error:.3g} on {case}")
    timers: dict[str, Callable[[], float]] = {
        name: functools.partial(timeit.timeit, each, number=1) for name, each in programs.items()
    }
    if _LLAMA_BENCH.value and case.batch == 1:
        path, is_prefill = folder / "model.gguf", case.pass_name == "prefill"
        llama_cpp.write(path, config, tensors, case.weights)
        timers["llama.cpp"] = functools.partial(
            llama_cpp.seconds, _LLAMA_BENCH.value, path, _TOKENS.value, is_prefill
        )
    # A shared machine's speed drifts, so the contenders take turns.
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_REPEATS.value)]
    return _row(case, {name: statistics.median(each[name] for each in rounds) for name in timers})


def _row(case: _Case, seconds: dict[str, float]) -> dict[str, Any]:
    steps = 1 if case.pass_name == "prefill" else _TOKENS.value
    row = dict(zip(("weights", "pass", "batch", "mode"), case, strict=True))
    row["ms a step"] = round(1e3 * seconds["jaxops"] / steps, 3)
    for name, time in seconds.items():
        row[f"{name} tokens/s"] = round(case.batch * _TOKENS.value / time, 1)
        if name != "jaxops":
            row[f"x {name}"] = round(time / seconds["jaxops"], 2)
    return row


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    _timing.keep_freed_memory()
    if _LLAMA_BENCH.value and jax.default_backend() != "cpu":
        raise app.UsageError("--llama_bench is timed on the CPU; set JAX_PLATFORMS=cpu.")
    settings = _WEIGHTS.value, _PASSES.value, map(int, _BATCHES.value), _MODES.value
    cases = [_Case(*each) for each in itertools.product(*settings)]
    with tempfile.TemporaryDirectory() as folder:
        progress = tqdm.tqdm(cases, unit="case", leave=False, disable=None)
        rows = [_measure(case, pathlib.Path(folder)) for case in progress]
    device = jax.local_devices()[0].device_kind
    report.print_table(rows, device)
    report.save(rows, device, _JSON.value, _CSV.value)


if __name__ == "__main__":
    app.run(main)
