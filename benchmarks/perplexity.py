"""Measures what each format of weights costs a small Llama in perplexity.

    python -m benchmarks.perplexity --checkpoints=FOLDER

alice.txt is the first two chapters of Lewis Carroll's "Alice's Adventures in Wonderland" (1865),
which is in the public domain. It is Project Gutenberg's text as the Canterbury Corpus has it
(alice29.txt), with each paragraph on one line and without the rows of asterisks.
"""

import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from flax import nnx

import jaxops.nnx
from examples import checkpoint, formats, llama

_WEIGHTS = flags.DEFINE_list("weights", list(formats.RECIPES), "The formats for --model.")
_CHECKPOINTS = flags.DEFINE_list("checkpoints", [], "Folders of quantised models to measure too.")
_TEXT = flags.DEFINE_string("text", str(pathlib.Path(__file__).with_name("alice.txt")), "A file.")
_CONTEXT = flags.DEFINE_integer("context", 1024, "The predictions in a window.", lower_bound=1)
_WINDOWS = flags.DEFINE_integer("windows", 4, "How many windows of the text.", lower_bound=1)


def _perplexity(model: llama.Llama, tokens: np.ndarray) -> float:
    context = _CONTEXT.value
    windows = [tokens[None, at : at + context + 1] for at in range(0, len(tokens) - 1, context)]
    log_chances = jax.jit(llama.log_chances)
    return np.exp(-np.array([log_chances(model, window) for window in windows], float).mean())


def _row(name: str, source: str, weights: str) -> str:
    settings, tensors, tokenizer = checkpoint.read(source)
    tokens = np.array(tokenizer.encode(pathlib.Path(_TEXT.value).read_text("utf-8")).ids)
    needed = _CONTEXT.value * _WINDOWS.value + 1
    if len(tokens) < needed:
        raise app.UsageError(f"The text has {len(tokens)} tokens, and needs {needed}.")
    model = llama.load(llama.Config(**settings, dtype=jnp.float32), formats.cast(tensors, weights))
    recipe = formats.RECIPES[weights]
    model = jaxops.nnx.convert(model, lambda path: recipe if "layers" in path else None)
    kernels: list[Any] = [
        layer.kernel.get_value()
        for _, layer in nnx.iter_modules(model.layers)
        if isinstance(layer, nnx.Linear)
    ]
    matrices = [kernel.matrix for kernel in kernels]
    bits = 8 * sum(each.nbytes for each in matrices) / sum(each.size for each in matrices)
    of_layers = of_all = _perplexity(model, tokens[:needed])
    if recipe:
        of_all = _perplexity(jaxops.nnx.convert(model, recipe), tokens[:needed])
    return f"| {name} | {bits:.2f} | {of_layers:.2f} | {of_all:.2f} |"


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if unknown := set(_WEIGHTS.value) - set(formats.RECIPES):
        raise app.UsageError(f"--weights has {sorted(unknown)}; use {list(formats.RECIPES)}.")
    print("| Weights | Bits a weight | Perplexity | With the embedding and the head |")
    print("|---|---|---|---|")
    for weights in _WEIGHTS.value:
        print(_row(weights, checkpoint.MODEL.value, weights), flush=True)
    for folder in _CHECKPOINTS.value:
        print(_row(folder, folder, "bf16"), flush=True)


if __name__ == "__main__":
    app.run(main)
