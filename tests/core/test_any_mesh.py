"""Draws a mesh, shardings and a stack of transformations, and compares with plain `jax.numpy`."""

import contextlib
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxops
from tests.support import normal

AXES = ("data", "model")
# Shards of 12 or 6 cut blocks of 8.
WIDTH = 24
ROUTES = [3, 0, 3, 1]


class Case(NamedTuple):
    """Both functions take rows, `(..., 4, WIDTH)`, and a parameter."""

    ours: Callable
    plain: Callable
    parameter_shape: tuple[int, ...]


def plain_norm(x, weight, axis=-1):
    return x / jnp.sqrt(jnp.mean(x * x, axis, keepdims=True) + 1e-6) * weight


def plain_fp8(array, rows, columns):
    """Rounds each block. Its scales are powers of two, so float64 finds the same codes."""
    array = jax.lax.stop_gradient(array)
    tiles = array.reshape(*array.shape[:-2], -1, rows, WIDTH // columns, columns)
    scale = 2 ** jnp.ceil(jnp.log2(abs(tiles).max((-3, -1), keepdims=True) / 448))
    codes = jax.lax.optimization_barrier((tiles / scale).astype(jnp.float8_e4m3fn))
    return (codes.astype(array.dtype) * scale).reshape(array.shape)


def to_fp8(array, *block):
    recipe = jaxops.Fp8(block=block, scale_dtype=jnp.float8_e8m0fnu)
    return jaxops.quantize(jax.lax.stop_gradient(array), recipe)


CASES = {
    "rms_norm": Case(jaxops.rms_norm, plain_norm, (WIDTH,)),
    "rms_norm over two axes": Case(
        lambda x, w: jaxops.rms_norm(x, w, bias=w, axis=(-2, -1)),
        lambda x, w: plain_norm(x, w, (-2, -1)) + w,
        (4, WIDTH),
    ),
    "add_rms_norm": Case(
        lambda x, w: jnp.multiply(*jaxops.add_rms_norm(x, jnp.sin(x), w)),
        lambda x, w: plain_norm(x + jnp.sin(x), w) * (x + jnp.sin(x)),
        (WIDTH,),
    ),
    "gemv": Case(lambda x, a: jaxops.gemv(a, x), lambda x, a: x @ a.T, (WIDTH, WIDTH)),
    "gemv, transposed": Case(
        lambda x, a: jaxops.gemv(a, x, x, alpha=0.5, beta=2.0, trans="T"),
        lambda x, a: 0.5 * x @ a + 2 * x,
        (WIDTH, WIDTH),
    ),
    "gemv, indexed": Case(
        lambda x, a: jaxops.gemv(a, x, index=ROUTES),
        lambda x, a: jnp.einsum("toi,...ti->...to", a[np.array(ROUTES)], x),
        (4, 8, WIDTH),
    ),
    "gemv, fp8": Case(
        lambda x, a: jaxops.gemv(to_fp8(a, 8, 8), x),
        lambda x, a: x @ plain_fp8(a, 8, 8).T,
        (WIDTH, WIDTH),
    ),
    "quantize": Case(
        lambda x, _: x * to_fp8(x, 2, 8).dequantize(),
        lambda x, _: x * plain_fp8(x, 2, 8),
        (WIDTH,),
    ),
    "allclose": Case(
        lambda x, w: x * jaxops.allclose(x, w, atol=2.9),
        lambda x, w: x * jnp.allclose(x, w, atol=2.9),
        (WIDTH,),
    ),
}


def grad(fn):
    def gradients(x, parameter):
        dx, dparameter = jax.grad(lambda *a: jnp.sum(jnp.cos(fn(*a))), (0, 1))(x, parameter)
        return dx + jnp.mean(jnp.sin(dparameter))

    return gradients


def scan(fn):
    def steps(x, parameter):
        return jax.lax.map(lambda factor: fn(x * factor, parameter), np.float32([1, 2])).sum(0)

    return steps


TRANSFORMATIONS = {
    "jit": jax.jit,
    "remat": jax.remat,
    "vmap": lambda fn: jax.vmap(fn, (0, None)),
    "grad": grad,
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, jax.tree.map(jnp.cos, args))[1],
    "scan": scan,
}
# Whether the program calls jax.set_mesh, and whether it is jitted.
SETTINGS = [(True, True), (True, False), (False, True)]


def draw_spec(rng, rank, axes):
    entries = [[] for _ in range(rank + 1)]
    for axis in rng.sample(axes, len(axes)):
        rng.choice(entries).append(axis)
    return [tuple(entry) for entry in entries[:rank]]


def in_shard_map(manual, fn):
    def on_shard(x, parameter):
        return fn(x, jax.lax.pcast(parameter, "data", to="varying"))

    def call(x, parameter):
        if "model" in manual.intersection(jax.typeof(x).sharding.mesh.explicit_axes):
            x, parameter = jax.reshard((x, parameter), (P(jax.typeof(x).sharding.spec[0]), P()))
        specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
        return jax.shard_map(on_shard, axis_names=manual, **specs)(x, parameter)

    return call


def in_parts(count, fn):
    return lambda x, p: jnp.concatenate([fn(part, p) for part in jnp.split(x, count)])


def check(seed):
    """The draws keep to what JAX allows for its own operations."""
    rng = random.Random(seed)
    op, (ours, plain, parameter_shape) = list(CASES.items())[seed % len(CASES)]
    sizes = rng.choice([(2, 2), (2, 2), (2, 2), (4, 1), (1, 4), (2, 1), (1, 1)])
    kinds = tuple(rng.choices([AxisType.Explicit, AxisType.Auto], k=2))
    mesh = jax.make_mesh(sizes, AXES, kinds, devices=jax.devices("cpu")[: np.prod(sizes)])
    names = rng.sample([*TRANSFORMATIONS, "shard_map"], rng.randint(0, 3))
    has_shard_map = "shard_map" in names
    if has_shard_map and "vmap" in names[names.index("shard_map") :]:
        names.reverse()
    manual = set(AXES if sizes[0] == 1 else rng.choice([["data"], AXES]))

    mapped = ("data",) if has_shard_map else rng.choice([(), ("data",), AXES])
    free = [axis for axis in AXES if axis not in mapped]
    for_parameter = free if has_shard_map or "vmap" in names else AXES
    specs = (
        P(mapped, (), *draw_spec(rng, 2, free)),
        P(*draw_spec(rng, len(parameter_shape), for_parameter)),
    )
    sets_mesh, is_jitted = (True, True) if has_shard_map else rng.choice(SETTINGS)
    print(op, mesh, names, manual, specs, f"{sets_mesh=} {is_jitted=}")

    for name in names:
        is_manual = name == "shard_map"
        ours = in_shard_map(manual, ours) if is_manual else TRANSFORMATIONS[name](ours)
        plain = in_parts(sizes[0], plain) if is_manual else TRANSFORMATIONS[name](plain)
    x, parameter = normal(seed, (4, 1, 4, WIDTH)), normal(seed + 1, parameter_shape, scale=0.2)
    placed = jax.device_put((x, parameter), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        actual = (jax.jit(ours) if is_jitted else ours)(*placed)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(plain)(x.astype(float), parameter.astype(float)))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("seed", range(45))
def test_a_drawn_program_matches_plain_jax(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(45, 900))
def test_many_more_drawn_programs(seed):
    check(seed)
