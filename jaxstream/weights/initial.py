"""Starting values: for the parts that a run adds to its base, and for whole random bases."""

import zlib
from dataclasses import replace

import numpy as np

from jaxstream.config import ModelSettings
from jaxstream.errors import UserError
from jaxstream.model.layers import Shape
from jaxstream.model.network import parameter_shapes
from jaxstream.model.weight_names import EMBEDDINGS, LM_HEAD
from jaxstream.weights.source import ModelSource
from jaxstream.weights.tensors import LazyTensor


def seeded_rng(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _new_part(name: str, shapes: dict[str, Shape], seed: int) -> np.ndarray:
    """As PEFT starts LoRA, transformers a head, and PyTorch a linear layer."""
    random, shape = seeded_rng(seed, name), shapes[name]
    if name.endswith("lora_B"):
        return np.zeros(shape)
    if name.startswith("heads."):
        return random.normal(0, 0.02, shape)
    bound = shapes[name.replace(".bias", ".weight")][-1] ** -0.5
    return random.uniform(-bound, bound, shape)


def with_new_parts(source: ModelSource, settings: ModelSettings, seed: int) -> ModelSource:
    """The model that `settings` train. What the source already has, such as an adapter's parts, stays."""
    spec, tensors = source.spec, dict(source.tensors)
    update: dict[str, object] = {}
    if not spec.heads and not (source.origin.training and source.has_projector):
        chosen = settings.model_dump(include=set(spec.options))
        update |= {name: value for name, value in chosen.items() if value != "auto"}  # `auto` keeps the base's
    if spec.tower and "heads" in settings.train:
        wanted = {name: kind for name, kind in settings.heads.items() if kind}
        update["heads"] = tuple((wanted | dict(spec.heads)).items())
    if "lora" in settings.train:
        update["lora"] = (spec.lora or settings.lora).model_copy(update={"dropout": settings.lora.dropout})
    if spec.decoder.tied and "lm_head" in settings.train:
        update["decoder"] = spec.decoder.model_copy(update={"tied": False})
        tensors[LM_HEAD] = tensors[EMBEDDINGS]
    spec = spec.model_copy(update=update)
    if spec.tower and not source.has_projector and "projector" not in settings.train:
        raise UserError("this base has no projector, so model.train must include projector")
    shapes = parameter_shapes(spec)
    new = {name: _new_part(name, shapes, seed).astype(np.float32) for name in shapes if name not in tensors}
    return replace(source, spec=spec, tensors=tensors | {name: LazyTensor.of(x) for name, x in new.items()})
