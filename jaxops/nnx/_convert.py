"""Moves the layers of an existing model onto jaxops."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax

import jaxops
from jaxops._core.recipes import Recipe
from jaxops._core.shapes import Shape
from jaxops.nnx import _kernel
from jaxops.nnx._embed import Embed
from jaxops.nnx._kernel import Axes, Kernel
from jaxops.nnx._norm import RMSNorm

# Attribute names, and the indices or keys of lists and dicts.
type Path = tuple[Any, ...]

# The annotations of a variable's sharding, which name the axes that it had.
_SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")


class QuantizedWeight(nnx.Variable):
    """Holds a converted layer's quantised weights. It is no `nnx.Param`, so training skips it."""


def convert[Model: nnx.Module](
    model: Model, weights: Recipe | Callable[[Path], Recipe | None] | None = None
) -> Model:
    """Gives a new model whose layers call `rms_norm` and `gemv`. The old one stays as it was.

    It converts `RMSNorm`, `Linear`, `LoRALinear`, `LinearGeneral`, `Embed`, and `Einsum` where that
    is a matrix product. Other layers stay as they are, and so do subclasses of these, and layers
    with their own dot or promotion, complex weights, or a weight that another layer shares.

    Args:
      model: Any NNX module. A layer whose weight already is a `Quantized` keeps it.
      weights: A recipe for all the weights, or a function from a layer's path, such as
        `("layers", 0, "up")`, to its recipe. With None, weights keep their dtype. A row of a
        recipe's block is one output.

    Example:
      >>> from flax import nnx
      >>> import jaxops.nnx
      >>> model = jaxops.nnx.convert(nnx.Linear(256, 8, rngs=nnx.Rngs(0)), weights=jaxops.Int4())
      >>> model.kernel.get_value().matrix
      Quantized(uint4, shape=(8, 256), block=(1, 128))
      >>> model(jnp.ones(256)).shape
      (8,)
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a flax.nnx.Module.")
    if not callable(weights) or isinstance(weights, type):
        _check_recipe("weights", weights)
    model = nnx.clone(model)
    layers = list(nnx.iter_modules(model))
    holders = collections.Counter(id(each) for _, layer in layers for each in vars(layer).values())

    def can_replace(variable: Any) -> bool:
        return holders[id(variable)] == 1 and not jnp.iscomplexobj(variable.get_value())

    def recipe_for(path: Path) -> Recipe | None:
        return _check_recipe(f"weights({path})", weights(path)) if callable(weights) else weights

    layer: Any
    for path, layer in layers:
        promotion = getattr(layer, "promote_dtype", None)
        if type(layer) is nnx.RMSNorm:
            layer.__class__ = RMSNorm
        elif promotion is _kernel.promote_dtype:
            # An earlier conversion may have left the weights plain.
            kernel = layer.kernel.get_value()
            matrix = _quantized(kernel.matrix, recipe_for(path))
            layer.kernel = _variable(
                layer.kernel, dataclasses.replace(kernel, matrix=matrix), matrix
            )
        elif promotion is not dtypes.promote_dtype:
            continue
        elif type(layer) in (nnx.Embed, Embed) and can_replace(layer.embedding):
            layer.__class__ = Embed
            table = _quantized(layer.embedding.get_value(), recipe_for(path))
            layer.embedding = _variable(layer.embedding, table, table)
        elif (product := _product_of(layer)) and can_replace(layer.kernel):
            _convert_product(path, layer, *product, recipe_for(path))
    return model


def _check_recipe(name: str, recipe: Any) -> Recipe | None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"{name} is {recipe!r}; use a recipe, such as jaxops.Int4(), or None.")
    return recipe


def _product_of(layer: Any) -> tuple[Shape, Axes] | None:
    """The shape of the layer's kernel and its axes, if the layer is a plain matrix product."""
    if type(layer) is nnx.Einsum:
        axes = _kernel.einsum_axes(layer.einsum_str)
        return (tuple(layer.kernel_shape), axes) if axes and layer.einsum_op is jnp.einsum else None
    batch: Shape
    terms: Shape
    outputs: Shape
    if type(layer) in (nnx.Linear, nnx.LoRALinear):
        batch, terms, outputs = (), (layer.in_features,), (layer.out_features,)
    elif type(layer) is nnx.LinearGeneral and layer.dot_general_cls is None:
        batch, terms, outputs = (
            tuple(layer.batch_axis.values()),
            layer.in_features,
            layer.out_features,
        )
    else:
        return None
    if layer.dot_general not in (None, lax.dot_general) or not (terms and outputs):
        return None
    shape = (*batch, *terms, *outputs)
    numbers, first_output = tuple(range(len(shape))), len(batch) + len(terms)
    return shape, Axes(
        numbers[: len(batch)], numbers[first_output:], numbers[len(batch) : first_output]
    )


def _convert_product(
    path: Path, layer: Any, shape: Shape, axes: Axes, recipe: Recipe | None
) -> None:
    value, (*batch, outputs, terms) = layer.kernel.get_value(), axes.matrix_shape(shape)
    is_quantized = isinstance(value, jaxops.Quantized)
    expected = (*batch, terms, outputs) if is_quantized else shape
    if value.shape[-len(expected) :] != expected:
        raise ValueError(
            f"The kernel at {path} has shape {value.shape}, and its layer needs {expected}. A "
            "checkpoint's weight is (out, in), so assign its .mT."
        )
    if is_quantized:
        matrix, dtype = value.mT, jnp.dtype(layer.param_dtype)
    else:
        stack = value.shape[: -len(shape)]
        own_axes = [axis - len(shape) for axis in axes.order]
        ordered = jnp.moveaxis(value, own_axes, range(-len(shape), 0))
        matrix, dtype = ordered.reshape(*stack, *batch, outputs, terms), ordered.dtype
    matrix = _quantized(matrix, recipe)
    layer.kernel = _variable(layer.kernel, Kernel(matrix, axes, shape, dtype), matrix)
    layer.promote_dtype = _kernel.promote_dtype
    if type(layer) is nnx.Einsum:
        layer.einsum_op = _kernel.einsum
    else:
        layer.dot_general = _kernel.dot_general


def _quantized(matrix: Any, recipe: Recipe | None) -> Any:
    if recipe is None or isinstance(matrix, jaxops.Quantized):
        return matrix
    q = jaxops.quantize(matrix, recipe)
    sharding = None if isinstance(matrix, jax.core.Tracer) else getattr(matrix, "sharding", None)
    return (
        jax.device_put(q, q.shardings(sharding)) if isinstance(sharding, jax.NamedSharding) else q
    )


def _variable(old: nnx.Variable, value: Any, matrix: Any) -> nnx.Variable:
    if isinstance(matrix, jaxops.Quantized):
        return QuantizedWeight(value)
    if value is matrix:
        return old
    return type(old)(
        value, **{k: v for k, v in old.get_metadata().items() if k not in _SHARDING_KEYS}
    )
