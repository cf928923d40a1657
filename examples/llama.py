"""Greedy decoding with a Llama, on jaxops or on plain JAX. Activations are float32."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxops
from jaxops import _peers

FORMATS: dict[str, Any] = {
    "f32": jnp.float32,
    "bf16": jnp.bfloat16,
    "fp8": jaxops.Fp8(block=(128, 128)),
    "int8": jaxops.Int8(),
    "int4": jaxops.Int4(block=(1, 128)),
    "int4-32": jaxops.Int4(block=(1, 32)),
    "mxfp4": jaxops.Mxfp4(),
    "nvfp4": jaxops.Nvfp4(),
}
_MATRICES = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_GAINS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


class Config(NamedTuple):
    """All but the last are named as in a checkpoint's config.json."""

    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    rms_norm_eps: float
    rope_theta: float
    scan_unroll: int = 1


class Ops(NamedTuple):
    add_norm: Callable[..., tuple[jax.Array, jax.Array]]
    project: Callable[..., jax.Array]


def store(matrix: Any, weights: str) -> Any:
    """The matrix in one of `FORMATS`, unless it is quantised already."""
    if isinstance(matrix, jaxops.Quantized):
        return matrix
    convert: Any = jnp.asarray if weights in ("f32", "bf16") else jaxops.quantize
    return convert(matrix, FORMATS[weights])


def load(
    settings: dict[str, Any], tensors: dict[str, Any], weights: str, stacked: bool
) -> tuple[Config, Any]:
    """The model of a checkpoint. Matrices that share an input become one, or else a tuple."""

    def layer(number: int) -> dict[str, Any]:
        def weight(name: str) -> Any:
            return tensors[f"model.layers.{number}.{name}.weight"]

        matrices = {key: _join([*map(weight, names)], weights) for key, names in _MATRICES.items()}
        return matrices | {key: weight(name) for key, name in _GAINS.items()}

    config = Config(*(settings[name] for name in Config._fields[:-1]))
    layers = [layer(number) for number in range(config.num_hidden_layers)]
    embedding = tensors["model.embed_tokens.weight"]
    return config, {
        "embedding": embedding.astype(jnp.float32),
        "layers": jax.tree.map(lambda *each: jnp.stack(each), *layers) if stacked else layers,
        "norm": tensors["model.norm.weight"],
        "head": store(tensors.get("lm_head.weight", embedding), weights),
    }


def _join(matrices: list[Any], weights: str) -> Any:
    # A checkpoint's matrices may each have their own tensor scale, or order of columns.
    if any(isinstance(matrix, jaxops.Quantized) for matrix in matrices):
        return tuple(store(matrix, weights) for matrix in matrices)
    return store(jnp.concatenate(matrices), weights)


def apply(ops: Ops, joined: Any, x: jax.Array, index: Any = None) -> jax.Array:
    """The product with a matrix, or with a tuple of them that `load` could not join."""
    matrices = joined if isinstance(joined, tuple) else (joined,)
    return jnp.concatenate([ops.project(matrix, x, index=index) for matrix in matrices], -1)


def _pick(stack: Any, index: Any) -> Any:
    """`stack[index]`. Without negative indices, XLA's GPU backend needs no copy for it."""

    def pick(leaf: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False)

    return stack if index is None else jax.tree.map(pick, stack)


def _plain_project(gemv: Callable[..., jax.Array], a: Any, x: Any, index: Any = None) -> jax.Array:
    return gemv(_pick(a, index), x)


JAXOPS = Ops(jaxops.add_rms_norm, jaxops.gemv)


def plain_ops(model: Any) -> list[Ops]:
    """Plain JAX's spellings. Which one XLA runs fastest depends on the dtype and the device."""
    arrays = jax.tree.leaves(model, lambda node: isinstance(node, jaxops.Quantized))
    is_quantized = any(isinstance(array, jaxops.Quantized) for array in arrays)
    spellings = _peers.gemv_spellings(quantized=is_quantized)
    return [Ops(_peers.add_rms_norm, functools.partial(_plain_project, fn)) for fn in spellings]


