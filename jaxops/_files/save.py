"""Writes arrays and `Quantized` matrices to a safetensors file."""

import os
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxops._core.dtypes import as_numpy
from jaxops._core.quantized import Quantized
from jaxops._files import native
from jaxops._files.shards import DTYPES, import_safetensors


def save_safetensors(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes a file that `load_safetensors` reads back bit for bit.

    The file names the format of each `Quantized`. It takes the place of an older one only once it
    is whole and on the disk.

    Args:
      path: The file to write.
      tensors: Arrays and `Quantized` ones by name. Flatten a nested tree first.
    """
    safetensors = import_safetensors()
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; pass a dict of names and arrays.")
    path = pathlib.Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as model.safetensors.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    arrays, records = {}, {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"{name!r} cannot name a tensor; use a string other than __metadata__.")
        parts = {"": tensor}
        if isinstance(tensor, Quantized):
            parts, records[name] = native.describe(tensor)
        for suffix, part in parts.items():
            if suffix and name + suffix in tensors:
                raise ValueError(f"{name}{suffix} is needed for a part of {name}; rename it.")
            arrays[name + suffix] = _on_host(name + suffix, part)
    # The library's own file is private to its owner, and may not have reached the disk.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, "draft")
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, draft, native.metadata(records))
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        with draft.open("rb+") as file:
            os.fsync(file)
        draft.chmod(mode)
        draft.replace(path)


def _on_host(name: str, tensor: Any) -> np.ndarray:
    array = as_numpy(name, tensor)
    if array.dtype.newbyteorder("=") not in DTYPES.values():
        found = f"a {type(tensor).__name__}" if array.dtype == object else array.dtype
        raise TypeError(f"{name} is {found}; pass a Quantized, or an array that safetensors holds.")
    # The library writes the buffer as it lies, whatever its strides.
    return np.asarray(array, order="C")
