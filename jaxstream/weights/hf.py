"""Folders that transformers loads: opens one as a base, and writes one with LoRA merged in."""

import math
import reprlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.config import Usage
from jaxstream.data.tokenizer import GENERATION, SETTINGS, TEMPLATE, Tokenizer
from jaxstream.errors import UserError
from jaxstream.files import read_object, write_json, write_text
from jaxstream.model.backbones import backbone_for
from jaxstream.model.lora import merge
from jaxstream.model.network import parameter_shapes
from jaxstream.model.spec import BaseFiles, FileMap, ModelSpec
from jaxstream.model.weight_names import EMBEDDINGS, TOWER, part_of
from jaxstream.weights import formats, score
from jaxstream.weights.formats import CONFIG, DESCRIPTION, HEADS, INDEX, PROCESSOR_TEMPLATE, SINGLE_FILE
from jaxstream.weights.hub import lasting_name, local_folder
from jaxstream.weights.source import Description, ModelSource, Origin
from jaxstream.weights.tensors import (
    Index,
    LazyTensor,
    Tensors,
    from_files,
    open_folder,
    open_safetensors,
    shards_in,
    to_files,
    write_folder,
    write_safetensors,
)

_KEPT_KEYS = ("max_position_embeddings", "bos_token_id", "pad_token_id")
_MOST_VALUES_IN_FLOAT32 = 2_500_000_000
"""A model up to this size may run on a CPU in float32, so it is exported without the noise of rounding to bf16."""
_Parser = Callable[[BaseFiles], tuple[ModelSpec, FileMap]]


def open_base(
    base: str | Path, tower: str | Path | None = None, *, weights: bool = True, whole: bool = True
) -> ModelSource:
    """Opens `base` through the backbone that its config calls for. `tower` adds vision to a text-only model.

    Without `weights` only configs and the tokenizer are fetched and read, which is enough to plan a run.
    Without `whole` nothing that is left unused is refused, as a run of format 1 may have started from it so.
    """
    # The small files alone are tried first, so that an unsupported model is refused before a large download.
    folder = local_folder(base, weights=False)
    backbone = backbone_for(read_object(folder / CONFIG), folder / CONFIG, strict=whole)
    if (described := Description.find(folder)) and described.kind == "hf":
        backbone = type(described.spec)  # Two families may export one kind of config.json.
    spec, _ = backbone.from_files(_base_files(folder, {}, whole))
    if tower and spec.tower:
        raise UserError(f"{base} has its own vision tower, so {tower} cannot be added; unset model.tower")
    if tower:
        spec.with_tower(_base_files(local_folder(tower, weights=False), {}, whole))
    source = ModelSource(
        spec, {}, Tokenizer.load(folder), Usage(system=spec.template.default_system), base_folder=folder
    )
    try:
        source.chat_template()
    except UserError as error:
        raise UserError(f"{folder}: {error}") from None

    def with_files(source: ModelSource, place: str | Path, parse: _Parser, prefix: str) -> tuple[ModelSource, FileMap]:
        folder = local_folder(place, weights=weights)
        files = open_folder(folder) if weights else {}
        spec, file_map = parse(_base_files(folder, files, whole))
        return _with_part(source, spec, prefix, files if weights else None, file_map, folder), file_map

    source, file_map = with_files(source, base, backbone.from_files, "")
    if whole:
        _check_nothing_unused(folder)
    sample = sample_of(source.tensors) if weights else ()
    origin = Origin(base=lasting_name(base), names=file_map.names.style, sample=sample)
    if described and described.kind == "hf":  # This is one of our own exports.
        if source.tokenizer.size <= (rows := described.spec.decoder.vocab_size) < source.spec.decoder.vocab_size:
            source = source.with_vocab_size(rows)  # The other rows are for transformers' placeholders.
        spec = source.spec.with_options_of(described.spec).replace(heads=described.spec.heads)
        files = open_safetensors(folder / HEADS) if weights and spec.heads else None
        source = _with_part(source, spec, "heads.", files, FileMap(spec.stored_names, {}), folder / HEADS)
        heads = [name for name in source.tensors if name.startswith("heads.")]
        origin = origin.with_changed(*heads, training=described.origin.training)
        source = replace(source, usage=described.usage, history=folder)
    if tower:
        source, _ = with_files(source, tower, source.spec.with_tower, TOWER)
    return replace(source, origin=origin.replace(tower=lasting_name(tower) if tower else None))


