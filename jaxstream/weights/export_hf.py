"""Writes a model as transformers loads it, with LoRA merged in and the heads in a file beside it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.model.lora import merge
from jaxstream.model.weight_names import EMBEDDINGS, part_of
from jaxstream.weights import companions
from jaxstream.weights.base import HEADS_FILE
from jaxstream.weights.names import to_files
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import Index, LazyTensor, write_folder, write_safetensors

_KEPT_KEYS = ("max_position_embeddings", "bos_token_id", "pad_token_id")


def _merged_layer(weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float) -> LazyTensor:
    def read(index: Index) -> np.ndarray:
        return merge(
            weight.read(()), a.read(()).astype(np.float32), b.read(()).astype(np.float32), scale, weight.dtype
        )[index]

    return replace(weight, read=read)


def _merged(source: ModelSource) -> dict[str, LazyTensor]:
    tensors = dict(source.tensors)
    if lora := source.spec.lora:
        for target in lora.targets:
            module = f"decoder.layers.{target}"
            stacks = [tensors.pop(f"{module}.{leaf}") for leaf in ("weight", "lora_A", "lora_B")]
            layers = [[stack.layer(n) for stack in stacks] for n in range(source.spec.decoder.num_layers)]
            tensors[f"{module}.weight"] = LazyTensor.stack(
                [_merged_layer(weight, a, b, lora.scale) for weight, a, b in layers]
            )
    return tensors


def tensors_of(source: ModelSource) -> dict[str, LazyTensor]:
    spec, dtype = source.spec, source.tensors[EMBEDDINGS].dtype
    tensors = to_files(_merged(source), spec.export_names)
    if not spec.tower:
        return tensors
    if not source.has_projector:
        raise UserError(f"{source.origin.base} and {source.origin.tower} have no projector yet; train one first")
    stand_ins = {name: LazyTensor.of(values.astype(dtype)) for name, values in spec.stand_ins().items()}
    return tensors | stand_ins | dict(source.unused)


def _config(source: ModelSource) -> dict[str, Any]:
    original = companions.original(source, "config.json")
    text, config = original.get("text_config", original), source.spec.to_config(original, source.unused)
    kept = {key: text[key] for key in _KEPT_KEYS if key in text} | {"eos_token_id": source.chat_template().stops}
    config.get("text_config", config).update(kept)
    return config | {"dtype": source.tensors["decoder.layers.q_proj.weight"].dtype.name}


def write(source: ModelSource, tensors: Mapping[str, LazyTensor], folder: Path) -> None:
    heads = [source.spec.export_names.file_name(name) for name in source.tensors if part_of(name) == "heads"]
    write_folder(folder, {name: tensor for name, tensor in tensors.items() if name not in heads}, checksummed=True)
    if heads:
        write_safetensors(folder / HEADS_FILE, {name: tensors[name] for name in heads})
    companions.export(source, folder)
    replace(source, spec=source.spec.model_copy(update={"lora": None})).description("hf").write(folder)
    write_json(folder / "config.json", _config(source))
