"""The shapes to time, as text: from a flag, from the tables in shapes.json, or drawn at random."""

import importlib.resources
import json
import math
import random
from collections.abc import Callable, Iterable

SHAPES = json.loads(importlib.resources.files("benchmarks").joinpath("shapes.json").read_text())


def as_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def parse_shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.split("x"))
    except ValueError:
        raise ValueError(f"{text!r} is no shape; write sizes joined by x, as in 8x4096.") from None


def parse_norm_shape(text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Reads `8x4096`, for the last axis, or `16x56x56x128:1x2`, for axes 1 and 2."""
    sizes, _, axes = text.partition(":")
    shape = parse_shape(sizes)
    return shape, parse_shape(axes) if axes else (len(shape) - 1,)


NORM_TABLES = {
    name: [f"{as_text(entry['shape'])}:{as_text(entry['axis'])}" for entry in table]
    for name, table in SHAPES["rms_norm"].items()
}
# rocBLAS's matrices are column-major, so their memory has the two sizes the other way round.
GEMV_TABLES = {"models": [as_text(size) for size in SHAPES["gemv_models"]["sizes"]]} | {
    name: [
        as_text([*([batch] if batch else []), *reversed(size)])
        for size in table["sizes"]
        for batch in table["batch"]
        if batch != 0
    ]
    for name, table in SHAPES["gemv"].items()
    if name != "empty"
}
ALLCLOSE_TABLES = {"miopen": [as_text(shape) for shape in SHAPES["allclose"]["shapes"]]}

type Draw = Callable[[random.Random], str]


def random_sizes(rng: random.Random, rank: int) -> list[int]:
    """10^3 to 10^8 elements. Half of the shapes have round sizes, as most in use have."""
    digits, multiple = rng.uniform(3, 8), rng.choice([1, 1, 8, 64])
    shares = [rng.uniform(0.1, 1) for _ in range(rank)]
    sizes = [round(10 ** (digits * share / math.fsum(shares))) for share in shares]
    return [size if size < multiple else size // multiple * multiple for size in sizes]


def random_norm_shape(rng: random.Random) -> str:
    """A third have an axis after the normalised one."""
    return f"{as_text(random_sizes(rng, rng.choice([2, 2, 3])))}:1"


def random_gemv_shape(rng: random.Random) -> str:
    """A quarter are batches."""
    return as_text(random_sizes(rng, rng.choice([2, 2, 2, 3])))


def random_allclose_shape(rng: random.Random) -> str:
    return as_text(random_sizes(rng, rng.randint(1, 4)))
