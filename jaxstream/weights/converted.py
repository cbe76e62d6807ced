"""Converted folders: a whole model in Orbax, which needs no other files."""

from collections.abc import Mapping
from pathlib import Path

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.model.network import parameter_shapes
from jaxstream.weights import companions, orbax_io
from jaxstream.weights.description import Description
from jaxstream.weights.names import TRANSFORMERS, from_files, part_of, to_files
from jaxstream.weights.source import Source
from jaxstream.weights.tensors import Stored, groups

_BRANCH = "weights"
_ORIGINAL = "original"
_PART_BYTES = 2**30


def _part(folder: Path, number: int) -> Path:
    return folder / "weights" / f"part-{number:03d}"


def tensors_of(source: Source) -> dict[str, Stored]:
    """One array for each layer, so that neither writing nor reading holds a whole stack."""
    return to_files(source.tensors, TRANSFORMERS) | dict(source.unused)


def write(source: Source, tensors: Mapping[str, Stored], folder: Path) -> None:
    parts = groups(tensors, _PART_BYTES)
    for number, names in enumerate(parts):
        orbax_io.write_sliceable(_part(folder, number), _BRANCH, {name: tensors[name].read(()) for name in names})
    source.tokenizer.save(folder)
    companions.copy(source.companions, folder / _ORIGINAL, "config.json")
    source.description("jaxstream").model_copy(update={"parts": len(parts)}).write(folder)


def open_converted(folder: Path, described: Description) -> Source:
    files: dict[str, Stored] = {}
    for number in range(described.parts):
        files |= orbax_io.open_sliceable(_part(folder, number), _BRANCH)
    shapes, origin = parameter_shapes(described.spec), described.origin
    if origin.tower:  # separate parts have a projector only once it is trained
        shapes = {
            name: shape for name, shape in shapes.items() if part_of(name) != "projector" or name in origin.changed
        }
    used = {key for name, shape in shapes.items() for key in TRANSFORMERS.file_names(name, shape)}
    unused = {name: tensor for name, tensor in files.items() if name not in used}
    return Source(
        described.spec,
        from_files(files, shapes, TRANSFORMERS, folder, unused),
        Tokenizer.load(folder),
        described.usage,
        unused,
        origin,
        companions=folder / _ORIGINAL,
        history=folder,
    )
