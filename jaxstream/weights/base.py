"""Opens a base model from a Hugging Face folder, through the backbone that its config.json calls for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.backbones import backbone_for
from jaxstream.model.layers import Shape
from jaxstream.model.network import parameter_shapes
from jaxstream.model.spec import BaseFiles, FileMap
from jaxstream.model.weight_names import TOWER, part_of
from jaxstream.weights import description
from jaxstream.weights.description import Description, Origin, read_description
from jaxstream.weights.hub import lasting_name, local_folder
from jaxstream.weights.names import from_files
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import INDEX, SINGLE_FILE, LazyTensor, open_folder, open_safetensors, shards_in

HEADS_FILE = "heads.safetensors"


def open_base(
    base: str | Path, tower: str | Path | None = None, *, weights: bool = True, whole: bool = True
) -> ModelSource:
    """`base` is a LLaVA-OneVision model, or a Qwen2 or Llama model to which `tower` adds a SigLIP.

    Without `weights` only configs and the tokenizer are fetched and read, which is enough to plan a run.
    Without `whole` nothing that it leaves unused is refused, as a run of format 1 may have started from it so.
    """
    folder = local_folder(base, weights=False)
    backbone = backbone_for(read_object(folder / "config.json"), folder / "config.json")  # before a large download
    folder = local_folder(base, weights=weights)
    files = open_folder(folder) if weights else {}
    if whole:
        _check_nothing_unused(folder)
    spec, file_map = backbone.from_files(_base_files(folder, files, strict=whole))
    if tower and spec.tower:
        raise UserError(f"{base} has its own vision tower, so {tower} cannot be added; unset model.tower")
    shapes = parameter_shapes(spec)
    tensors = from_files(files, shapes, file_map.names, folder, file_map.unused) if weights else _zeros(shapes)
    came_from = Origin(
        base=lasting_name(base),
        tower=lasting_name(tower) if tower else None,
        names=file_map.names.style,
        sample=sample_of(tensors) if weights else (),
    )
    unused = _kept(files, file_map)
    source = ModelSource(spec, tensors, Tokenizer.load(folder), unused=unused, origin=came_from, companions=folder)
    try:
        source.chat_template()
    except UserError as error:
        raise UserError(f"{folder}: {error}") from None
    if (described := read_description(folder)) and described.kind == "hf":
        source = _with_heads(source, folder, described, weights)
    return _with_tower(source, local_folder(tower, weights=weights), weights, whole) if tower else source


def _base_files(folder: Path, files: Mapping[str, LazyTensor], strict: bool) -> BaseFiles:
    def vocab_size() -> int:
        """A run can be planned without the weights, and then the tokenizer has to tell."""
        with suppress(UserError):
            for name, tensor in (files or open_folder(folder)).items():
                if name.endswith("embed_tokens.weight") and tensor.shape:
                    return tensor.shape[0]
        return Tokenizer.load(folder).size

    def locate(name: str) -> Path:
        return local_folder(folder / name if (folder / name).is_dir() else name, weights=False)

    return BaseFiles(folder / "config.json", read_object(folder / "config.json"), files, vocab_size, locate, strict)


def _kept(files: Mapping[str, LazyTensor], file_map: FileMap) -> dict[str, LazyTensor]:
    return {stored: files[name] for name, stored in file_map.unused.items() if stored}


def _check_nothing_unused(folder: Path) -> None:
    """Refuses the files that would make PyTorch compute another function than we do."""
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in shards_in(folder):
        raise UserError(f"{folder} has two sets of weights, {SINGLE_FILE} and those of {INDEX}; remove one")
    if (folder / HEADS_FILE).exists() and not (folder / description.FILE).exists():
        raise UserError(f"{folder / HEADS_FILE} cannot be used without the {description.FILE} that was written with it")


def sample_of(tensors: Mapping[str, LazyTensor]) -> tuple[float, ...]:
    return tuple(tensors["decoder.layers.down_proj.weight"].read((0, 0, slice(32))).astype(float).tolist())


def _with_heads(source: ModelSource, folder: Path, described: Description, weights: bool) -> ModelSource:
    """Adds what one of our own exports keeps beside the files that transformers reads."""
    spec, path = source.spec.with_options_of(described.spec).replace(heads=described.spec.heads), folder / HEADS_FILE
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if part_of(name) == "heads"}
    heads = (
        from_files(open_safetensors(path), shapes, spec.stored_names, path) if weights and shapes else _zeros(shapes)
    )
    origin = source.origin.with_changed(*heads, training=described.origin.training)
    tensors = {**source.tensors, **heads}
    return replace(source, spec=spec, tensors=tensors, usage=described.usage, origin=origin, history=folder)


def _zeros(shapes: dict[str, Shape]) -> dict[str, LazyTensor]:
    return {name: LazyTensor.of(np.broadcast_to(np.float32(0), shape)) for name, shape in shapes.items()}


def _with_tower(source: ModelSource, folder: Path, weights: bool, whole: bool) -> ModelSource:
    files = open_folder(folder) if weights else {}
    spec, file_map = source.spec.with_tower(_base_files(folder, files, strict=whole))
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(TOWER)}
    tower = from_files(files, shapes, file_map.names, folder, file_map.unused) if weights else _zeros(shapes)
    unused = {**source.unused, **_kept(files, file_map)}
    return replace(source, spec=spec, tensors={**source.tensors, **tower}, unused=unused)
