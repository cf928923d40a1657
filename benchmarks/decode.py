"""Times a step of greedy decoding, in a run of 127, with Llama-3-8B's shapes and random weights.

python -m benchmarks.decode --weights=bf16,fp8 --modes=unrolled,scan
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

from benchmarks import runner
from benchmarks.cases import Case, bytes_of, with_jax
from examples import llama

_WEIGHTS = flags.DEFINE_list("weights", ["bf16", "fp8"], "Any of bf16, fp8 and f32.")
_MODES = flags.DEFINE_list("modes", ["unrolled", "scan"], "Any of unrolled and scan.")
_LAYERS = flags.DEFINE_integer("layers", 32, "How many layers.", lower_bound=2)
_UNROLL = flags.DEFINE_integer("unroll", 1, "The layers in one step of the scan.", lower_bound=1)
_MATRICES = {
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "gate_up": (28672, 4096),
    "down": (4096, 14336),
}
_VOCABULARY, _CONTEXT = 128256, 128


def _arguments(config: llama.Config, weights: str, stacked: bool, key: jax.Array) -> list[Any]:
    def matrix(key: jax.Array, shape: tuple[int, int]) -> Any:
        return llama.store(jax.random.uniform(key, shape, minval=-1) * shape[1] ** -0.5, weights)

    gain = jnp.ones(config.hidden_size, jnp.bfloat16)

    def layer(key: jax.Array) -> dict[str, Any]:
        matrices = {name: matrix(key, shape) for name, shape in _MATRICES.items()}
        return matrices | {"attention_norm": gain, "mlp_norm": gain}

    layers = jax.lax.map(layer, jax.random.split(key, config.num_hidden_layers))
    if not stacked:
        layers = [
            jax.tree.map(lambda stack, at=at: stack[at], layers)
            for at in range(config.num_hidden_layers)
        ]
    model = {
        "embedding": jax.random.normal(key, (1, config.hidden_size)),
        "layers": layers,
        "norm": gain,
        "head": matrix(key, (_VOCABULARY, config.hidden_size)),
    }
    return [model, jnp.full(_CONTEXT, -1).at[0].set(0)]


def _decode(config: llama.Config, ops: llama.Ops, model: Any, tokens: jax.Array) -> jax.Array:
    return llama.generate(config, ops, model, tokens)[1]


def cases() -> Iterator[Case]:
    config = llama.Config(_LAYERS.value, 32, 8, 4096, 1e-5, 5e5, _UNROLL.value)
    named = [("jaxops", llama.JAXOPS), *(("xla", ops) for ops in llama.PLAIN)]
    for weights, mode in itertools.product(_WEIGHTS.value, _MODES.value):
        make_arguments = functools.partial(_arguments, config, weights, mode == "scan")
        model = jax.eval_shape(make_arguments, jax.random.key(0))[0]
        yield Case(
            {"weights": weights, "mode": mode},
            make_arguments,
            (_CONTEXT - 1) * bytes_of(model),
            0,
            [with_jax(name, functools.partial(_decode, config, ops)) for name, ops in named],
            _CONTEXT - 1,
            is_program=True,
        )


if __name__ == "__main__":
    runner.main(cases)
