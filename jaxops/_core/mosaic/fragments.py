"""Inside `inline_mgpu`, a thread's part of an array as a NumPy array of single elements.

Tensor-core instructions want elements in particular registers, and NumPy's indexing can say which.
"""

import math
from collections.abc import Iterable

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector

from jaxops._core.mosaic.layout import Layout
from jaxops._core.mosaic.registers import from_registers, scalars_of, vector_of
from jaxops._core.shapes import Shape


def thread_elements(array: mgpu.FragmentedArray) -> np.ndarray:
    """They have the array's axes, and its order along each."""
    assert isinstance(array.layout, mgpu.TiledLayout)
    elements = as_array(each for register in array.registers.flat for each in scalars_of(register))
    return elements[_places(array.layout, array.shape)]


def from_thread_elements(
    elements: np.ndarray, shape: Shape, layout: Layout
) -> mgpu.FragmentedArray:
    tiled = layout.mosaic.to_mgpu()
    places, in_registers = _places(tiled, shape), np.empty(elements.size, object)
    in_registers[places] = elements.reshape(places.shape)
    registers = [vector_of(list(each)) for each in in_registers.reshape(-1, tiled.vector_length)]
    return from_registers(registers, shape, tiled)


def as_array(values: Iterable[ir.Value]) -> np.ndarray:
    return np.fromiter(values, object)


def as_words(elements: np.ndarray) -> list[ir.Value]:
    """Packs neighbours along the last axis into 32-bit registers."""
    word = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
    per_word = 32 // mgpu_utils.bitwidth(elements.flat[0].type)
    return [
        vector.extract(vector.bitcast(word, vector_of(list(each))), [], [0])
        for each in elements.reshape(-1, per_word)
    ]


def _places(layout: mgpu.TiledLayout, shape: Shape) -> np.ndarray:
    """Where each of a thread's elements lies in the sequence of its registers."""
    tiled_shape = (*layout.registers_shape(shape)[:-1], layout.vector_length)
    along = np.array([layout.tiling.tile_dimension(axis) for axis in range(len(shape))])
    order = np.argsort(along.argmax(0), kind="stable")
    places = np.arange(math.prod(tiled_shape)).reshape(tiled_shape).transpose(order)
    return places.reshape([np.prod(tiled_shape, where=each) for each in along])
