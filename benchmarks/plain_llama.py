"""The example Llama in plain JAX at its best. Flax's own dot is many times slower on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxops
from examples import llama
from jaxops import _peers


class _Linear(nnx.Module):
    def __init__(self, matrix: Any, spelling: Callable[..., jax.Array]) -> None:
        is_quantized = isinstance(matrix, jaxops.Quantized)
        self.matrix = nnx.data(_peers.unpack(matrix) if is_quantized else matrix)
        self.spelling = spelling

    def __call__(self, x: jax.Array) -> jax.Array:
        # The spellings for one vector are fastest without axes of size 1 around it.
        vectors = jnp.squeeze(x.reshape(-1, x.shape[-1]))
        return self.spelling(self.matrix, vectors).reshape(*x.shape[:-1], -1)


def respell(model: llama.Llama, recipe: Any, spelling: Callable[..., jax.Array]) -> llama.Llama:
    """A copy of a model without biases, whose products are one of `_peers.gemv_spellings`."""

    def linear(matrix: jax.Array) -> _Linear:
        return _Linear(jaxops.quantize(matrix, recipe) if recipe else matrix, spelling)

    def replace(_: Any, layer: Any) -> Any:
        return linear(layer.kernel[...].mT) if isinstance(layer, nnx.Linear) else layer

    copy: Any = nnx.recursive_map(replace, nnx.clone(model))
    if copy.lm_head is None:
        table = copy.embed_tokens.embedding
        copy.lm_head = nnx.data(linear(table[...]))
        table.set_value(_peers.widen(copy.lm_head.matrix, table.dtype))
    return copy
