"""Tensors that are read only when and as far as they are needed, and the safetensors files that hold them."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from jaxstream.errors import UserError, listing
from jaxstream.files import read_object, write_json
from jaxstream.model.layers import Shape
from jaxstream.model.weight_names import WeightNames, is_stacked
from jaxstream.weights import formats
from jaxstream.weights.formats import INDEX, SINGLE_FILE

Index = tuple[slice | int, ...]

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I64": np.int64}
_SHARD_BYTES = 2**30
_ERRORS_SHOWN = 20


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
            # The array is filled as it is read, so that the layers are never in memory twice.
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

    def with_mean_rows(self, count: int) -> "LazyTensor":
        """Grows to `count` rows. In `lm_head` a mean row never has the highest logit, so it is never chosen."""

        def read(index: Index) -> np.ndarray:
            rows = self.read(())
            mean = rows.mean(axis=0, dtype=np.float32).astype(self.dtype)
            return np.concatenate([rows, np.tile(mean, (count - len(rows), 1))])[index]

        return LazyTensor((count, *self.shape[1:]), self.dtype, read)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "LazyTensor":
        """Passes whatever is read through an elementwise function."""
        return replace(self, read=lambda index: function(self.read(index)))

    def cast(self, dtype: np.dtype) -> "LazyTensor":
        return replace(self.map(lambda array: array.astype(dtype, copy=False)), dtype=dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Tensors = Mapping[str, LazyTensor]


def to_files(tensors: Tensors, names: WeightNames) -> dict[str, LazyTensor]:
    """Turns our parameters into the tensors of Hugging Face files, which have one for each layer."""
    return {
        file_name: tensor.layer(layer) if is_stacked(name) else tensor
        for name, tensor in tensors.items()
        for layer, file_name in enumerate(names.file_names(name, tensor.shape))
    }


def from_files(
    files: Tensors, shapes: Mapping[str, Shape], names: WeightNames, origin: object, unused: Collection[str] = ()
) -> dict[str, LazyTensor]:
    """Gives the parameters in `shapes`. Every tensor in `files` must be part of one, or be named in `unused`."""
    keys = {name: names.file_names(name, shape) for name, shape in shapes.items()}
    wanted = {key: shape[1:] if is_stacked(name) else shape for name, shape in shapes.items() for key in keys[name]}
    errors = [f"{key} is unexpected" for key in files if key not in wanted and key not in unused]
    for key, shape in wanted.items():
        if key not in files:
            errors.append(f"{key} is missing")
        elif files[key].shape != shape:
            errors.append(f"{key} has shape {list(files[key].shape)}, and should have {list(shape)}")
        elif files[key].dtype.kind == "i":
            errors.append(f"{key} holds integers")
    layers = {name: [files[key] for key in keys[name] if key in files] for name in shapes}
    mixed = [name for name in shapes if len({layer.dtype for layer in layers[name]}) > 1]
    errors += [f"{keys[name][0]} has another dtype in other layers" for name in mixed]
    if len(errors) > _ERRORS_SHOWN:
        errors[_ERRORS_SHOWN:] = [f"and {len(errors) - _ERRORS_SHOWN} more"]
    if errors:
        raise UserError(listing(f"{origin}: the tensors do not fit the model:", errors))
    return {name: LazyTensor.stack(found) if is_stacked(name) else found[0] for name, found in layers.items()}


def no_safetensors(folder: Path, expected: str) -> UserError:
    return UserError(
        f"{folder} has no {expected}. Pickled weights (.bin, .pt, .pth) can run code and are never read; "
        "save them as safetensors first"
    )


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    """Maps the file. The library's `get_slice` would copy every byte, where a conversion writes from the mapping."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # The library checks the header.
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_size))
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is cut off or is not a safetensors file: {error}") from None
    (verify,) = formats.checksum_verifiers(path.parent, [path])

    def mapped(name: str, entry: dict[str, Any]) -> LazyTensor:
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} is {entry['dtype']}; only BF16, F16 and F32 weights can be read")
        shape, dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])

        def read(index: Index) -> np.ndarray:
            verify()
            # Each read has a mapping of its own, so that its pages leave the process with the array.
            return np.asarray(np.memmap(path, dtype, "r", 8 + header_size + entry["data_offsets"][0], shape)[index])

        return LazyTensor(shape, dtype, read)

    return {name: mapped(name, entry) for name, entry in header.items() if name != "__metadata__"}


def shards_in(folder: Path) -> list[str]:
    """Names the files that hold the weights of a Hugging Face model folder."""
    if (folder / INDEX).exists():
        weight_map = read_object(folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise UserError(f"{folder / INDEX} has no weight_map")
        return sorted(set(map(str, weight_map.values())))
    if not (folder / SINGLE_FILE).exists():
        raise no_safetensors(folder, f"{SINGLE_FILE} or {INDEX}")
    return [SINGLE_FILE]


def open_folder(folder: Path) -> dict[str, LazyTensor]:
    """Opens the tensors of a Hugging Face model folder, whether they are in one file or in shards."""
    tensors: dict[str, LazyTensor] = {}
    for shard in shards_in(folder):
        found = open_safetensors(folder / shard)
        if twice := found.keys() & tensors.keys():
            raise UserError(f"{folder / shard}: {min(twice)} is in an earlier shard too")
        tensors |= found
    return tensors


def split_into_shards(tensors: Tensors, max_bytes: int) -> list[dict[str, LazyTensor]]:
    """Each shard holds at most `max_bytes`, or a single tensor."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(tensors), get_storage_size=lambda x: x.bytes, filename_pattern="{suffix}", max_shard_size=max_bytes
    )
    return [{name: tensors[name] for name in names} for names in split.filename_to_tensors.values()]


def write_safetensors(path: Path, tensors: Tensors, *, checksummed: bool = False) -> None:
    arrays = {name: np.ascontiguousarray(tensor.read(())) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} could not be written: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library leaves it readable by its owner alone.
    if checksummed:
        formats.add_checksums(path.parent, [path])


def write_folder(folder: Path, tensors: Tensors, *, checksummed: bool = False) -> None:
    """Writes shards and their index, with one shard in memory at a time."""
    shards = split_into_shards(tensors, _SHARD_BYTES)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard, checksummed=checksummed)
        weight_map |= dict.fromkeys(shard, file)
    total = sum(tensor.bytes for tensor in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
