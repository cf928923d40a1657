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


def empty_cache(config: Config, length: int, stacked: bool) -> Any:
    depth = config.hidden_size // config.num_attention_heads
    layers = [
        jnp.zeros((2, config.num_key_value_heads, length, depth))
        for _ in range(config.num_hidden_layers)
    ]
    return jnp.stack(layers) if stacked else layers


def _attend(config: Config, qkv: jax.Array, cache: jax.Array, position: Any) -> tuple[Any, Any]:
    _, groups, length, depth = cache.shape
    rotated, values = jnp.split(qkv.reshape(-1, depth), [config.num_attention_heads + groups])
    angles = position * config.rope_theta ** (-jnp.arange(0, depth, 2) / depth)
    (first, second), cos, sin = jnp.split(rotated, 2, -1), jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    queries, keys = jnp.split(rotated, [config.num_attention_heads])
    cache = cache.at[:, :, position].set(jnp.stack([keys, values]))
    scores = jnp.sum(queries.reshape(groups, -1, 1, depth) * cache[0, :, None], -1) / depth**0.5
    weights = jax.nn.softmax(jnp.where(jnp.arange(length) <= position, scores, -jnp.inf))
    return jnp.einsum("ght,gtd->ghd", weights, cache[1], precision="highest").ravel(), cache


def step(config: Config, ops: Ops, model: Any, cache: Any, token: Any, position: Any) -> Any:
    """Returns the logits and the new cache. A list of layers is unrolled, and a stack scanned."""

    def layer(carry: Any, weights: Any, index: Any, cache: jax.Array) -> Any:
        def add_norm(name: str, x: jax.Array, stream: jax.Array) -> Any:
            gain = weights[name] if index is None else weights[name][index]
            return ops.add_norm(x, stream, gain, eps=config.rms_norm_eps)

        x, stream = add_norm("attention_norm", *carry)
        x, cache = _attend(config, ops.project(weights["qkv"], x, index=index), cache, position)
        x, stream = add_norm("mlp_norm", ops.project(weights["out"], x, index=index), stream)
        gate, up = jnp.split(ops.project(weights["gate_up"], x, index=index), 2)
        return (ops.project(weights["down"], jax.nn.silu(gate) * up, index=index), stream), cache

    layers = model["layers"]
    carry = model["embedding"][token].astype(jnp.float32), jnp.zeros(config.hidden_size)
    if isinstance(layers, list):
        cache = list(cache)
        for number, weights in enumerate(layers):
            carry, cache[number] = layer(carry, weights, None, cache[number])
    else:
        slices = jnp.arange(len(cache)), cache
        carry, cache = jax.lax.scan(lambda carry, own: layer(carry, layers, *own), carry, slices)
    x, _ = ops.add_norm(*carry, model["norm"], eps=config.rms_norm_eps)
    return ops.project(model["head"], x), cache