def _base_files(folder: Path, files: Tensors, strict: bool) -> BaseFiles:
    def vocab_size() -> int:
        """A run can be planned without the weights, and then the tokenizer has to tell."""
        with suppress(UserError):
            for name, tensor in (files or open_folder(folder)).items():
                if name.endswith("embed_tokens.weight") and tensor.shape:
                    return tensor.shape[0]
        return Tokenizer.load(folder).size

    def locate(name: str) -> Path:
        return local_folder(folder / name if (folder / name).is_dir() else name, weights=False)

    config = read_object(folder / CONFIG)
    for key in ("text_config", "vision_config"):
        if not isinstance(config.get(key) or {}, dict):
            raise UserError(f"{folder / CONFIG}: {key} should be an object, and is {reprlib.repr(config[key])}")
    return BaseFiles(folder / CONFIG, config, files, vocab_size, locate, strict)


def _with_part(
    source: ModelSource, spec: ModelSpec, prefix: str, files: Tensors | None, file_map: FileMap, origin: Path
) -> ModelSource:
    """Adds the parameters whose names start with `prefix`. Without `files` they are zeros that take no memory."""
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(prefix)}
    if files is None:
        zeros = {name: LazyTensor.of(np.broadcast_to(np.float32(0), shape)) for name, shape in shapes.items()}
        return replace(source, spec=spec, tensors={**source.tensors, **zeros})
    tensors = from_files(files, shapes, file_map.names, origin, file_map.unused)
    unused = {stored: files[name] for name, stored in file_map.unused.items() if stored}
    return replace(source, spec=spec, tensors={**source.tensors, **tensors}, unused={**source.unused, **unused})


def _check_nothing_unused(folder: Path) -> None:
    """Refuses the files that would make PyTorch compute another function than we do."""
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in shards_in(folder):
        raise UserError(f"{folder} has two sets of weights, {SINGLE_FILE} and those of {INDEX}; remove one")
    if (folder / HEADS).exists() and not (folder / DESCRIPTION).exists():
        raise UserError(f"{folder / HEADS} cannot be used without the {DESCRIPTION} that was written with it")


def sample_of(tensors: Tensors) -> tuple[float, ...]:
    return tuple(tensors["decoder.layers.down_proj.weight"].read((0, 0, slice(32))).astype(float).tolist())


def _merged(weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float) -> LazyTensor:
    """Merges LoRA into a stack of weights, one layer at a time."""

    def layer(number: int) -> LazyTensor:
        def read(index: Index) -> np.ndarray:
            lora = [matrix.read((number,)).astype(np.float32) for matrix in (a, b)]
            return merge(weight.read((number,)), lora[0], lora[1], scale, weight.dtype)[index]

        return LazyTensor(weight.shape[1:], weight.dtype, read)

    return LazyTensor.stack([layer(number) for number in range(weight.shape[0])])


def _for_transformers(source: ModelSource) -> ModelSource:
    """Gives the model with the tokens that its config must name, and with one dtype for the decoder and the heads.

    A model with nothing trained keeps every tensor as it is.
    """
    markers = source.spec.config_tokens.values() if source.spec.tower else ()
    tokenizer, vocab_size = source.tokenizer.with_markers(markers), source.spec.decoder.vocab_size
    rows = max([vocab_size, *(tokenizer.marker_id(marker) + 1 for marker in markers)])
    if not source.origin.changed:
        return replace(source, tokenizer=tokenizer) if rows == vocab_size else source
    source = replace(source, tokenizer=tokenizer).with_vocab_size(rows)
    values = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    if len({tensor.dtype for tensor in source.tensors.values()}) > 1 and values <= _MOST_VALUES_IN_FLOAT32:
        return source.cast("float32")
    heads = {name: x.cast(_dtype(source)) for name, x in source.tensors.items() if part_of(name) == "heads"}
    return replace(source, tensors={**source.tensors, **heads})


def _dtype(source: ModelSource) -> np.dtype:
    return source.tensors["decoder.layers.q_proj.weight"].dtype


def tensors_of(source: ModelSource) -> Tensors:
    source = _for_transformers(source)
    spec, tensors = source.spec, dict(source.tensors)
    if spec.lora:
        for module in (f"decoder.layers.{target}" for target in spec.lora.targets):
            weight, a, b = (tensors.pop(f"{module}.{leaf}") for leaf in ("weight", "lora_A", "lora_B"))
            tensors[f"{module}.weight"] = _merged(weight, a, b, spec.lora.scale)
    files = to_files(tensors, spec.export_names)
    if not spec.tower:
        return files
    if not source.has_projector:
        raise UserError(f"{source.origin.base} and {source.origin.tower} have no projector yet; train one first")
    stand_ins = {name: LazyTensor.of(x.astype(tensors[EMBEDDINGS].dtype)) for name, x in spec.stand_ins().items()}
    return {**files, **stand_ins, **source.unused}


