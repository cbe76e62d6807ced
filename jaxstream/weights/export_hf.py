"""Writes a model as transformers loads it, with LoRA merged in and the heads in a file beside it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.weights import companions, hf_config
from jaxstream.weights.base import HEADS_FILE
from jaxstream.weights.names import EMBEDDINGS, LMMS, TRANSFORMERS, part_of, stand_ins, to_files
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import LazyTensor, write_folder, write_safetensors

_KEPT_KEYS = ("max_position_embeddings", "bos_token_id", "pad_token_id")
_KEPT_IMAGE_KEYS = ("image_token_index", "video_token_index", "image_grid_pinpoints", "vision_aspect_ratio")


def _merged_layer(weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float) -> LazyTensor:
    def merge() -> np.ndarray:
        total = b.read(()).astype(np.float32) @ a.read(()).astype(np.float32)
        total *= scale
        total += weight.read(())
        return total.astype(weight.dtype, copy=False)

    return replace(weight, read=lambda index: merge()[index])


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
    if not spec.tower:
        return to_files(_merged(source), LMMS)
    if "projector.linear_1.weight" not in source.tensors:
        raise UserError(f"{source.origin.base} and {source.origin.tower} have no projector yet; train one first")
    return to_files(_merged(source), TRANSFORMERS) | stand_ins(spec, dtype) | dict(source.unused)


def _config(source: ModelSource) -> dict[str, Any]:
    spec, original = source.spec, companions.original(source, "config.json")
    text = original.get("text_config", original)
    kept = {key: text[key] for key in _KEPT_KEYS if key in text} | {"eos_token_id": source.tokenizer.stops}
    dtype: dict[str, Any] = {"dtype": source.tensors["decoder.layers.q_proj.weight"].dtype.name}
    if not spec.tower:
        architecture = "Qwen2ForCausalLM" if spec.decoder.qkv_bias else "LlamaForCausalLM"
        return hf_config.decoder_config(spec.decoder) | kept | dtype | {"architectures": [architecture]}
    config = hf_config.onevision_config(spec.decoder, spec.tower) | dtype
    config["text_config"] |= kept
    config["vision_config"]["vision_use_head"] = f"{TRANSFORMERS.tower}head.probe" in source.unused
    if "text_config" in original:
        config |= {key: original[key] for key in _KEPT_IMAGE_KEYS if key in original}
    return config


def write(source: ModelSource, tensors: Mapping[str, LazyTensor], folder: Path) -> None:
    heads = [LMMS.file_name(name) for name in source.tensors if part_of(name) == "heads"]
    write_folder(folder, {name: tensor for name, tensor in tensors.items() if name not in heads}, checksummed=True)
    if heads:
        write_safetensors(folder / HEADS_FILE, {name: tensors[name] for name in heads})
    companions.export(source, folder)
    replace(source, spec=source.spec.model_copy(update={"lora": None})).description("hf").write(folder)
    write_json(folder / "config.json", _config(source))
