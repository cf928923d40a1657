"""One decoding step of a Llama, on jaxops or on plain JAX. Activations are float32."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxops

FP8_BLOCKS = jaxops.Fp8(block=(128, 128))


class Config(NamedTuple):
    """Named as in a checkpoint's config.json."""

    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    rms_norm_eps: float
    rope_theta: float


class Ops(NamedTuple):
    add_norm: Callable[..., tuple[jax.Array, jax.Array]]
    project: Callable[..., jax.Array]


def _plain_add_norm(x: Any, residual: Any, weight: Any, eps: float) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    return total * jax.lax.rsqrt(jnp.mean(total * total) + eps) * weight, total


def _plain_matrix(a: Any, index: Any) -> jax.Array:
    a = a if index is None else a[index]
    return a.dequantize() if isinstance(a, jaxops.Quantized) else a.astype(jnp.float32)


JAXOPS = Ops(jaxops.add_rms_norm, jaxops.gemv)
# Which spelling XLA runs faster depends on the dtype and the device.
PLAIN = (
    Ops(_plain_add_norm, lambda a, x, index=None: _plain_matrix(a, index) @ x),
    Ops(_plain_add_norm, lambda a, x, index=None: jnp.sum(_plain_matrix(a, index) * x, -1)),
)


def store(matrix: Any, weights: str) -> Any:
    if weights == "fp8":
        return jaxops.quantize(matrix, FP8_BLOCKS)
    return jnp.asarray(matrix, {"bf16": jnp.bfloat16, "f32": jnp.float32}[weights])


def empty_cache(config: Config, length: int) -> jax.Array:
    depth = config.hidden_size // config.num_attention_heads
    return jnp.zeros((config.num_hidden_layers, 2, config.num_key_value_heads, length, depth))


def _attend(config: Config, qkv: jax.Array, cache: jax.Array, layer: Any, position: Any) -> Any:
    *_, groups, length, depth = cache.shape
    rotated, values = jnp.split(qkv.reshape(-1, depth), [config.num_attention_heads + groups])
    angles = position * config.rope_theta ** (-jnp.arange(0, depth, 2) / depth)
    (first, second), cos, sin = jnp.split(rotated, 2, -1), jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    queries, keys = jnp.split(rotated, [config.num_attention_heads])
    entry = jnp.stack([keys, values])[None, :, :, None]
    cache = jax.lax.dynamic_update_slice(cache, entry, (layer, 0, 0, position, 0))
    keys, values = cache[layer, 0, :, None], cache[layer, 1, :, None]
    scores = jnp.sum(queries.reshape(groups, -1, 1, depth) * keys, -1) / depth**0.5
    weights = jax.nn.softmax(jnp.where(jnp.arange(length) <= position, scores, -jnp.inf))
    return jnp.sum(weights[..., None] * values, -2).ravel(), cache


def step(config: Config, ops: Ops, model: Any, cache: Any, token: Any, position: Any) -> Any:
    """Returns the logits and the new cache. A list of layers is unrolled, and a stack scanned."""

    layers = model["layers"]
    is_stack = not isinstance(layers, list)

    def layer(number: Any, carry: Any) -> Any:
        weights, index = (layers, number) if is_stack else (layers[number], None)

        def add_norm(name: str, x: jax.Array, stream: jax.Array) -> Any:
            gain = weights[name][index] if is_stack else weights[name]
            return ops.add_norm(x, stream, gain, eps=config.rms_norm_eps)

        def project(name: str, x: jax.Array) -> jax.Array:
            return ops.project(weights[name], x, index=index)

        x, stream, cache = carry
        x, stream = add_norm("attention_norm", x, stream)
        x, cache = _attend(config, project("qkv", x), cache, number, position)
        x, stream = add_norm("mlp_norm", project("out", x), stream)
        gate, up = jnp.split(project("gate_up", x), 2)
        return project("down", jax.nn.silu(gate) * up), stream, cache

    carry = model["embedding"][token].astype(jnp.float32), jnp.zeros(config.hidden_size), cache
    if is_stack:
        carry, _ = jax.lax.scan(lambda c, n: (layer(n, c), None), carry, jnp.arange(len(cache)))
    else:
        for number in range(len(layers)):
            carry = layer(number, carry)
    x, _ = ops.add_norm(*carry[:2], model["norm"], eps=config.rms_norm_eps)
    return ops.project(model["head"], x), carry[2]
