"""Times a transformer block's loss and gradients, with our norm and with Flax's, which is "xla".

python -m benchmarks.training --shapes=8x1024x4096
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags
from flax import nnx

from benchmarks import runner, shapes
from benchmarks.cases import Case, bytes_of, with_jax
from examples.train import Block, loss
from jaxops.nnx import RMSNorm

_SHAPES = flags.DEFINE_list(
    "shapes", ["32x512x576", "16x512x2048", "8x1024x4096"], "Each is batch x tokens x width."
)


def _block(width: int, norm: type[nnx.RMSNorm], seed: Any = 0) -> Block:
    return Block(width, math.gcd(width, 128), norm, nnx.Rngs(seed))


def _arguments(shape: tuple[int, ...], key: jax.Array) -> list[Any]:
    return [nnx.state(_block(shape[-1], RMSNorm, key)), jax.random.normal(key, shape, jnp.bfloat16)]


def _step(norm: type[nnx.RMSNorm], parameters: Any, x: jax.Array) -> Any:
    structure = nnx.graphdef(nnx.eval_shape(lambda: _block(x.shape[-1], norm)))
    return jax.value_and_grad(lambda p, x: loss(nnx.merge(structure, p), x), (0, 1))(parameters, x)


def cases() -> Iterator[Case]:
    for text in _SHAPES.value:
        make_arguments = functools.partial(_arguments, shapes.parse_shape(text))
        size = bytes_of(jax.eval_shape(make_arguments, jax.random.key(0)))
        norms = {"jaxops": RMSNorm, "xla": nnx.RMSNorm}
        contenders = [with_jax(name, functools.partial(_step, n)) for name, n in norms.items()]
        yield Case({"shape": text}, make_arguments, size, size, contenders, is_program=True)


if __name__ == "__main__":
    runner.main(cases)
