"""Random base models: the tiny one of the default run, and those of tests and benchmarks."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import DTypeLike

from jaxstream.data.tokenizer import Tokenizer
from jaxstream.files import write_json
from jaxstream.model.backbones.llava_onevision import LlavaOnevision
from jaxstream.model.layers import Shape
from jaxstream.model.network import parameter_shapes
from jaxstream.model.siglip import SO400M, SiglipSpec
from jaxstream.model.spec import DecoderSpec, ModelSpec
from jaxstream.model.weight_names import is_stacked
from jaxstream.weights.load import seeded_rng
from jaxstream.weights.tensors import Index, LazyTensor, to_files, write_folder

SHAPES = {
    "7b": LlavaOnevision(
        tower=SO400M.replace(num_layers=26),
        decoder=DecoderSpec(
            vocab_size=152_064,
            hidden_size=3584,
            intermediate_size=18_944,
            num_heads=28,
            num_kv_heads=4,
            head_dim=128,
            num_layers=28,
        ),
    ),
    "quarter": LlavaOnevision(
        tower=SO400M.replace(hidden_size=288, intermediate_size=1076, num_heads=4, num_layers=7),
        decoder=DecoderSpec(
            vocab_size=9504,
            hidden_size=896,
            intermediate_size=4736,
            num_heads=7,
            num_kv_heads=1,
            head_dim=128,
            num_layers=7,
        ),
    ),
    "tiny": LlavaOnevision(
        tower=SiglipSpec(image_size=32, patch_size=8, hidden_size=48, intermediate_size=96, num_heads=2, num_layers=2),
        decoder=DecoderSpec(
            vocab_size=512,
            hidden_size=96,
            intermediate_size=192,
            num_heads=4,
            num_kv_heads=2,
            head_dim=24,
            num_layers=2,
        ),
    ),
}
"""These are LLaVA-OneVision 7B, the shape that CPU benchmarks use, and the shape of the default run."""

_PERIOD = 2**20 - 3
"""This is a prime, so that no two rows of a random weight are the same."""


def random_tensors(spec: ModelSpec, dtype: DTypeLike = np.float32, seed: int = 0) -> dict[str, LazyTensor]:
    """Gives weights at 1/√fan-in, with unit-scale token embeddings. They are made as they are read."""

    def tensor(name: str, shape: Shape, layer: int = 0) -> LazyTensor:
        if len(shape) == 1:
            mean, deviation = float("norm" in name and name.endswith("weight")), 0.02
        else:
            mean, deviation = 0.0, 1.0 if "embed_tokens" in name else math.prod(shape[1:]) ** -0.5

        def read(index: Index) -> np.ndarray:
            # There are 256 evenly spaced levels, and a large tensor repeats, so a 7B model is drawn in seconds.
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


def learn_tokenizer(texts: Iterable[str], size: int, backbone: type[ModelSpec] = LlavaOnevision) -> Tokenizer:
    """Trains a byte-level BPE with the family's markers, for a random base. Bare frames get no placeholder."""
    placeholders = backbone.config_tokens.values() if backbone.template.before_pixels else ()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(dict.fromkeys([*backbone.template.markers(), *placeholders])),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*texts, "system\nuser\nassistant\nstream\n"], trainer)
    return Tokenizer(backend)


def write_random_base(folder: Path, spec: ModelSpec, texts: Iterable[str], dtype: DTypeLike = np.float32) -> None:
    """Writes a random model as transformers lays it out. config.json comes last, and marks it whole."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = random_tensors(spec, dtype)
    learn_tokenizer(texts, spec.decoder.vocab_size, type(spec)).save(folder)
    stand_ins = {name: LazyTensor.of(values.astype(dtype)) for name, values in spec.stand_ins().items()}
    write_folder(folder, to_files(tensors, spec.export_names) | stand_ins)
    write_json(folder / "config.json", spec.to_config({}, ()))
