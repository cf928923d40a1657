"""Parts a call's arrays, which are traced, from its other arguments, which stay as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class Arguments(NamedTuple):
    """All but the arrays. It can be a static argument of `jit`."""

    tree: Any
    leaves: tuple[tuple[type, Any] | None, ...]
    """None stands for an array. The types tell 1 from 1.0 and True."""

    @staticmethod
    def split(arguments: Any) -> tuple["Arguments", list[Any]]:
        leaves, tree = jax.tree.flatten(arguments)
        others = tuple(None if _is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        return Arguments(tree, others), list(filter(_is_array, leaves))

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten(leaf[1] if leaf else next(remaining) for leaf in self.leaves)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return True
    return hasattr(leaf, "shape") and not isinstance(leaf, type) and not jax.numpy.isscalar(leaf)
