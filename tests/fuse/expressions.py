"""Random programs around the ops, with shared and escaping intermediates."""

import dataclasses
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jaxops
from tests.support import normal

UNARY = [
    jax.nn.silu,
    jax.nn.gelu,
    jax.nn.relu,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jnp.tanh,
    jnp.sin,
    jnp.abs,
    jnp.negative,
    jax.lax.stop_gradient,
    jax.jit(lambda v: 0.5 * v + 1),
    lambda v: v**2 / 4,
    lambda v: (1 + v * v) ** -1,
    lambda v: jnp.clip(v, -1, 2),
    lambda v: jnp.exp(-jnp.abs(v)),
    lambda v: jax.lax.rsqrt(1 + jnp.square(v)),
    lambda v: jnp.flip(v, -1),
    lambda v: v - v.mean(-1, keepdims=True),
    lambda v: jnp.tanh(v.reshape(-1, 8)).reshape(v.shape),
    lambda v: (v.reshape(*v.shape[:-1], 2, -1) * jnp.array([[1.0], [0.5]])).reshape(v.shape),
]
BINARY = [
    jnp.add,
    jnp.add,
    jnp.multiply,
    jnp.multiply,
    jnp.subtract,
    lambda a, b: a / (1 + b * b),
    lambda a, b: a * jax.nn.silu(b),
]


@dataclasses.dataclass(frozen=True)
class Program:
    fn: Callable
    """Takes the arguments, and an implementation by keyword."""
    arguments: list


def draw(seed, has_products):
    """Values are float32, so that another order of operations changes only their last bits."""
    rng = random.Random(seed)
    batch = rng.choice([(1,), (3,), (2, 2)] if has_products else [(5,), (2, 3), (1,), (3, 1, 4)])
    length = rng.choice([256, 264] if has_products else [64, 128, 136])
    shape = (*batch, length)
    small = [(length,), (*batch, 1), (), (batch[-1], length)]
    shapes = [shape, shape, shape, (length,), *rng.sample(small, 2)]
    arguments = [normal([seed, at], each) for at, each in enumerate(shapes)]
    matrices = [normal([seed, 9, at], (length, length), scale=0.06) for at in range(3)]
    mask = normal([seed, 10], shape) > -0.5

    def fn(arguments, matrices, implementation):
        rng = random.Random(seed + 1)
        values, weight, others = list(arguments[:3]), arguments[3], list(arguments[3:])

        def pick():
            return values[-1] if rng.random() < 0.6 else rng.choice(values)

        def norm():
            own = rng.choice([None, weight, 1 + weight])
            options = {"bias": rng.choice([None, None, weight]), "implementation": implementation}
            if rng.random() < 0.3:
                return jaxops.add_rms_norm(pick(), pick(), own, **options)[::-1]
            return [jaxops.rms_norm(pick(), own, **options)]

        def products():
            x, chosen = pick(), rng.sample(matrices, rng.choice([1, 1, 2, 3]))
            options = {"trans": rng.choice("NNT"), "implementation": implementation}
            return [jaxops.gemv(a, x, rng.choice([None, None, weight]), **options) for a in chosen]

        def elementwise():
            kind = rng.random()
            if kind < 0.35:
                return [rng.choice(UNARY)(pick())]
            if kind < 0.42:
                return [jnp.where(rng.choice([mask, pick() > 0.123]), pick(), 0.25)]
            if kind < 0.5:
                others.append(rng.choice(UNARY[:10])(rng.choice(others)))
            return [rng.choice(BINARY)(pick(), rng.choice(rng.choice([values, others])))]

        for _ in range(rng.choice([1, 1, 2])):
            for step in (norm, products) if has_products else (norm,):
                for _ in range(rng.choice([0, 0, 1, 2])):
                    values += elementwise()
                values += step()
            for _ in range(rng.randrange(5)):
                values += elementwise()
        return [values[-1], *rng.sample(values[3:], rng.choice([0, 0, 1]))]

    return Program(fn, [arguments, matrices])
