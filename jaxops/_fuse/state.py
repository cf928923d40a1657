"""What a traced function does to its arguments. It gets copies, so a change could be lost.

Flax NNX changes its objects in place, and those changes are carried back. Any other is an error.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    """The arguments of a call as a pytree, in which NNX objects still share their variables."""

    others: list[Any]
    """The leaves, with None for each NNX object."""
    state: Any
    tree: Any = dataclasses.field(metadata={"static": True})
    graph: Any = dataclasses.field(metadata={"static": True})


def call_on_copy(run: Callable[[Copy], tuple[Any, Any]], args: Any, kwargs: Any) -> Any:
    """`run` is a traced `call_and_find_changes`."""
    leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx)
    objects = list(filter(_is_nnx, leaves))
    graph, state = _nnx().split(objects, graph=True) if objects else (None, None)
    result, changes = run(Copy([None if _is_nnx(x) else x for x in leaves], state, tree, graph))
    if changes:
        _nnx().update(objects, changes)
    return result


def call_and_find_changes(fn: Callable[..., Any], copy: Copy) -> tuple[Any, Any]:
    objects = _nnx().merge(copy.graph, copy.state, copy=True) if copy.graph else []
    remaining = iter(objects)
    leaves = [next(remaining) if each is None else each for each in copy.others]
    args, kwargs = copy.tree.unflatten(leaves)
    result = fn(*args, **kwargs)

    after, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx)
    graph, state = _nnx().split(objects, graph=True) if objects else (None, None)
    if tree != copy.tree or graph != copy.graph or not _are_same(after, leaves):
        raise TypeError(
            "A fused function changed one of its arguments, and the caller would not see that. "
            "Return the new value, or keep it in a Flax variable that exists before the call."
        )
    return result, _changes(copy.state, state) if objects else None


def _changes(before: Any, after: Any) -> Any:
    pairs = zip(_nnx().to_flat_state(before), _nnx().to_flat_state(after), strict=True)
    return _nnx().from_flat_state(
        [
            (path, new)
            for (_, old), (path, new) in pairs
            if not _are_same(*map(jax.tree.leaves, (old, new)))
        ]
    )


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _nnx() -> Any:
    """Flax is an extra. A program that has not imported it holds none of its objects."""
    return sys.modules.get("flax.nnx")


def _is_nnx(value: Any) -> bool:
    return bool(_nnx()) and isinstance(value, _nnx().Pytree | _nnx().Variable)
