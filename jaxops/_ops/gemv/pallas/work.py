"""One block's share of a contraction, and what a way of multiplying must offer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jax import lax

from jaxops._core.dtypes import DType
from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.tiling import Index, Window, share


class Block(NamedTuple):
    """The refs are 2-D. `scale` is there only if it varies along the terms."""

    a: Any
    x: Any
    vectors: Window
    outputs: Window
    code_type: DType | None
    scale: Any
    block_sizes: tuple[int, int]


class Steps(NamedTuple):
    """The terms are cut into steps, which the workers take in turn."""

    terms: int
    size: int
    worker: Index
    workers: int

    def start(self, own_step: Index) -> Index:
        return (self.worker + own_step * self.workers) * self.size

    def add_up(self, step: Callable[[Window], jax.Array], sums: jax.Array) -> jax.Array:
        """Adds this worker's steps to `sums`. The last step of all may be a short one."""
        whole_steps, remainder = divmod(self.terms, self.size)

        def add_step(number: Index, sums: jax.Array) -> jax.Array:
            return sums + step(Window(self.start(number), self.size))

        def add_remainder(sums: jax.Array) -> jax.Array:
            return sums + step(Window(self.terms - remainder, remainder))

        if whole_steps:
            sums = lax.fori_loop(0, share(whole_steps, self.worker, self.workers), add_step, sums)
        if not remainder:
            return sums
        if self.workers == 1:
            return add_remainder(sums)
        return lax.cond(self.worker == whole_steps % self.workers, add_remainder, lambda s: s, sums)


class Product(Protocol):
    @property
    def result_layout(self) -> Layout: ...

    def sum(self, block: Block, steps: Steps) -> jax.Array:
        """The block's float32 `[vector, output]` sums over its steps."""


def in_matrix_order[T](transposed: bool, outputs: T, terms: T) -> tuple[T, T]:
    return (terms, outputs) if transposed else (outputs, terms)
