"""The elementwise work around a kernel's sums: its prologue and its epilogue.

A `Graph` holds that work as plain data, with no shapes. So it can be evaluated on a tile in
registers as well as on whole arrays, and equal graphs share one compiled kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._core.dtypes import DType, narrow, widen

_FLOAT32 = jnp.dtype(jnp.float32)

# By the names of JAX's primitives. Mosaic lowers each of these as accurately as XLA does.
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    "abs": lax.abs,
    "add": lax.add,
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
    "convert_element_type": lambda x: x,
    "cos": lax.cos,
    "div": lax.div,
    "eq": lax.eq,
    "erf": lax.erf,
    "exp": lax.exp,
    "exp2": lax.exp2,
    "ge": lax.ge,
    "gt": lax.gt,
    "le": lax.le,
    "log": lax.log,
    "logistic": lax.logistic,
    "lt": lax.lt,
    "max": lax.max,
    "min": lax.min,
    "mul": lax.mul,
    "ne": lax.ne,
    "neg": lax.neg,
    "not": lax.bitwise_not,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "or": lax.bitwise_or,
    "rsqrt": lax.rsqrt,
    "select_n": lax.select_n,
    "sin": lax.sin,
    "sqrt": lax.sqrt,
    "square": lambda x: x * x,
    "sub": lax.sub,
    "tanh": lax.tanh,
}


class Node(NamedTuple):
    """An operation, or a leaf: an "array", a "constant", or a value "given" by the kernel."""

    kind: str
    operands: tuple[int, ...]
    dtype: DType
    key: Any = None
    """An array's position, a constant in hexadecimal, or the name of what is given."""


@dataclasses.dataclass(frozen=True)
class Graph:
    """A node is known by its position, and comes after its operands."""

    nodes: tuple[Node, ...]

    def needed_for(self, wanted: Iterable[int]) -> list[int]:
        needed = set(wanted)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.nodes[number].operands)
        return sorted(needed)

    def keys(self, kind: str, *wanted: int) -> list[Any]:
        """Those of the leaves of one kind on which the wanted nodes depend."""
        nodes = (self.nodes[number] for number in self.needed_for(wanted))
        return [node.key for node in nodes if node.kind == kind]

    def dtype(self, number: int) -> DType:
        return self.nodes[number].dtype


@dataclasses.dataclass(frozen=True)
class Value:
    """A node while its graph is built. Arithmetic on it is float32, so formulas can take it."""

    builder: "GraphBuilder"
    number: int
    dtype: DType

    def __add__(self, other: "Value | float") -> "Value":
        return self.builder.apply("add", _FLOAT32, self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.builder.apply("mul", _FLOAT32, self, other)

    def astype(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        if self.dtype == jnp.bool:
            return self.builder.apply("select_n", dtype, self, 0.0, 1.0)
        if jnp.dtype(dtype) == jnp.bool:
            return self.builder.apply("ne", dtype, self, 0.0)
        return self.builder.apply("convert_element_type", dtype, self)


class GraphBuilder:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    @property
    def graph(self) -> Graph:
        return Graph(tuple(self._numbers))

    def array(self, position: int, dtype: DTypeLike) -> Value:
        return self._add(Node("array", (), jnp.dtype(dtype), position))

    def constant(self, value: float) -> Value:
        # As numbers, 0.0 would equal -0.0, and a NaN not even itself.
        return self._add(Node("constant", (), _FLOAT32, float(value).hex()))

    def given(self, name: Hashable) -> Value:
        return self._add(Node("given", (), _FLOAT32, name))

    def apply(self, operation: str, dtype: DTypeLike, *operands: Value | float) -> Value:
        """Computes in float32, and rounds to `dtype`."""
        values = (each if isinstance(each, Value) else self.constant(each) for each in operands)
        return self._add(Node(operation, tuple(each.number for each in values), jnp.dtype(dtype)))

    def _add(self, node: Node) -> Value:
        return Value(self, self._numbers.setdefault(node, len(self._numbers)), node.dtype)


@dataclasses.dataclass
class Evaluation:
    """Computes each node of a graph once, when it is first needed. Numbers are held in float32."""

    graph: Graph
    load: Callable[[int], jax.Array]
    """Gives the array at a position."""
    fill: Callable[[jax.Array], jax.Array]
    """Gives a scalar the shape of the other values."""
    widen: Callable[[jax.Array, DTypeLike], jax.Array]
    given: dict[Hashable, jax.Array] = dataclasses.field(default_factory=dict)
    _values: dict[int, jax.Array] = dataclasses.field(default_factory=dict)

    @classmethod
    def on_arrays(cls, graph: Graph, arrays: Any, shape: tuple[int, ...]) -> "Evaluation":
        fill = functools.partial(jnp.broadcast_to, shape=shape)
        return cls(graph, lambda position: fill(arrays[position]), fill, widen)

    def __getitem__(self, number: int) -> jax.Array:
        for each in self.graph.needed_for([number]):
            if each not in self._values:
                value, node = self.unrounded(each), self.graph.nodes[each]
                if node.dtype not in (jnp.bool, _FLOAT32):
                    value = self.widen(narrow(value, node.dtype), _FLOAT32)
                self._values[each] = value
        return self._values[number]

    def unrounded(self, number: int) -> jax.Array:
        """For a store, which rounds by itself."""
        node = self.graph.nodes[number]
        if node.kind == "array":
            return self.load(node.key)
        if node.kind == "constant":
            return self.fill(jnp.float32(float.fromhex(node.key)))
        if node.kind == "given":
            return self.given[node.key]
        operands = (self._values[n] if n in self._values else self[n] for n in node.operands)
        return OPERATIONS[node.kind](*operands)

    def can_compute(self, number: int) -> bool:
        return self.given.keys() >= set(self.graph.keys("given", number))
