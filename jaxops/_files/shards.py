"""Finds a checkpoint's safetensors files, and reads one tensor at a time from them."""

import contextlib
import json
import math
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._core.dtypes import DType
from jaxops._core.shapes import Shape
from jaxops._files.buffers import aligned_empty

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NUMBERED = re.compile(r"(.*-)(\d+)-of-(\d+)\.safetensors")


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    file: BinaryIO
    offset: int
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        # The library reads no fp8 into NumPy, and its memory map would count as memory in use.
        octets = aligned_empty((self.nbytes,), np.dtype(np.uint8))
        self.file.seek(self.offset)
        if self.file.readinto(octets) != self.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"{self.file.name} was cut short while it was being read.")
        return octets.view(self.dtype).reshape(self.shape)


class Shard(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def import_safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError(
            "Checkpoints need the package safetensors: pip install 'safetensors>=0.8', or install "
            "jaxops with its safetensors extra."
        ) from error
    return safetensors


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


@contextlib.contextmanager
def open_shards(path: pathlib.Path) -> Iterator[list[Shard]]:
    """Checks all the files before any tensor is read. They stay open, in case one is replaced."""
    paths, index = _find(path) if path.is_dir() else ([path], {})
    if missing := [str(each) for each in paths if not each.is_file()]:
        raise FileNotFoundError(f"The checkpoint lacks {', '.join(missing)}.")
    with contextlib.ExitStack() as stack:
        shards = {each: _read_header(stack.enter_context(each.open("rb"))) for each in paths}
        for name, file in index.items():
            if name not in shards[file].tensors:
                raise ValueError(f"{file} lacks {name}, which the index places there.")
        homes: dict[str, pathlib.Path] = {}
        for file, shard in shards.items():
            for name in list(shard.tensors):
                if index.get(name, file) != file:
                    del shard.tensors[name]
                elif homes.setdefault(name, file) != file:
                    raise ValueError(f"{name} is in both {homes[name]} and {file}.")
        yield list(shards.values())


def _find(folder: pathlib.Path) -> tuple[list[pathlib.Path], dict[str, pathlib.Path]]:
    """The files, and the file of each tensor if an index lists them. The order is transformers'."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"], {}
    indexes = _visible(folder, "model.safetensors.index.json") or _visible(
        folder, "*.safetensors.index.json"
    )
    if len(indexes) == 1:
        places = read_json(indexes[0]).get("weight_map")
        if not isinstance(places, dict) or {type(file) for file in places.values()} != {str}:
            raise ValueError(f"{indexes[0]} needs a weight_map from tensors to file names.")
        index = {name: folder / file for name, file in places.items()}
        return sorted(set(index.values())), index
    files = _visible(folder, "*.safetensors")
    if not files:
        raise FileNotFoundError(f"{folder} has no .safetensors file.")
    expected = files[:1]
    if numbered := _NUMBERED.fullmatch(files[0].name):
        stem, first, count = numbered.groups()
        numbers = range(min(int(first), 1), int(count) + 1)
        expected = [folder / f"{stem}{n:0{len(first)}}-of-{count}.safetensors" for n in numbers]
    if not set(files) <= set(expected):
        names = ", ".join(file.name for file in files)
        raise ValueError(f"{folder} has no single index for {names}; pass one of the files.")
    return expected, {}


def _visible(folder: pathlib.Path, pattern: str) -> list[pathlib.Path]:
    """macOS leaves a hidden "._" file beside each file that it copies to another file system."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _read_header(file: BinaryIO) -> Shard:
    safetensors = import_safetensors()
    try:
        header = safetensors.safe_open(file.name, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file.name} is cut short, or is no safetensors file: {error}") from None
    # The library has checked that the tensors follow one another up to the end of the file.
    tensors, offset = {}, os.fstat(file.fileno()).st_size
    with header:
        for name in reversed(header.offset_keys()):
            entry = header.get_slice(name)
            if entry.get_dtype() not in DTYPES:
                raise ValueError(
                    f"{name} in {file.name} has the unknown dtype {entry.get_dtype()}."
                )
            stored = Stored(file, 0, DTYPES[entry.get_dtype()], tuple(entry.get_shape()))
            offset -= stored.nbytes
            tensors[name] = stored._replace(offset=offset)
        return Shard(tensors, header.metadata() or {})
