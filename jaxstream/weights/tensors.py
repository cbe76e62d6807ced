"""Tensors on disk, read only when and as far as they are needed."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from jaxstream.errors import UserError
from jaxstream.files import read_json, write_json

Index = tuple[slice | int, ...]

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I64": np.int64}
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2**30


@dataclass(frozen=True)
class Stored:
    """A tensor that is not in memory yet. `read(())` gives all of it, and any other index a part."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Stored":
        return cls(array.shape, array.dtype, array.__getitem__)

    @classmethod
    def stack(cls, layers: Sequence["Stored"]) -> "Stored":
        def read(index: Index) -> np.ndarray:
            which, rest = (index[0], index[1:]) if index else (slice(None), ())
            if isinstance(which, int):
                return layers[which].read(rest)
            return np.stack([layer.read(rest) for layer in layers[which]])

        return cls((len(layers), *layers[0].shape), layers[0].dtype, read)

    def layer(self, number: int) -> "Stored":
        return Stored(self.shape[1:], self.dtype, lambda index: self.read((number, *index)))


def open_safetensors(path: Path) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_size))
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is cut off or is not a safetensors file: {error}") from None

    def mapped(name: str, entry: dict[str, Any]) -> Stored:
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} is {entry['dtype']}; only BF16, F16 and F32 weights can be read")
        shape, dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])
        offset = 8 + header_size + entry["data_offsets"][0]
        # A mapping for each read, so that its pages leave the process with the array.
        return Stored(
            shape, dtype, lambda index: np.asarray(np.memmap(path, dtype, "r", offset, shape)[index])
        )

    return {name: mapped(name, entry) for name, entry in header.items() if name != "__metadata__"}


def open_folder(folder: Path) -> dict[str, Stored]:
    """The tensors of a Hugging Face model folder, whether in one file or in shards."""
    if (folder / _INDEX).exists():
        shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    elif (folder / "model.safetensors").exists():
        shards = ["model.safetensors"]
    else:
        raise UserError(
            f"{folder} has no model.safetensors or {_INDEX}. Pickled weights (.bin, .pt, .pth) can run code "
            "and are never read; save them as safetensors first"
        )
    return {name: tensor for shard in shards for name, tensor in open_safetensors(folder / shard).items()}


def groups(tensors: dict[str, Stored], limit: int = _SHARD_BYTES) -> list[list[str]]:
    """The names in order, in runs that each hold at most `limit` bytes or a single tensor."""
    runs: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        size = int(np.prod(tensor.shape)) * tensor.dtype.itemsize
        if size > room:
            runs.append([])
            room = limit
        runs[-1].append(name)
        room -= size
    return runs


def write_safetensors(path: Path, tensors: dict[str, Stored]) -> None:
    arrays = {name: np.ascontiguousarray(tensor.read(())) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})


def write_folder(
    folder: Path, tensors: dict[str, Stored], progress: Callable[[list], Iterable] = iter
) -> None:
    """Writes shards and their index, with one shard in memory at a time."""
    shards = groups(tensors)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(progress(shards), 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, {name: tensors[name] for name in names})
        weight_map |= dict.fromkeys(names, file)
    total = sum(int(np.prod(tensor.shape)) * tensor.dtype.itemsize for tensor in tensors.values())
    write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
