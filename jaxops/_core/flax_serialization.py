"""Teaches `flax.serialization` about `Quantized`.

Flax keeps a registry of its own. It is optional and slow to import, so the entry is made whenever
the program imports it, before or after jaxops.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from jaxops._core.quantized import Quantized

_MODULE = "flax.serialization"


def register() -> None:
    if module := sys.modules.get(_MODULE):
        _register_in(module)
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


class _RegisterOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _MODULE and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register_in(module)

        spec.loader.exec_module = execute_and_register
        return spec


def _register_in(module: ModuleType) -> None:
    module.register_serialization_state(Quantized, _to_state_dict, _from_state_dict, override=True)


def _to_state_dict(quantized: Quantized) -> dict[str, Any]:
    return {key.name: leaf for key, leaf in quantized.tree_flatten_with_keys()[0]}


def _from_state_dict(template: Quantized, state: dict[str, Any]) -> Quantized:
    keys, (_, storage) = list(_to_state_dict(template)), template.tree_flatten()
    if set(state) != set(keys):
        raise ValueError(f"The saved Quantized has {sorted(state)}, and the target {sorted(keys)}.")
    return Quantized.tree_unflatten(storage, [state[key] for key in keys])
