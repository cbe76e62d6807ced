"""The bases that benchmarks run: real SmolVLM2, and random ones whose weights are never on disk.

Each process draws the same random weights, as fast as it can copy memory. The base's folder holds its config and
tokenizer. Writing 16 GB beside them would take minutes of a card's time.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jaxstream.config import ModelSettings
from jaxstream.demo.random_model import SHAPES, learn_tokenizer, random_tensors
from jaxstream.files import write_json
from jaxstream.model.backbones.llava_onevision import LlavaOnevision, find_names
from jaxstream.model.backbones.qwen2_5_vl import Qwen25Vl, WindowedTowerSpec
from jaxstream.model.backbones.qwen3_vl import DeepStackTowerSpec, Qwen3Vl
from jaxstream.model.spec import ModelSpec
from jaxstream.weights import hf
from jaxstream.weights.hub import local_folder
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.tensors import LazyTensor, to_files


def _qwen3_vl(decoder: dict[str, int], tower: dict[str, Any]) -> Qwen3Vl:
    layers = {"qkv_bias": False, "qk_norm": True, "mrope_section": (24, 20, 20), "mrope_interleaved": True}
    return Qwen3Vl(
        decoder=SHAPES["7b"].decoder.replace(rope_theta=5e6, **layers, **decoder),
        tower=DeepStackTowerSpec(patch_size=16, **tower),
    )


RANDOM: dict[str, ModelSpec] = SHAPES | {
    "qwen2.5-vl-7b": Qwen25Vl(
        decoder=SHAPES["7b"].decoder.replace(mrope_section=(16, 24, 24)),
        tower=WindowedTowerSpec(patch_size=14, hidden_size=1280, intermediate_size=3420, num_heads=16, num_layers=32),
    ),
    "qwen3-vl-8b": _qwen3_vl(
        {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288}
        | {"num_heads": 32, "num_kv_heads": 8, "num_layers": 36},
        {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_layers": 27, "taps": (8, 16, 24)},
    ),
    "qwen3-vl-quarter": _qwen3_vl(
        {"vocab_size": 9496, "hidden_size": 1024, "intermediate_size": 3072}
        | {"num_heads": 8, "num_kv_heads": 2, "num_layers": 9},
        {"hidden_size": 288, "intermediate_size": 1076, "num_heads": 4, "num_layers": 7, "taps": (2, 4, 6)},
    ),
    "qwen3-vl-tiny": _qwen3_vl(
        {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96}
        | {"num_heads": 2, "num_kv_heads": 1, "num_layers": 3},
        {"hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "num_layers": 2, "taps": (0, 1)},
    ),
}
REAL = {"smolvlm": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"}
_BY_PLATFORM = {"qwen3-vl": {"gpu": "qwen3-vl-8b", "cpu": "qwen3-vl-quarter"}}
NAMES = [*RANDOM, *REAL, *_BY_PLATFORM]


def shape_on(platform: str, name: str) -> str:
    return _BY_PLATFORM.get(name, {}).get(platform, name)


@dataclass(frozen=True)
class Base:
    scratch: Path
    shape: str
    dtype: str

    @property
    def folder(self) -> Path:
        return local_folder(REAL[self.shape]) if self.shape in REAL else self.scratch

    @property
    def spec(self) -> ModelSpec:
        return RANDOM.get(self.shape) or hf.open_base(self.folder, weights=False).spec

    @property
    def is_stock(self) -> bool:
        """Whether transformers' whole model computes it. For LLaVA-OneVision that pools in another way."""
        return not isinstance(self.spec, LlavaOnevision)

    def write_description(self, texts: Iterable[str]) -> None:
        if spec := RANDOM.get(self.shape):
            tokenizer = learn_tokenizer(texts, spec.decoder.vocab_size, type(spec))
            markers = spec.config_tokens.items() if self.is_stock else ()
            tokens = {key: tokenizer.marker_id(marker) for key, marker in markers}
            write_json(self.folder / "config.json", spec.to_config({}, ()) | tokens)
            tokenizer.save(self.folder)

    def tensors(self) -> dict[str, LazyTensor]:
        return random_tensors(self.spec, jnp.dtype(self.dtype))

    def in_place_of_files(self) -> AbstractContextManager:
        """Within this, jaxstream opens the folder as if it held the weights."""
        if self.shape in REAL:
            return nullcontext()
        return mock.patch.object(hf, "open_folder", lambda _: to_files(self.tensors(), self.spec.export_names))

    def torch_model(self, kind: Any, settings: ModelSettings, seed: int, device: str) -> Any:
        """A PyTorch model of that kind, with LoRA and the heads starting where jaxstream's do."""
        from tools.reference.trainer import set_trained

        adapted = kind(self._transformers_model(device), settings)
        adapted.adapt()
        shapes_alone = hf.open_base(self.folder, weights=False)
        start = with_new_parts(shapes_alone, settings, seed).tensors
        new = {name: tensor for name, tensor in start.items() if name not in shapes_alone.tensors}
        set_trained(adapted, {name: x.read(()) for name, x in to_files(new, self.spec.adapter_names[0]).items()})
        return adapted

    def _transformers_model(self, device: str) -> Any:
        import torch
        import transformers

        models, dtype = transformers.AutoModelForImageTextToText, getattr(torch, self.dtype)
        if self.shape in REAL:
            return models.from_pretrained(self.folder, dtype=dtype).to(device)
        with torch.device(device):
            model = models.from_config(transformers.AutoConfig.from_pretrained(self.folder), dtype=dtype)
        parameters = dict(model.named_parameters())
        names = self.spec.adapter_names[0] if self.is_stock else find_names(parameters, "transformers").names
        for name, tensor in to_files(self.tensors(), names).items():
            # PyTorch cannot take NumPy's bfloat16, but it can take the bytes.
            values = torch.from_numpy(tensor.read(()).view(np.uint8)).view(parameters[name].dtype)
            parameters[name].data.copy_(values)
        return model
