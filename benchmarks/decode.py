"""Times a step of greedy decoding, with a real model's shapes and random weights.

python -m benchmarks.decode --model=llama-3-8b --weights=bf16,fp8,int4 --modes=unrolled,scan
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

from benchmarks import runner
from benchmarks.cases import Case, bytes_of, with_jax
from examples import llama


class _Model(NamedTuple):
    config: llama.Config
    mlp_size: int
    vocabulary: int


_MODELS = {
    "llama-3-8b": _Model(llama.Config(32, 32, 8, 4096, 1e-5, 5e5), 14336, 128256),
    "smollm2-135m": _Model(llama.Config(30, 9, 3, 576, 1e-5, 1e5), 1536, 49152),
}
_MODEL = flags.DEFINE_enum("model", "llama-3-8b", list(_MODELS), "Whose shapes to take.")
_WEIGHTS = flags.DEFINE_list("weights", ["bf16", "fp8", "int4"], f"Any of {list(llama.FORMATS)}.")
flags.register_validator(
    _WEIGHTS, lambda names: set(names) <= set(llama.FORMATS), f"Use any of {list(llama.FORMATS)}."
)
_MODES = flags.DEFINE_list("modes", ["unrolled", "scan"], "Any of unrolled and scan.")
_LAYERS = flags.DEFINE_integer("layers", None, "The default is the model's.", lower_bound=2)
_UNROLL = flags.DEFINE_integer("unroll", 1, "The layers in one step of the scan.", lower_bound=1)
_TOKENS = flags.DEFINE_integer("tokens", 128, "The length of the text.", lower_bound=2)


def _arguments(sizes: _Model, weights: str, stacked: bool, key: jax.Array) -> list[Any]:
    config, width = sizes.config, sizes.config.hidden_size
    key_size = width // config.num_attention_heads * config.num_key_value_heads
    shapes = {
        "qkv": (width + 2 * key_size, width),
        "out": (width, width),
        "gate_up": (2 * sizes.mlp_size, width),
        "down": (width, sizes.mlp_size),
    }
    gain = jnp.ones(width, jnp.bfloat16)

    def matrix(key: jax.Array, shape: tuple[int, int]) -> Any:
        return llama.store(jax.random.uniform(key, shape, minval=-1) * shape[1] ** -0.5, weights)

    def layer(key: jax.Array) -> dict[str, Any]:
        matrices = {name: matrix(key, shape) for name, shape in shapes.items()}
        return matrices | {"attention_norm": gain, "mlp_norm": gain}

    layers = jax.lax.map(layer, jax.random.split(key, config.num_hidden_layers))
    if not stacked:
        layers = [
            jax.tree.map(lambda stack, at=at: stack[at], layers)
            for at in range(config.num_hidden_layers)
        ]
    model = {
        # A step reads one row, and with only one, the contenders cannot drift apart.
        "embedding": jax.random.normal(key, (1, width)),
        "layers": layers,
        "norm": gain,
        "head": matrix(key, (sizes.vocabulary, width)),
    }
    return [model, jnp.full(_TOKENS.value, -1).at[0].set(0)]


def _decode(config: llama.Config, ops: llama.Ops, model: Any, tokens: jax.Array) -> jax.Array:
    return llama.generate(config, ops, model, tokens)[1]


def cases() -> Iterator[Case]:
    sizes, steps = _MODELS[_MODEL.value], _TOKENS.value - 1
    layers = _LAYERS.value or sizes.config.num_hidden_layers
    config = sizes.config._replace(num_hidden_layers=layers, scan_unroll=_UNROLL.value)
    sizes = sizes._replace(config=config)
    for weights, mode in itertools.product(_WEIGHTS.value, _MODES.value):
        make_arguments = functools.partial(_arguments, sizes, weights, mode == "scan")
        model = jax.eval_shape(make_arguments, jax.random.key(0))[0]
        named = [("jaxops", llama.JAXOPS), *(("xla", ops) for ops in llama.plain_ops(model))]
        yield Case(
            {"weights": weights, "mode": mode},
            make_arguments,
            steps * bytes_of(model),
            0,
            [with_jax(name, functools.partial(_decode, config, ops)) for name, ops in named],
            steps,
            is_program=True,
        )


if __name__ == "__main__":
    runner.main(cases)
