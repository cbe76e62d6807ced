"""Opens a base model in any of its layouts: lmms-lab, transformers, or separate parts."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.layers import Shape
from jaxstream.model.network import TOWER, parameter_shapes
from jaxstream.model.spec import SHAPES, ModelSpec, TowerSpec
from jaxstream.weights import description, hf_config
from jaxstream.weights.description import Description, Origin, read_description
from jaxstream.weights.hub import lasting_name, local_folder
from jaxstream.weights.names import (
    EMBEDDINGS,
    LM_HEAD,
    LMMS,
    TRANSFORMERS,
    WeightNames,
    detect_layout,
    from_files,
    part_of,
)
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import INDEX, SINGLE_FILE, LazyTensor, open_folder, open_safetensors, shards_in

HEADS_FILE = "heads.safetensors"

_UNUSED = re.compile(
    r"(^|\.)(image_newline|position_ids|rotary_emb\.inv_freq|post_layernorm\.\w+)$"
    r"|(^|vision_model\.|vision_tower\.)head\."
)
_SIGLIP_TEXT = re.compile(r"text_model\.|logit_(scale|bias)$")


def open_base(
    base: str | Path, tower: str | Path | None = None, *, weights: bool = True, whole: bool = True
) -> ModelSource:
    """`base` is a LLaVA-OneVision model, or a Qwen2 or Llama model to which `tower` adds a SigLIP.

    Without `weights` only configs and the tokenizer are fetched and read, which is enough to plan a run.
    Without `whole` nothing that it leaves unused is refused, as a run of format 1 may have started from it so.
    """
    folder = local_folder(base, weights=weights)
    origin = folder / "config.json"
    config = read_object(origin)
    files = open_folder(folder) if weights else {}
    text_config, tower_spec, layout = hf_config.text_config(config, origin), None, LMMS
    if whole:
        _check_nothing_unused(folder, config, tower)
    if config.get("model_type") == "llava_onevision":
        tower_spec, layout = hf_config.tower_spec(config.get("vision_config") or {}, origin), TRANSFORMERS
    elif hf_config.is_lmms(config):
        tower_spec = _named_tower(config["mm_vision_tower"], folder)
        # LLaVA removed the tower's last layer before it trained and saved the rest.
        held = sum(name.startswith(LMMS.tower) and name.endswith("layer_norm1.weight") for name in files)
        tower_spec = tower_spec.model_copy(update={"num_layers": held or tower_spec.num_layers})
    if tower and tower_spec:
        raise UserError(f"{base} has its own vision tower, so {tower} cannot be added; unset model.tower")

    is_lmms = layout == LMMS
    layout = detect_layout(files, layout)
    may_tie = config.get("tie_word_embeddings") or text_config.get("tie_word_embeddings")
    tied = bool(may_tie) and layout.file_name(LM_HEAD) not in files
    tokenizer = Tokenizer.load(folder)
    if text_config.get("vocab_size") is None:
        text_config = {**text_config, "vocab_size": _embedding_rows(folder, files) or tokenizer.size}
    spec = ModelSpec(
        decoder=hf_config.decoder_spec(text_config, origin, tied=tied),
        tower=tower_spec,
        pooling=config.get("mm_spatial_pool_mode") or "bilinear",
    )
    unused = {name: tensor for name, tensor in files.items() if _UNUSED.search(name)}
    shapes = parameter_shapes(spec)
    tensors = from_files(files, shapes, layout, folder, unused) if weights else _zeros(shapes)
    came_from = Origin(
        base=lasting_name(base),
        tower=lasting_name(tower) if tower else None,
        names="lmms" if is_lmms else "transformers",
        sample=sample_of(tensors) if weights else (),
    )
    unused = _renamed(unused, layout)
    source = ModelSource(spec, tensors, tokenizer, unused=unused, origin=came_from, companions=folder)
    if (described := read_description(folder)) and described.kind == "hf":
        source = _with_heads(source, folder, described, weights)
    return _with_tower(source, local_folder(tower, weights=weights), weights) if tower else source


def _check_nothing_unused(folder: Path, config: Mapping[str, Any], tower: str | Path | None) -> None:
    """Refuses the files and settings that would make PyTorch compute another function than we do."""
    hf_config.require(config, folder / "config.json", mm_resampler_type=(None,))
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in shards_in(folder):
        raise UserError(f"{folder} has two sets of weights, {SINGLE_FILE} and those of {INDEX}; remove one")
    if (folder / HEADS_FILE).exists() and not (folder / description.FILE).exists():
        raise UserError(f"{folder / HEADS_FILE} cannot be used without the {description.FILE} that was written with it")
    if tower and (path := local_folder(tower, weights=False) / "preprocessor_config.json").exists():
        half = (0.5, [0.5] * 3)
        hf_config.require(read_object(path), path, image_mean=half, image_std=half, do_normalize=(True,))


def _embedding_rows(folder: Path, files: Mapping[str, LazyTensor]) -> int | None:
    """None if the weights are not on disk, as they need not be to plan a run."""
    with suppress(UserError):
        files = files or open_folder(folder)
    found = files.get(detect_layout(files, LMMS).file_name(EMBEDDINGS))
    return found.shape[0] if found and found.shape else None


def sample_of(tensors: Mapping[str, LazyTensor]) -> tuple[float, ...]:
    return tuple(tensors["decoder.layers.down_proj.weight"].read((0, 0, slice(32))).astype(float).tolist())


def _renamed(unused: Mapping[str, LazyTensor], layout: WeightNames) -> dict[str, LazyTensor]:
    """Under their names in the transformers layout."""

    def rename(name: str) -> str:
        if name.endswith("image_newline"):
            return "image_newline"
        if name.startswith(layout.tower):
            return TRANSFORMERS.tower + name.removeprefix(layout.tower)
        return TRANSFORMERS.decoder + name.removeprefix(layout.decoder)

    return {rename(name): tensor for name, tensor in unused.items()}


def _with_heads(source: ModelSource, folder: Path, described: Description, weights: bool) -> ModelSource:
    """Adds what one of our own exports keeps beside the files that transformers reads."""
    kept = {key: getattr(described.spec, key) for key in ("heads", "pooling", "pool_stride")}
    spec, path = source.spec.model_copy(update=kept), folder / HEADS_FILE
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if part_of(name) == "heads"}
    heads = from_files(open_safetensors(path), shapes, LMMS, path) if weights and shapes else _zeros(shapes)
    origin = source.origin.with_changed(*heads, training=described.origin.training)
    tensors = {**source.tensors, **heads}
    return replace(source, spec=spec, tensors=tensors, usage=described.usage, origin=origin, history=folder)


def _zeros(shapes: dict[str, Shape]) -> dict[str, LazyTensor]:
    return {name: LazyTensor.of(np.broadcast_to(np.float32(0), shape)) for name, shape in shapes.items()}


def _siglip_config(folder: Path) -> TowerSpec:
    origin = folder / "config.json"
    config: dict[str, Any] = read_object(origin)
    hf_config.require(config, origin, model_type=("siglip", "siglip_vision_model"))
    return hf_config.tower_spec(config.get("vision_config", config), origin)


def _named_tower(name: str, base_folder: Path) -> TowerSpec:
    """The tower that an lmms-lab config names and does not describe."""
    if name.rstrip("/").endswith("siglip-so400m-patch14-384") and (known := SHAPES["7b"].tower):
        return known
    return _siglip_config(local_folder(base_folder / name if (base_folder / name).is_dir() else name, weights=False))


def _with_tower(source: ModelSource, folder: Path, weights: bool) -> ModelSource:
    """Adds a SigLIP model's tower, less its last layer and pooling head, as LLaVA does."""
    whole = _siglip_config(folder)
    spec = source.spec.model_copy(update={"tower": whole.model_copy(update={"num_layers": whole.num_layers - 1})})
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(TOWER)}
    tower, unused = _zeros(shapes), dict(source.unused)
    if weights:
        files = {name: tensor for name, tensor in open_folder(folder).items() if not _SIGLIP_TEXT.match(name)}
        layout = detect_layout(files, LMMS)
        last_layer = f"{layout.tower}encoder.layers.{whole.num_layers - 1}."
        dropped = {name for name in files if _UNUSED.search(name) or name.startswith(last_layer)}
        tower = from_files(files, shapes, layout, folder, dropped)
        unused |= _renamed({name: files[name] for name in files if "post_layernorm." in name}, layout)
    return replace(source, spec=spec, tensors={**source.tensors, **tower}, unused=unused)
