"""Measures what each format of weights costs a small Llama in perplexity.

    python -m benchmarks.perplexity --checkpoints=FOLDER

alice.txt is the first two chapters of Lewis Carroll's "Alice's Adventures in Wonderland" (1865),
which is in the public domain. It is Project Gutenberg's text as the Canterbury Corpus has it
(alice29.txt), with each paragraph on one line and without the rows of asterisks.
"""

import functools
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxops
from examples import checkpoint, llama

_WEIGHTS = flags.DEFINE_list("weights", list(llama.FORMATS), "The formats to quantise --model to.")
_CHECKPOINTS = flags.DEFINE_list("checkpoints", [], "Folders of quantised models to measure too.")
_TEXT = flags.DEFINE_string("text", str(pathlib.Path(__file__).with_name("alice.txt")), "A file.")
_CONTEXT = flags.DEFINE_integer("context", 1024, "The predictions in a window.", lower_bound=1)
_WINDOWS = flags.DEFINE_integer("windows", 4, "How many windows of the text.", lower_bound=1)


@functools.partial(jax.jit, static_argnums=0)
def _layer(config: llama.Config, weights: Any, stream: jax.Array) -> jax.Array:
    """A decoder layer on all positions at once, which is far quicker than a token at a time."""
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    length, depth = len(stream), config.hidden_size // heads
    angles = np.arange(length)[:, None, None] * config.rope_theta ** -np.arange(0, 1, 2 / depth)
    turn = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def project(name: str, x: jax.Array) -> jax.Array:
        return llama.apply(llama.JAXOPS, weights[name], x)

    x = jaxops.rms_norm(stream, weights["attention_norm"], eps=config.rms_norm_eps)
    rotated, values = jnp.split(project("qkv", x).reshape(length, -1, depth), [heads + groups], 1)
    queries, keys = jnp.split(llama.rotate(rotated, turn), [heads], 1)
    with jax.default_matmul_precision("highest"):
        x = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
    x = project("out", x.reshape(length, -1))
    x, stream = jaxops.add_rms_norm(x, stream, weights["mlp_norm"], eps=config.rms_norm_eps)
    gate, up = jnp.split(project("gate_up", x), 2, -1)
    return stream + project("down", jax.nn.silu(gate) * up)


@jax.jit
def _score(head: Any, x: jax.Array, tokens: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jaxops.gemv(head, x))[jnp.arange(len(tokens)), tokens]


def log_chances(config: llama.Config, model: Any, heads: list[Any], tokens: Any) -> np.ndarray:
    """For each of `heads`, the log-probability of each token but the first."""
    stream = model["embedding"][tokens[:-1]]
    for weights in model["layers"]:
        stream = _layer(config, weights, stream)
    x = jaxops.rms_norm(stream, model["norm"], eps=config.rms_norm_eps)
    return np.array([_score(head, x, tokens[1:]) for head in heads], float)


def _row(name: str, source: str, weights: str) -> str:
    settings, tensors, tokenizer = checkpoint.read(source)
    tokens = np.array(tokenizer.encode(pathlib.Path(_TEXT.value).read_text("utf-8")).ids)
    context, total = _CONTEXT.value, _CONTEXT.value * _WINDOWS.value
    if len(tokens) <= total:
        raise app.UsageError(f"The text has {len(tokens)} tokens, and needs {total + 1}.")
    config, model = llama.load(settings, tensors, weights, stacked=False)
    heads = [tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]), model["head"]]
    windows = [tokens[start : start + context + 1] for start in range(0, total, context)]
    means = np.mean([log_chances(config, model, heads, window) for window in windows], (0, 2))
    arrays = jax.tree.leaves(model["layers"], lambda node: isinstance(node, jaxops.Quantized))
    matrices = [array for array in arrays if array.ndim == 2]
    bits = 8 * sum(each.nbytes for each in matrices) / sum(np.prod(m.shape) for m in matrices)
    return f"| {name} | {bits:.2f} | {np.exp(-means[0]):.2f} | {np.exp(-means[1]):.2f} |"


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if unknown := set(_WEIGHTS.value) - set(llama.FORMATS):
        raise app.UsageError(f"--weights has {sorted(unknown)}; use any of {list(llama.FORMATS)}.")
    print("| Weights | Bits a weight | Perplexity | With the head in it too |\n|---|---|---|---|")
    for weights in _WEIGHTS.value:
        print(_row(weights, checkpoint.MODEL.value, weights), flush=True)
    for folder in _CHECKPOINTS.value:
        print(_row(folder, folder, "bf16"), flush=True)


if __name__ == "__main__":
    app.run(main)
