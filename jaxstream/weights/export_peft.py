"""Writes all that a model holds beyond its original base, as one PEFT adapter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxstream.config import Lora
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import EMBEDDINGS, LM_HEAD, WeightNames, part_of
from jaxstream.weights import adapter_config, companions
from jaxstream.weights.adapter_files import PREFIX, WEIGHTS
from jaxstream.weights.names import to_files
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import LazyTensor, write_safetensors

_IDLE_LORA = Lora(rank=1, alpha=1, dropout=0, targets=("q_proj",))


def _layout(source: ModelSource) -> WeightNames:
    return next(names for names in source.spec.adapter_names if names.style == source.origin.names)


def _as_peft_holds_it(source: ModelSource) -> ModelSource:
    """The same function, in the form that PEFT can load."""
    spec, tensors, origin = source.spec, dict(source.tensors), source.origin
    if not origin.changed:
        raise UserError(f"{origin.base} is a base with nothing trained on it; give a run, or add --adapter")
    if any(part_of(name) == "decoder" for name in origin.changed):
        raise UserError(
            "this model's whole decoder was trained (model.train had decoder), and a LoRA adapter cannot "
            "hold that; use --to hf"
        )
    if not spec.lora:  # PEFT refuses an adapter that targets nothing, so add one that is zero
        spec = spec.model_copy(update={"lora": _IDLE_LORA})
        shapes = parameter_shapes(spec).items()
        tensors |= {n: LazyTensor.of(np.zeros(shape, np.float32)) for n, shape in shapes if n not in tensors}
    if spec.decoder.tied and EMBEDDINGS in origin.changed:  # PEFT replaces each half of the pair apart
        spec = spec.model_copy(update={"decoder": spec.decoder.model_copy(update={"tied": False})})
        tensors[LM_HEAD] = tensors[EMBEDDINGS]
    origin = origin.with_changed(*tensors.keys() - source.tensors.keys())
    return replace(source, spec=spec, tensors=tensors, origin=origin)


def tensors_of(source: ModelSource) -> dict[str, LazyTensor]:
    source = _as_peft_holds_it(source)
    return to_files({name: source.tensors[name] for name in source.origin.changed}, _layout(source))


def write(source: ModelSource, tensors: Mapping[str, LazyTensor], folder: Path) -> None:
    source, layout = _as_peft_holds_it(source), _layout(source)
    assert source.spec.lora is not None
    write_safetensors(folder / WEIGHTS, {PREFIX + name: tensor for name, tensor in tensors.items()})
    companions.export(source, folder)
    source.description("peft").write(folder)
    # The projector is one module of two layers; any other tensor belongs to the module just above it.
    saved = [name for name in source.origin.changed if part_of(name) != "lora"]
    whole = {layout.file_name(name).split(".")[-3 if part_of(name) == "projector" else -2] for name in saved}
    config = adapter_config.of_lora(source.spec.lora, layout, source.origin.base, whole)
    write_json(folder / adapter_config.FILE, config)
