"""Writes an opened model in one of the three formats, a tensor at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxstream import console
from jaxstream.config import Target
from jaxstream.weights import card, checksums, converted, destination, export_hf, export_peft, training_videos
from jaxstream.weights.description import read_description
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import Index, LazyTensor

_WRITERS = {"jaxstream": converted, "hf": export_hf, "peft": export_peft}


def _counted(tensor: LazyTensor, count: Callable[[int], object]) -> LazyTensor:
    def read(index: Index) -> np.ndarray:
        array = tensor.read(index)
        count(array.nbytes)
        return array

    return replace(tensor, read=read)


def _finite(tensor: LazyTensor, name: str, folder: Path) -> LazyTensor:
    def read(index: Index) -> np.ndarray:
        if not np.isfinite(array := tensor.read(index)).all():
            raise checksums.Damaged(f"{folder} is damaged: {name} holds values that are not finite")
        return array

    return replace(tensor, read=read)


def write(source: ModelSource, kind: Target, folder: Path, name: str, check: Callable[[], None] = lambda: None) -> None:
    """Replaces the conversion in `folder`, unless `check` raises just before. The model card calls the model `name`."""
    writer = _WRITERS[kind]
    tensors = writer.tensors_of(source)
    # A conversion of format 1 has no checksums, and new ones must not vouch for plain damage.
    if source.history and (described := read_description(source.history)) and described.format == 1:
        tensors = {key: _finite(tensor, key, source.history) for key, tensor in tensors.items()}
    size = sum(tensor.bytes for tensor in tensors.values())
    with (
        destination.building(folder, size) as partial,
        console.progress(total=size, unit="B", unit_scale=True, desc="Converting") as bar,
    ):
        card.write(source, kind, partial, name)
        writer.write(source, {key: _counted(tensor, bar.update) for key, tensor in tensors.items()}, partial)
        checksums.add(partial, partial.glob("*.safetensors"))
        training_videos.write(partial, training_videos.read(source.history))
        check()
