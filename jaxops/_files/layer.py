"""What a scheme is, and the steps that the schemes share."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._core import blocks
from jaxops._core.blocks import Block
from jaxops._core.quantized import Quantized
from jaxops._core.shapes import Shape
from jaxops._files import values
from jaxops._files.config import Settings
from jaxops._files.shards import Stored

SCALES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e8m0fnu, jnp.uint8)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The tensors whose names are `stem` and a suffix. Taking one removes it from `unread`."""

    stem: str
    unread: dict[str, Stored]

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.unread

    def peek(self, suffix: str) -> Stored:
        if not self.has(suffix):
            raise ValueError(
                f"{self.stem}{suffix} is missing. If it is in another shard, pass the folder."
            )
        return self.unread[self.stem + suffix]

    def take(self, suffix: str, *dtypes: DTypeLike, shape: Shape | None = None) -> np.ndarray:
        name, stored = self.stem + suffix, self.peek(suffix)
        if dtypes and stored.dtype not in dtypes:
            choices = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
            raise ValueError(f"{name} is {stored.dtype}, and must be {choices}.")
        if shape is not None and stored.shape != shape:
            raise ValueError(f"{name} has the shape {stored.shape}, and must have {shape}.")
        return self.unread.pop(name).read()

    def take_e2m1(self, suffix: str, axes: int = 1) -> values.Values:
        """The last `axes` axes of the bytes make up a row."""
        octets = self.take(suffix, np.uint8)
        stack, length = octets.shape[:-axes], math.prod(octets.shape[-axes:])
        rows = octets.reshape(*stack, length)
        return values.packed(rows, 4, jnp.float4_e2m1fn, (*stack, 2 * length))


@dataclasses.dataclass(frozen=True)
class Layout:
    """One way to store a layer.

    Attributes:
      marks: A tensor whose name ends in one of these belongs to a quantised layer.
      weight: What the name of the plain weight would end in.
      read: Takes the layer's tensors.
    """

    marks: tuple[str, ...]
    weight: str
    read: Callable[[Layer, Settings], Quantized]

    def stems(self, names: Iterable[str]) -> list[str]:
        return sorted({n.removesuffix(m) for n in names for m in self.marks if n.endswith(m)})


@dataclasses.dataclass(frozen=True)
class Scheme:
    """What a `quant_method` stands for. `check` refuses the settings that it cannot follow."""

    layouts: tuple[Layout, ...]
    check: Callable[[Settings], None] = lambda settings: None


def fitting_block(candidates: Iterable[Block], shape: Shape, grid: Shape) -> Block:
    """The block that gives values of `shape` the scales of `grid`, whatever its axes of size 1."""
    candidates = list(candidates)
    fitting = {
        blocks.block_sizes(block, shape): block
        for block in reversed(candidates)
        if fits(block, shape, grid)
    }
    if len(fitting) != 1:
        raise ValueError(
            f"Values of shape {shape} with scales of shape {grid} must fit exactly one of the "
            f"blocks {candidates}."
        )
    return next(iter(fitting.values()))


def fits(block: Block, shape: Shape, grid: Shape) -> bool:
    """Whether checkpoints store the scales of this block in the shape `grid`."""
    *stack, down, across = blocks.scale_shape(block, blocks.as_matrix_shape(shape))
    spellings = [(*stack, down, across), (*stack, down, 1, across, 1)]
    if block == "tensor":
        spellings += [(), (1,), tuple(stack)]
    return grid in spellings or (block == "row" and grid == (*stack, down))


def as_grid(scale: np.ndarray, block: Block, shape: Shape) -> np.ndarray:
    """Scales or zero points that `fits` accepts, with the rank of the values."""
    return scale.reshape((1,) * len(shape) if scale.size == 1 else blocks.scale_shape(block, shape))
