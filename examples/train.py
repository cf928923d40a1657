"""Trains a transformer block whose norms are `jaxops.nnx.RMSNorm`. It needs the `flax` extra."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxops.nnx import RMSNorm


class Block(nnx.Module):
    """As in Qwen3, queries and keys are normalised too. Activations are bfloat16."""

    def __init__(self, width: int, depth: int, norm: type[nnx.RMSNorm], rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)
        self.depth = depth
        self.attention_norm, self.mlp_norm, self.query_norm, self.key_norm = (
            norm(size, dtype=jnp.bfloat16, rngs=rngs) for size in (width, width, depth, depth)
        )
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.gate_up, self.down = linear(width, 6 * width), linear(3 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:-1], -1, self.depth)
        queries, keys, values = jnp.split(heads, 3, -2)
        attended = jax.nn.dot_product_attention(
            self.query_norm(queries), self.key_norm(keys), values, is_causal=True
        )
        x = x + self.out(attended.reshape(x.shape))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, -1)
        return x + self.down(jax.nn.silu(gate) * up)


def loss(block: Block, x: jax.Array) -> jax.Array:
    """The block learns to negate its input."""
    return jnp.mean(jnp.square(block(x) + x), dtype=jnp.float32)


def train(norm: type[nnx.RMSNorm], steps: int) -> list[float]:
    @nnx.jit
    def step(block: Block, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss)(block, x)
        optimizer.update(block, gradients)
        return value

    block = Block(64, 16, norm, nnx.Rngs(0))
    optimizer = nnx.Optimizer(block, optax.adam(1e-2), wrt=nnx.Param)
    batches = jax.random.normal(jax.random.key(0), (steps, 8, 32, 64), jnp.bfloat16)
    return [float(step(block, optimizer, x)) for x in batches]


if __name__ == "__main__":
    losses = train(RMSNorm, steps=100)
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