def write(source: ModelSource, tensors: Tensors, folder: Path) -> None:
    heads = [source.spec.export_names.file_name(name) for name in source.tensors if name.startswith("heads.")]
    write_folder(folder, {name: tensor for name, tensor in tensors.items() if name not in heads}, checksummed=True)
    if heads:
        write_safetensors(folder / HEADS, {name: tensors[name] for name in heads}, checksummed=True)
    source.description("hf").replace(spec=source.spec.replace(lora=None)).write(folder)
    source = _for_transformers(source)
    write_prompt_files(source, folder)
    write_json(folder / CONFIG, config := config_of(source))
    score.write(source, "hf", config, folder)


def config_of(source: ModelSource) -> dict[str, Any]:
    """Describes the whole model to transformers."""
    original = _base_json(source, CONFIG)
    config, original_text = source.spec.to_config(original, source.unused), original.get("text_config", original)
    kept = {key: original_text[key] for key in _KEPT_KEYS if key in original_text}
    config.get("text_config", config).update(kept, eos_token_id=source.chat_template().stops)
    for key, marker in source.spec.config_tokens.items() if source.spec.tower else ():
        with suppress(UserError):  # The tokenizer may lack it, and then the config says what the base's did.
            config[key] = source.tokenizer.marker_id(marker)
    return config | {"dtype": _dtype(source).name}


def write_prompt_files(source: ModelSource, folder: Path) -> None:
    """Writes the tokenizer, chat template and stop tokens. The base's settings stay unless training changed them."""
    template = source.chat_template()
    source.tokenizer.save(folder)
    copy_base_files(source, folder, formats.PROCESSOR_FILES)
    is_same_layout = _base_json(source, CONFIG).get("model_type") == source.spec.to_config({}, ())["model_type"]
    if not (is_same_layout and any((folder / name).exists() for name in formats.PROCESSOR_FILES)):
        for name, contents in source.spec.processor_files().items():
            write_json(folder / name, contents)
    # Without a class transformers guesses one, which may split text by other rules.
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": template.end_of_turn}
    settings = defaults | source.tokenizer.settings
    if source.origin.training or source.spec.heads:
        stock = _base_json(source, PROCESSOR_TEMPLATE).get("chat_template") or settings.get("chat_template")
        jinja = template.jinja(stock if isinstance(stock, str) else None)
        settings |= {"eos_token": template.end_of_turn} | ({"chat_template": jinja} if jinja else {})
    else:
        copy_base_files(source, folder, [PROCESSOR_TEMPLATE])
    if isinstance(settings.get("chat_template"), str) and not (folder / PROCESSOR_TEMPLATE).exists():
        write_text(folder / TEMPLATE, settings["chat_template"])  # A processor does not read the tokenizer's.
    write_json(folder / SETTINGS, settings)
    write_json(folder / GENERATION, _base_json(source, GENERATION) | {"eos_token_id": template.stops})


def copy_base_files(source: ModelSource, folder: Path, names: Iterable[str]) -> None:
    folder.mkdir(exist_ok=True)
    for name in names:
        if source.base_folder and (source.base_folder / name).exists():
            shutil.copyfile(source.base_folder / name, folder / name)


def base_setting(source: ModelSource, key: str) -> Any:
    """Looks a key of the decoder up in the base's config.json."""
    config = _base_json(source, CONFIG)
    return (config.get("text_config") or config).get(key)


def placeholder_rows(source: ModelSource) -> int:
    """Counts the rows of the embeddings that the base has for transformers' placeholders, and `source` has not."""
    rows, tokenizer = source.spec.decoder.vocab_size, source.tokenizer
    is_grown = tokenizer.size <= rows < tokenizer.size_with_placeholders == base_setting(source, "vocab_size")
    return tokenizer.size_with_placeholders - rows if is_grown else 0


def _base_json(source: ModelSource, name: str) -> dict[str, Any]:
    """Reads one of the base's JSON files, which counts as empty if the base lacks it."""
    folder = source.base_folder
    return read_object(folder / name) if folder and (folder / name).exists() else {}
