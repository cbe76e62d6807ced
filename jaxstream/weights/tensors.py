"""Tensors on disk, read only when and as far as they are needed."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from jaxstream.errors import UserError
from jaxstream.files import read_object, write_json
from jaxstream.weights import checksums

Index = tuple[slice | int, ...]

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I64": np.int64}
_SHARD_BYTES = 2**30


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is not in memory yet. `read(())` gives all of it, and any other index a part."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyTensor":
        return cls(array.shape, array.dtype, array.__getitem__)

    @classmethod
    def stack(cls, layers: Sequence["LazyTensor"]) -> "LazyTensor":
        def read(index: Index) -> np.ndarray:
            which, rest = (index[0], index[1:]) if index else (slice(None), ())
            if isinstance(which, int):
                return layers[which].read(rest)
            # Filled as it is read, so that the layers are never in memory twice.
            chosen, shape = layers[which], np.broadcast_to(0, layers[0].shape)[rest].shape
            stacked = np.empty((len(chosen), *shape), layers[0].dtype)
            for number, layer in enumerate(chosen):
                stacked[number] = layer.read(rest)
            return stacked

        return cls((len(layers), *layers[0].shape), layers[0].dtype, read)

    def layer(self, number: int) -> "LazyTensor":
        return LazyTensor(self.shape[1:], self.dtype, lambda index: self.read((number, *index)))

    def first_rows(self, count: int) -> "LazyTensor":
        def read(index: Index) -> np.ndarray:
            rows = range(count)[index[0]] if index else range(count)
            return self.read((rows if isinstance(rows, int) else slice(rows.start, rows.stop, rows.step), *index[1:]))

        return LazyTensor((count, *self.shape[1:]), self.dtype, read)

    def after(self, check: Callable[[], None]) -> "LazyTensor":
        """Calls `check` before each read."""

        def read(index: Index) -> np.ndarray:
            check()
            return self.read(index)

        return replace(self, read=read)

    def cast(self, dtype: np.dtype) -> "LazyTensor":
        return replace(self, dtype=dtype, read=lambda index: self.read(index).astype(dtype, copy=False))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def no_safetensors(folder: Path, expected: str) -> UserError:
    return UserError(
        f"{folder} has no {expected}. Pickled weights (.bin, .pt, .pth) can run code and are never read; "
        "save them as safetensors first"
    )


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_size))
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is cut off or is not a safetensors file: {error}") from None

    def mapped(name: str, entry: dict[str, Any]) -> LazyTensor:
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} is {entry['dtype']}; only BF16, F16 and F32 weights can be read")
        shape, dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])
        offset = 8 + header_size + entry["data_offsets"][0]
        # A mapping for each read, so that its pages leave the process with the array.
        return LazyTensor(shape, dtype, lambda index: np.asarray(np.memmap(path, dtype, "r", offset, shape)[index]))

    (verify,) = checksums.verifiers(path.parent, [path])
    return {name: mapped(name, entry).after(verify) for name, entry in header.items() if name != "__metadata__"}


def shards_in(folder: Path) -> list[str]:
    """The files that hold the weights of a Hugging Face model folder."""
    if (folder / INDEX).exists():
        weight_map = read_object(folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise UserError(f"{folder / INDEX} has no weight_map")
        return sorted(set(map(str, weight_map.values())))
    if not (folder / SINGLE_FILE).exists():
        raise no_safetensors(folder, f"{SINGLE_FILE} or {INDEX}")
    return [SINGLE_FILE]


def open_folder(folder: Path) -> dict[str, LazyTensor]:
    """The tensors of a Hugging Face model folder, whether in one file or in shards."""
    tensors: dict[str, LazyTensor] = {}
    for shard in shards_in(folder):
        found = open_safetensors(folder / shard)
        if twice := found.keys() & tensors.keys():
            raise UserError(f"{folder / shard}: {min(twice)} is in an earlier shard too")
        tensors |= found
    return tensors


def groups(tensors: Mapping[str, LazyTensor], limit: int = _SHARD_BYTES) -> list[list[str]]:
    """The names in order, in runs that each hold at most `limit` bytes or a single tensor."""
    runs: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.bytes > room or not runs:
            runs.append([])
            room = limit
        runs[-1].append(name)
        room -= tensor.bytes
    return runs


def write_safetensors(path: Path, tensors: dict[str, LazyTensor]) -> None:
    arrays = {name: np.ascontiguousarray(tensor.read(())) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} could not be written: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library leaves it readable by its owner alone


def write_folder(folder: Path, tensors: dict[str, LazyTensor], *, checksummed: bool = False) -> None:
    """Writes shards and their index, with one shard in memory at a time."""
    shards = groups(tensors)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, {name: tensors[name] for name in names})
        if checksummed:
            checksums.add(folder, [folder / file])
        weight_map |= dict.fromkeys(names, file)
    total = sum(tensor.bytes for tensor in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
