"""Decodes greedily with the Llama of llama.py, converted to jaxops and as it was.

python examples/decode.py --prompt "The capital of France is" --weights int8 --tokens 32

It needs the `examples` and `flax` extras. `--model` takes a quantised checkpoint too, such as the
one that write_w4a16.py writes. Its quantised matrices stay as they are, and `--weights` applies to
the others.
"""

import functools
from collections.abc import Callable
from typing import Any

import checkpoint
import formats
import jax
import jax.numpy as jnp
import llama
from absl import app, flags, logging
from flax import nnx

import jaxops.nnx
from jaxops import _timing

_PROMPT = flags.DEFINE_string(
    "prompt", "The three largest planets of the solar system are", "The text to continue."
)
_WEIGHTS = flags.DEFINE_enum("weights", "bf16", list(formats.RECIPES), "How matrices are stored.")
_TOKENS = flags.DEFINE_integer("tokens", 32, "How many tokens to add.", lower_bound=1)
_SCAN = flags.DEFINE_bool("scan", False, "Scans over stacked layers, which compiles faster.")


def load(config: llama.Config, tensors: dict[str, Any]) -> llama.Llama:
    try:
        model = llama.load(config, tensors)
    except ValueError as error:
        raise app.UsageError(str(error)) from None
    if _SCAN.value:
        model.stack_layers()
    return model


def print_rate(name: str, generate: Callable[[], jax.Array]) -> None:
    seconds = _timing.median_seconds(lambda: generate().block_until_ready(), 1)
    print(f"{name + ':':<12}{_TOKENS.value / seconds:.1f} tokens/s", flush=True)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    _timing.keep_freed_memory()
    settings, tensors, tokenizer = checkpoint.read(checkpoint.MODEL.value)
    prompt = list(tokenizer.encode(_PROMPT.value).ids)
    if not prompt:
        raise app.UsageError("--prompt is empty.")
    prompts = jnp.array([prompt])
    config = llama.Config(**settings, dtype=formats.float_dtype(_WEIGHTS.value))
    tensors = formats.cast(tensors, _WEIGHTS.value)
    model = load(config, tensors)
    generate = functools.partial(llama.generate, count=_TOKENS.value)

    # These two lines are all that jaxops asks for. `graph=False` makes Flax's calls cheaper.
    model = jaxops.nnx.convert(model, weights=formats.RECIPES[_WEIGHTS.value])
    fast_generate = nnx.jit(jaxops.fuse(generate), graph=False)

    print(tokenizer.decode(prompt + fast_generate(model, prompts)[0].tolist()), end="\n\n")
    if len(prompt) > 1:
        log_chances = nnx.jit(llama.log_chances)(model, prompts)
        print(f"perplexity of the prompt: {jnp.exp(-log_chances.mean()):.3f}")
    print_rate("jaxops", functools.partial(fast_generate, model, prompts))

    # Flax's own layers take only arrays.
    model = load(config, {name: each.astype(config.dtype) for name, each in tensors.items()})
    print_rate("stock Flax", functools.partial(nnx.jit(generate, graph=False), model, prompts))


if __name__ == "__main__":
    app.run(main)
