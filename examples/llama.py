"""An ordinary Llama in Flax NNX. Layers and settings are named as in Hugging Face's checkpoints."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

# A layer's keys and values, each [batch, key-value heads, positions, head_dim].
type Cache = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_frequencies: tuple[float, ...]
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    biased: tuple[str, ...] = ()
    """The projections that have a bias, such as "q_proj"."""
    qk_norm: bool = False
    dtype: Any = jnp.bfloat16
    """Of the activations."""


def _linear(config: Config, name: str, inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    has_bias = name in config.biased
    return nnx.Linear(inputs, outputs, use_bias=has_bias, dtype=config.dtype, rngs=rngs)


def _norm(config: Config, size: int, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(size, epsilon=config.rms_norm_eps, dtype=config.dtype, rngs=rngs)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """The rotary embedding, which pairs each element with the one half a head further."""
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, start: Any) -> jax.Array:
    """Causal attention of `[batch, heads, count, head_dim]` queries, the first at `start`."""
    (batch, groups, length, depth), count = keys.shape, queries.shape[2]
    is_seen = jnp.arange(length) <= start + jnp.arange(count)[:, None]
    # The heads that share keys and values become rows of one product, so nothing is repeated.
    rows = queries.reshape(batch, groups, -1, depth)
    scores = _product(rows, keys, -1, count) * depth**-0.5
    shares = jax.nn.softmax(jnp.where(is_seen, scores.reshape(batch, -1, count, length), -jnp.inf))
    attended = _product(shares.reshape(scores.shape).astype(values.dtype), values, -2, count)
    return attended.reshape(queries.shape).astype(queries.dtype)


def _product(a: jax.Array, b: jax.Array, axis: int, tokens: int) -> jax.Array:
    """The rows of `a` times `b` along its `axis`, in float32."""
    if tokens > 1:
        return jnp.matmul(a, jnp.swapaxes(b, axis, -2), preferred_element_type=jnp.float32)
    # One token's is so small that a sum costs less. XLA fuses it, but would copy a transposed `b`.
    a, b = a[..., None, :].astype(jnp.float32), b[..., None, :, :].astype(jnp.float32)
    return (jnp.swapaxes(a, axis, -1) * b).sum(axis)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, depth = config.hidden_size, config.head_dim
        self.head_dim = depth
        self.q_proj = _linear(config, "q_proj", width, config.num_attention_heads * depth, rngs)
        self.k_proj = _linear(config, "k_proj", width, config.num_key_value_heads * depth, rngs)
        self.v_proj = _linear(config, "v_proj", width, config.num_key_value_heads * depth, rngs)
        self.o_proj = _linear(config, "o_proj", config.num_attention_heads * depth, width, rngs)
        self.q_norm = _norm(config, depth, rngs) if config.qk_norm else None
        self.k_norm = _norm(config, depth, rngs) if config.qk_norm else None

    def __call__(self, x: jax.Array, cache: Cache, start: Any, rope: Any) -> tuple[Any, Cache]:
        queries, keys, values = (
            project(x).reshape(*x.shape[:2], -1, self.head_dim).swapaxes(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        keys = lax.dynamic_update_slice_in_dim(cache[0], rotate(keys, *rope), start, axis=2)
        values = lax.dynamic_update_slice_in_dim(cache[1], values, start, axis=2)
        attended = attend(rotate(queries, *rope), keys, values, start).swapaxes(1, 2)
        return self.o_proj(attended.reshape(*x.shape[:2], -1)), (keys, values)


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = _linear(config, "gate_proj", width, inner, rngs)
        self.up_proj = _linear(config, "up_proj", width, inner, rngs)
        self.down_proj = _linear(config, "down_proj", inner, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, config.hidden_size, rngs)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = _norm(config, config.hidden_size, rngs)
        self.mlp = MLP(config, rngs)

    def __call__(self, x: jax.Array, cache: Cache, start: Any, rope: Any) -> tuple[Any, Cache]:
        attended, cache = self.self_attn(self.input_layernorm(x), cache, start, rope)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.config = config
        self.embed_tokens = nnx.Embed(vocabulary, width, dtype=config.dtype, rngs=rngs)
        self.layers: Any = nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = _norm(config, width, rngs)
        is_tied = config.tie_word_embeddings
        self.lm_head = None if is_tied else _linear(config, "lm_head", width, vocabulary, rngs)

    def stack_layers(self, unroll: int = 1) -> None:
        """From now on the layers run under `scan`, which compiles faster."""
        self.layers = jax.tree.map(lambda *each: jnp.stack(each), *self.layers)
        self.unroll = unroll

    def empty_cache(self, batch: int, length: int) -> Any:
        config = self.config
        zeros = jnp.zeros(
            (batch, config.num_key_value_heads, length, config.head_dim), config.dtype
        )
        if isinstance(self.layers, nnx.List):
            return [(zeros, zeros)] * config.num_hidden_layers
        return (jnp.broadcast_to(zeros, (config.num_hidden_layers, *zeros.shape)),) * 2

    def __call__(self, tokens: jax.Array, cache: Any, start: Any = 0) -> tuple[jax.Array, Any]:
        """Runs `[batch, count]` tokens from position `start`. Gives their states, and the cache."""
        # With a table for all positions, XLA cannot compute the sines again in every layer.
        length = jax.tree.leaves(cache)[0].shape[-2]
        angles = np.outer(np.arange(length), self.config.rope_frequencies)
        table = np.float32([np.cos(angles), np.sin(angles)])
        rope = lax.dynamic_slice_in_dim(table, start, tokens.shape[1], axis=1)

        def run(x: jax.Array, layer_and_cache: tuple[Layer, Cache]) -> tuple[jax.Array, Cache]:
            layer, layer_cache = layer_and_cache
            return layer(x, layer_cache, start, rope)

        x = self.embed_tokens(tokens)
        if isinstance(self.layers, nnx.List):
            cache = list(cache)
            for number, layer in enumerate(self.layers):
                x, cache[number] = run(x, (layer, cache[number]))
        else:
            x, cache = lax.scan(run, x, (self.layers, cache), unroll=self.unroll)
        return self.norm(x), cache

    def logits(self, states: jax.Array) -> jax.Array:
        return self.lm_head(states) if self.lm_head else self.embed_tokens.attend(states)


def generate(model: Llama, prompts: jax.Array, count: int) -> jax.Array:
    """The `[batch, count]` most likely tokens after `[batch, length]` prompts, one by one."""
    batch, length = prompts.shape

    def advance(tokens: jax.Array, cache: Any, start: Any) -> tuple[jax.Array, Any]:
        states, cache = model(tokens, cache, start)
        return model.logits(states[:, -1:]).argmax(-1), cache

    def step(carry: Any, position: jax.Array) -> Any:
        token, cache = carry
        token, cache = advance(token, cache, position)
        return (token, cache), token[:, 0]

    first, cache = advance(prompts, model.empty_cache(batch, length + count), 0)
    _, rest = lax.scan(step, (first, cache), length + jnp.arange(count - 1))
    return jnp.concatenate([first, rest.T], 1)


def log_chances(model: Llama, tokens: jax.Array) -> jax.Array:
    """The log-probability of each of `[batch, length]` tokens but the first."""
    states, _ = model(tokens[:, :-1], model.empty_cache(len(tokens), tokens.shape[1] - 1))
    of_all = jax.nn.log_softmax(model.logits(states).astype(jnp.float32))
    return jnp.take_along_axis(of_all, tokens[:, 1:, None], -1)[..., 0]


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """What a checkpoint of this model holds."""
    variables = _variables(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
    return {name: each.shape[:: -1 if is_kernel else 1] for name, each, is_kernel in variables}


def load(config: Config, tensors: Mapping[str, Any]) -> Llama:
    """The model with a checkpoint's tensors, which keep their dtypes."""
    for name, shape in tensor_shapes(config).items():
        if name not in tensors or tensors[name].shape != shape:
            raise ValueError(f"The settings call for a tensor {name} of shape {shape}.")
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    for name, variable, is_kernel in _variables(model):
        variable.set_value(tensors[name].mT if is_kernel else tensors[name])
    return model


def _variables(model: Llama) -> list[tuple[str, nnx.Variable, bool]]:
    """Each one's name in a checkpoint, itself, and whether it is stored transposed there."""
    found = []
    for (*layer, kind), variable in nnx.to_flat_state(nnx.state(model)):
        prefix = [] if layer == ["lm_head"] else ["model"]
        name = ".".join(map(str, [*prefix, *layer, "bias" if kind == "bias" else "weight"]))
        found.append((name, variable, kind == "kernel"))
    return found