def rotate(x: jax.Array, turn: Any) -> jax.Array:
    """The rotary embedding, given the cosines and the sines of its angles."""
    (first, second), (cos, sin) = jnp.split(x, 2, -1), turn
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _attend(ops: Ops, qkv: jax.Array, cache: Any, layer: Any, position: Any, turn: Any) -> Any:
    """Attends to the cache and to the token itself. Also returns the token's keys and values."""
    _, groups, _, length, depth = cache[0].shape
    rotated, values = jnp.split(qkv.reshape(-1, 1, depth), [len(qkv) // depth - groups])
    rotated = rotate(rotated, turn)
    queries, keys = rotated[:-groups].reshape(groups, -1, depth), rotated[-groups:]
    is_seen, is_own = jnp.arange(length) <= position, jnp.arange(length) == position
    if jax.default_backend() == "cpu":
        project = ops.project
        own_scores = _peers.multiply_and_sum(keys[:, None], queries)
        scores = jnp.where(is_own, own_scores, project(cache[0], queries, index=layer))
    else:
        # A launch costs more than these products do, and XLA makes two kernels of this spelling.
        project = functools.partial(_plain_project, _peers.multiply_and_sum)
        scores = project(jnp.where(is_own[:, None], keys[:, None], _pick(cache[0], layer)), queries)
    shares = jax.nn.softmax(jnp.where(is_seen, scores / depth**0.5, -jnp.inf))
    # The cache still holds zeros at this position.
    own = jnp.sum(shares * is_own, -1, keepdims=True) * values
    return (project(cache[1], shares, index=layer) + own).ravel(), jnp.stack([keys, values])


def _step(config: Config, ops: Ops, model: Any, cache: Any, token: Any, position: Any) -> Any:
    """Returns the logits and the new cache. A list of layers is unrolled, and a stack scanned."""
    layers, (count, groups, _, _, depth) = model["layers"], cache[0].shape
    is_stack = not isinstance(layers, list)
    angles = position * config.rope_theta ** (-jnp.arange(0, depth, 2) / depth)
    turn = jnp.cos(angles), jnp.sin(angles)

    def layer(number: Any, carry: Any) -> Any:
        weights, index = (layers, number) if is_stack else (layers[number], None)

        def add_norm(name: str, x: jax.Array, stream: jax.Array) -> Any:
            return ops.add_norm(x, stream, _pick(weights[name], index), eps=config.rms_norm_eps)

        def project(name: str, x: jax.Array) -> jax.Array:
            return apply(ops, weights[name], x, index)

        x, stream, entries = carry
        x, stream = add_norm("attention_norm", x, stream)
        x, entry = _attend(ops, project("qkv", x), cache, number, position, turn)
        x, stream = add_norm("mlp_norm", project("out", x), stream)
        gate, up = jnp.split(project("gate_up", x), 2)
        entries = lax.dynamic_update_index_in_dim(
            entries, entry, number, 0, allow_negative_indices=False
        )
        return project("down", jax.nn.silu(gate) * up), stream, entries

    x = model["embedding"][token].astype(jnp.float32)
    carry = x, jnp.zeros_like(x), jnp.zeros((count, 2, groups, 1, depth))
    if is_stack:
        carry = lax.fori_loop(0, count, layer, carry, unroll=config.scan_unroll)
    else:
        for number in range(count):
            carry = layer(number, carry)
    x, stream, entries = carry
    x, _ = ops.add_norm(x, stream, model["norm"], eps=config.rms_norm_eps)
    keys = lax.dynamic_update_index_in_dim(cache[0], entries[:, 0], position, 3)
    values = lax.dynamic_update_index_in_dim(cache[1], entries[:, 1], position, 4)
    return ops.project(model["head"], x), (keys, values)


def generate(config: Config, ops: Ops, model: Any, tokens: jax.Array) -> Any:
    """Fills in the tokens that are -1. Returns all but the first, and their log-probabilities."""
    heads = config.num_hidden_layers, config.num_key_value_heads, 1
    length, depth = len(tokens), config.hidden_size // config.num_attention_heads

    def add_token(carry: Any, position: jax.Array) -> Any:
        # Otherwise XLA widens plain JAX's weights ahead of the loop, which then reads more bytes.
        weights, position = lax.optimization_barrier((model, position))
        cache, token = carry
        logits, cache = _step(config, ops, weights, cache, token, position)
        given = tokens[position + 1]
        token = jnp.where(given < 0, jnp.argmax(logits), given)
        return (cache, token), (token, logits[token] - jax.nn.logsumexp(logits))

    cache = jnp.zeros((*heads, length, depth)), jnp.zeros((*heads, depth, length))
    return lax.scan(add_token, (cache, tokens[0]), jnp.arange(length - 1))[1]
