"""Starting values: for the parts that a run adds to its base, and for whole random bases."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import DTypeLike

from jaxstream.config import ModelSettings
from jaxstream.data.tokenizer import Tokenizer
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.model.layers import Shape
from jaxstream.model.network import is_stacked, parameter_shapes
from jaxstream.model.spec import ModelSpec
from jaxstream.weights import hf_config
from jaxstream.weights.names import EMBEDDINGS, LM_HEAD, LMMS, TRANSFORMERS, stand_ins, to_files
from jaxstream.weights.source import Source
from jaxstream.weights.tensors import Index, Stored, write_folder

_PERIOD = 2**20 - 3
"""A prime, so that no two rows of a random weight are the same."""


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _new_part(name: str, shapes: dict[str, Shape], seed: int) -> np.ndarray:
    """As PEFT starts LoRA, transformers a head, and PyTorch a linear layer."""
    random, shape = _generator(seed, name), shapes[name]
    if name.endswith("lora_B"):
        return np.zeros(shape)
    if name.startswith("heads."):
        return random.normal(0, 0.02, shape)
    bound = shapes[name.replace(".bias", ".weight")][-1] ** -0.5
    return random.uniform(-bound, bound, shape)


def with_new_parts(source: Source, settings: ModelSettings, seed: int) -> Source:
    """The model that `settings` train. What the source already has, such as an adapter's parts, stays."""
    spec, tensors = source.spec, dict(source.tensors)
    update: dict[str, object] = {}
    if not spec.heads and not (source.origin.training and "projector.linear_1.weight" in tensors):
        update["pool_stride"] = settings.pool_stride
        if settings.pooling != "auto":  # otherwise it is the one that the base's config names
            update["pooling"] = settings.pooling
    if spec.tower and "heads" in settings.train:
        wanted = {name: kind for name, kind in settings.heads.items() if kind}
        update["heads"] = tuple((wanted | dict(spec.heads)).items())
    if "lora" in settings.train:
        update["lora"] = (spec.lora or settings.lora).model_copy(update={"dropout": settings.lora.dropout})
    if spec.decoder.tied and "lm_head" in settings.train:
        update["decoder"] = spec.decoder.model_copy(update={"tied": False})
        tensors[LM_HEAD] = tensors[EMBEDDINGS]
    spec = spec.model_copy(update=update)
    if spec.tower and not spec.tokens_per_frame:
        raise UserError(f"model.pool_stride={spec.pool_stride} is more than the tower's {spec.tower.grid} patches")
    if spec.tower and "projector.linear_1.weight" not in tensors and "projector" not in settings.train:
        raise UserError("this base has no projector, so model.train must include projector")
    shapes = parameter_shapes(spec)
    new = {name: _new_part(name, shapes, seed).astype(np.float32) for name in shapes if name not in tensors}
    return replace(source, spec=spec, tensors=tensors | {name: Stored.of(x) for name, x in new.items()})


def random_tensors(spec: ModelSpec, dtype: DTypeLike = np.float32, seed: int = 0) -> dict[str, Stored]:
    """Weights at 1/√fan-in with unit-scale token embeddings, made as they are read."""

    def tensor(name: str, shape: Shape, layer: int = 0) -> Stored:
        if len(shape) == 1:
            mean, deviation = float("norm" in name and name.endswith("weight")), 0.02
        else:
            mean, deviation = 0.0, 1.0 if "embed_tokens" in name else math.prod(shape[1:]) ** -0.5

        def read(index: Index) -> np.ndarray:
            # 256 evenly spaced levels, which repeat in a large tensor: a 7B model is drawn in seconds.
            levels = (mean + deviation * math.sqrt(3) * np.linspace(-1, 1, 256)).astype(dtype)
            draws = _generator(seed + layer, name).bytes(min(math.prod(shape), _PERIOD))
            return np.resize(levels[np.frombuffer(draws, np.uint8)], shape)[index]

        return Stored(shape, np.dtype(dtype), read)

    return {
        name: Stored.stack([tensor(name, shape[1:], layer) for layer in range(shape[0])])
        if is_stacked(name)
        else tensor(name, shape)
        for name, shape in parameter_shapes(spec).items()
    }


def learn_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE with the chat markers, for a random base."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*texts, "system\nuser\nassistant\nstream\n"], trainer)
    return Tokenizer(backend)


def write_random_base(folder: Path, spec: ModelSpec, texts: Iterable[str], dtype: DTypeLike = np.float32) -> None:
    """Writes a random model as transformers lays it out. config.json comes last, and marks it whole."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = random_tensors(spec, dtype)
    learn_tokenizer(texts, spec.decoder.vocabulary).save(folder)
    if spec.tower:
        write_folder(folder, to_files(tensors, TRANSFORMERS) | stand_ins(spec, dtype))
        write_json(folder / "config.json", hf_config.onevision_config(spec.decoder, spec.tower))
    else:
        write_folder(folder, to_files(tensors, LMMS))
        write_json(folder / "config.json", hf_config.decoder_config(spec.decoder))
