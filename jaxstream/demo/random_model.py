"""Random base models: the tiny one of the default run, and those of tests and benchmarks."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import DTypeLike

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.files import write_json
from jaxstream.model.layers import Shape
from jaxstream.model.network import is_stacked, parameter_shapes
from jaxstream.model.spec import ModelSpec
from jaxstream.weights import hf_config
from jaxstream.weights.initial import seeded_rng
from jaxstream.weights.names import LMMS, TRANSFORMERS, stand_ins, to_files
from jaxstream.weights.tensors import Index, LazyTensor, write_folder

_PERIOD = 2**20 - 3
"""A prime, so that no two rows of a random weight are the same."""


def random_tensors(spec: ModelSpec, dtype: DTypeLike = np.float32, seed: int = 0) -> dict[str, LazyTensor]:
    """Weights at 1/√fan-in with unit-scale token embeddings, made as they are read."""

    def tensor(name: str, shape: Shape, layer: int = 0) -> LazyTensor:
        if len(shape) == 1:
            mean, deviation = float("norm" in name and name.endswith("weight")), 0.02
        else:
            mean, deviation = 0.0, 1.0 if "embed_tokens" in name else math.prod(shape[1:]) ** -0.5

        def read(index: Index) -> np.ndarray:
            # 256 evenly spaced levels, which repeat in a large tensor: a 7B model is drawn in seconds.
            levels = (mean + deviation * math.sqrt(3) * np.linspace(-1, 1, 256)).astype(dtype)
            draws = seeded_rng(seed + layer, name).bytes(min(math.prod(shape), _PERIOD))
            return np.resize(levels[np.frombuffer(draws, np.uint8)], shape)[index]

        return LazyTensor(shape, np.dtype(dtype), read)

    return {
        name: LazyTensor.stack([tensor(name, shape[1:], layer) for layer in range(shape[0])])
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
    learn_tokenizer(texts, spec.decoder.vocab_size).save(folder)
    if spec.tower:
        write_folder(folder, to_files(tensors, TRANSFORMERS) | stand_ins(spec, dtype))
        write_json(folder / "config.json", hf_config.onevision_config(spec.decoder, spec.tower))
    else:
        write_folder(folder, to_files(tensors, LMMS))
        write_json(folder / "config.json", hf_config.decoder_config(spec.decoder))
