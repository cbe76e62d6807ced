"""Converted folders: a whole model in Orbax, which needs no other files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import part_of
from jaxstream.weights import checksums, companions, orbax_io
from jaxstream.weights.description import Description
from jaxstream.weights.fingerprint import digest_of
from jaxstream.weights.names import from_files, to_files
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import LazyTensor, groups

_BRANCH = "weights"
_ORIGINAL = "original"
_PART_BYTES = 2**30


def _part(folder: Path, number: int) -> Path:
    return folder / "weights" / f"part-{number:03d}"


def tensors_of(source: ModelSource) -> dict[str, LazyTensor]:
    """One array for each layer, so that neither writing nor reading holds a whole stack."""
    return to_files(source.tensors, source.spec.stored_names) | dict(source.unused)


def _write_part(folder: Path, number: int, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Returns the arrays' digests for the fingerprint."""
    orbax_io.write_sliceable(_part(folder, number), _BRANCH, arrays)
    checksums.add(folder, orbax_io.files(_part(folder, number)))
    return {name: digest_of(LazyTensor.of(array)) for name, array in arrays.items()}


def write(source: ModelSource, tensors: Mapping[str, LazyTensor], folder: Path) -> None:
    parts = groups(tensors, _PART_BYTES)
    digests: dict[str, str] = {}
    for number, names in enumerate(parts):
        digests |= _write_part(folder, number, {name: tensors[name].read(()) for name in names})
    source.tokenizer.save(folder)
    companions.copy(source.companions, folder / _ORIGINAL, "config.json")
    source.description("jaxstream").model_copy(update={"parts": len(parts), "digests": digests}).write(folder)


def open_converted(folder: Path, described: Description) -> ModelSource:
    files: dict[str, LazyTensor] = {}
    parts = [_part(folder, number) for number in range(described.parts)]
    for part, verify in zip(parts, checksums.verifiers(folder, parts), strict=True):
        files |= {name: tensor.after(verify) for name, tensor in orbax_io.open_sliceable(part, _BRANCH).items()}
    names = described.spec.stored_names
    shapes, origin = parameter_shapes(described.spec), described.origin
    if origin.tower:  # separate parts have a projector only once it is trained
        shapes = {
            name: shape for name, shape in shapes.items() if part_of(name) != "projector" or name in origin.changed
        }
    used = {key for name, shape in shapes.items() for key in names.file_names(name, shape)}
    unused = {name: tensor for name, tensor in files.items() if name not in used}
    tensors = from_files(files, shapes, names, folder, unused)
    digests = {
        tensors[name]: [described.digests[key] for key in keys]
        for name, shape in shapes.items()
        if set(keys := names.file_names(name, shape)) <= described.digests.keys()
    }
    return ModelSource(
        described.spec,
        tensors,
        Tokenizer.load(folder),
        described.usage,
        unused,
        origin,
        companions=folder / _ORIGINAL,
        history=folder,
        digests=digests,
    )
