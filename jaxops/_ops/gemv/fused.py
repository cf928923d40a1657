"""Several products of one vector in one call, with a norm before them and a graph after them."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._core.dtypes import DType, narrow
from jaxops._core.elementwise import Evaluation, Graph, GraphBuilder
from jaxops._core.equation import Definition, Run
from jaxops._core.formats import CODES_BESIDE_FP8
from jaxops._core.mosaic.kernel import pallas_kernel
from jaxops._core.primitive import Op
from jaxops._core.sharding.axes import Axes, Axis, Shard
from jaxops._ops.gemv import reference, sharding
from jaxops._ops.gemv.signature import Operands, Options
from jaxops._ops.rms_norm import reference as norm_reference
from jaxops._ops.rms_norm.signature import FusedOperands as NormOperands
from jaxops._ops.rms_norm.signature import FusedOptions as NormOptions


class FusedOperands(NamedTuple):
    x: Any
    """With a norm, that has made it, and this is None."""
    products: tuple[Operands, ...]
    """Without their `x`. Each has one matrix, or picks one from a stack."""
    arrays: tuple[Any, ...] = ()
    """Those that the graph reads. They broadcast against the products that they meet."""
    norm: NormOperands | None = None


@dataclasses.dataclass(frozen=True)
class FusedOptions:
    product: Options
    """Those of every product."""
    graph: Graph
    """It is given each product under its position."""
    results: tuple[int, ...]
    x_shape: tuple[int, ...] = ()
    """With a norm, what its one result is reshaped to."""
    norm: NormOptions | None = None

    @property
    def core_rank(self) -> int:
        return self.product.core_rank

    @property
    def dtypes(self) -> dict[str, DType]:
        results = {f"result {at}": self.graph.dtype(each) for at, each in enumerate(self.results)}
        products = itertools.product(
            self.graph.keys("given", *self.results), self.product.dtypes.items()
        )
        return {f"products.{at}.{name}": dtype for at, (name, dtype) in products} | results

    @property
    def bundles(self) -> list[tuple[int, ...]]:
        """The products that meet in the graph, and so must be summed by the same blocks."""
        bundles: list[set[int]] = []
        for number in self.results:
            met = set(self.graph.keys("given", number))
            joined = met.union(*(each for each in bundles if each & met))
            bundles = [*(each for each in bundles if not each & met), joined]
        return sorted(tuple(sorted(each)) for each in bundles)

    def results_of(self, bundle: Sequence[int]) -> list[int]:
        """By their positions."""
        firsts = (self.graph.keys("given", number)[0] for number in self.results)
        return [at for at, product in enumerate(firsts) if product in bundle]


def whole_products(operands: FusedOperands, options: FusedOptions) -> list[Operands]:
    """Each with its `x`. Where the norm makes that, only its type is given."""
    x = operands.x
    if options.norm:
        x = jax.ShapeDtypeStruct(options.x_shape, options.norm.graph.dtype(*options.norm.results))
    return [each._replace(x=x) for each in operands.products]


def _reference(operands: FusedOperands, options: FusedOptions) -> list[jax.Array]:
    x = operands.x
    if operands.norm and options.norm:
        x = norm_reference.fused(operands.norm, options.norm)[0].reshape(options.x_shape)
    products = [
        reference.gemv(each._replace(x=x), options.product)[0] for each in operands.products
    ]
    return apply_graph(products, operands, options)


def apply_graph(
    products: Sequence[jax.Array], operands: FusedOperands, options: FusedOptions
) -> list[jax.Array]:
    graph, results = options.graph, []
    for number in options.results:
        shape = products[graph.keys("given", number)[0]].shape
        values = Evaluation.on_arrays(graph, operands.arrays, shape)
        values.given |= {at: values.widen(each, "float32") for at, each in enumerate(products)}
        results.append(narrow(values.unrounded(number), graph.dtype(number)))
    return results


def _renaming(operands: FusedOperands, options: FusedOptions, product: int) -> dict[Any, Any]:
    """A product has a stack of its own, and shares its outputs with those that it meets."""
    linked = [set(each) for each in options.bundles]
    # Bundles that read one array along their outputs have to be split alike too.
    for position, array in enumerate(operands.arrays):
        readers = _readers(options, position) if array.shape[-1] != 1 else set()
        joined = readers.union(*(each for each in linked if each & readers))
        linked = [*(each for each in linked if not each & readers), joined]
    first = next(min(each) for each in linked if product in each)
    return {"outputs": ("outputs", first), "stack": ("stack", product)}


def _readers(options: FusedOptions, array: int) -> set[int]:
    graph = options.graph
    reading = [number for number in options.results if array in graph.keys("array", number)]
    return set(graph.keys("given", *reading))


def _axes(operands: FusedOperands, options: FusedOptions) -> Axes:
    def renamed(labels: Iterable[Hashable], product: int) -> list[Axis]:
        names = _renaming(operands, options, product)
        axes = (each if isinstance(each, Axis) else Axis(each) for each in labels)
        return [axis._replace(label=names.get(axis.label, axis.label)) for axis in axes]

    plain = [sharding.axes(each, options.product) for each in whole_products(operands, options)]
    products = tuple(
        Operands._make(renamed(labels, at) for labels in axes.operands)
        for at, axes in enumerate(plain)
    )
    arrays = tuple(products[min(_readers(options, at))].y for at in range(len(operands.arrays)))
    results = [products[options.graph.keys("given", each)[0]].y for each in options.results]
    located = {axis.label: 1 for at, own in enumerate(plain) for axis in renamed(own.located, at)}
    # A call with a norm is never split.
    of_norm = jax.tree.map(lambda each: [("norm", at) for at in range(each.ndim)], operands.norm)
    labels = FusedOperands(products[0].x, products, arrays, of_norm)
    return Axes(labels, results, located=list(located), batch=plain[0].batch)


def _on_shard(
    run: Run[FusedOperands, FusedOptions],
    operands: FusedOperands,
    options: FusedOptions,
    shard: Shard,
) -> Sequence[jax.Array]:
    def run_alone(product: Operands, own: Options) -> Sequence[jax.Array]:
        builder = GraphBuilder()
        result = builder.given(0).astype(own.out_dtype)
        alone = FusedOperands(product.x, (product._replace(x=None),))
        return run(alone, FusedOptions(own, builder.graph, (result.number,)))

    products = whole_products(operands, options)
    shards = [shard.seen_as(_renaming(operands, options, at)) for at in range(len(products))]
    pairs = list(zip(products, shards, strict=True))
    cut = [sharding.with_own_scales(each, options.product, own) for each, own in pairs]
    is_summed = any(each.mesh_axes(["terms", "stack"]) for each in shards)
    if not is_summed and len({own for _, own in cut}) == 1:
        own_products = tuple(each._replace(x=None) for each, _ in cut)
        own_options = dataclasses.replace(options, product=cut[0][1])
        return run(operands._replace(products=own_products), own_options)
    # The graph needs whole sums, so it comes after the all-reduce.
    sums = [sharding.on_shard(run_alone, each, options.product, own)[0] for each, own in pairs]
    return apply_graph(sums, operands, options)


# `jaxops.fuse` binds this when it lowers a call, so it is never differentiated.
fused_gemv_p = Op(
    Definition(
        "fused_gemv",
        _reference,
        _axes,
        _on_shard,
        {"pallas": pallas_kernel("jaxops._ops.gemv.pallas.fused", CODES_BESIDE_FP8)},
        reference_has_loops=True,
    )
)
