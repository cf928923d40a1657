"""Decodes greedily with a small Llama, on jaxops and on plain JAX.

python examples/decode.py --prompt "The capital of France is" --weights bf16 --tokens 32

`--model` takes a quantised checkpoint too, such as the one that write_w4a16.py writes. Its
quantised matrices stay as they are, and `--weights` applies to the others.
"""

import functools
from typing import Any

import checkpoint
import jax
import jax.numpy as jnp
import llama
import numpy as np
from absl import app, flags, logging

from jaxops import _timing

_PROMPT = flags.DEFINE_string(
    "prompt", "The three largest planets of the solar system are", "The text to continue."
)
_WEIGHTS = flags.DEFINE_enum("weights", "bf16", list(llama.FORMATS), "How matrices are stored.")
_TOKENS = flags.DEFINE_integer("tokens", 32, "How many tokens to add.", lower_bound=1)
_SCAN = flags.DEFINE_bool("scan", False, "Scans over stacked layers, which compiles faster.")


def decode(config: llama.Config, ops: llama.Ops, model: Any, prompt: list[int]) -> Any:
    """Returns what `llama.generate` does, and the tokens a second, those of the prompt included."""
    tokens = jnp.array(prompt + [-1] * _TOKENS.value)
    program = jax.jit(functools.partial(llama.generate, config, ops)).lower(model, tokens).compile()
    results = []
    seconds = _timing.median_seconds(
        lambda: results.append(jax.device_get(program(model, tokens))), 1
    )
    decoded, log_chances = results[-1]
    return decoded.tolist(), log_chances, len(decoded) / seconds


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    _timing.keep_freed_memory()
    settings, tensors, tokenizer = checkpoint.read(checkpoint.MODEL.value)
    prompt = list(tokenizer.encode(_PROMPT.value).ids)
    if not prompt:
        raise app.UsageError("--prompt is empty.")
    config, model = llama.load(settings, tensors, _WEIGHTS.value, _SCAN.value)
    del tensors
    tokens, log_chances, rate = decode(config, llama.JAXOPS, model, prompt)
    print(tokenizer.decode(prompt[:1] + tokens), end="\n\n")
    if len(prompt) > 1:
        print(f"perplexity of the prompt: {np.exp(-log_chances[: len(prompt) - 1].mean()):.3f}")
    print(f"jaxops:    {rate:.1f} tokens/s", flush=True)
    plain_rate = max(decode(config, ops, model, prompt)[2] for ops in llama.plain_ops(model))
    print(f"plain JAX: {plain_rate:.1f} tokens/s")


if __name__ == "__main__":
    app.run(main)
