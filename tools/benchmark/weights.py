"""A random base whose weights are never on disk. Each process draws the same ones, as fast as it can copy memory.

The base's folder holds its config and tokenizer. Writing 16 GB beside them would take minutes of a card's time.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jaxstream.config import ModelSettings
from jaxstream.demo.random_model import SHAPES, learn_tokenizer, random_tensors
from jaxstream.files import write_json
from jaxstream.model.backbones.llava_onevision import LMMS, TRANSFORMERS, find_names
from jaxstream.weights import hf
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.tensors import LazyTensor, to_files


@dataclass(frozen=True)
class RandomBase:
    folder: Path
    shape: str
    dtype: str

    def write_description(self, texts: Iterable[str]) -> None:
        spec = SHAPES[self.shape]
        assert spec.tower
        write_json(self.folder / "config.json", spec.to_config({}, ()))
        learn_tokenizer(texts, spec.decoder.vocab_size).save(self.folder)

    def tensors(self) -> dict[str, LazyTensor]:
        return random_tensors(SHAPES[self.shape], jnp.dtype(self.dtype))

    @contextmanager
    def in_place_of_files(self) -> Iterator[None]:
        """Within this, jaxstream opens the folder as if it held the weights."""
        with mock.patch.object(hf, "open_folder", lambda _: to_files(self.tensors(), TRANSFORMERS)):
            yield

    def torch_model(self, kind: Any, settings: ModelSettings, seed: int, device: str) -> Any:
        """A `TorchModel` of that kind, with LoRA and the heads starting where jaxstream's do."""
        import torch
        import transformers

        from tools.reference.trainer import set_trained

        config = transformers.AutoConfig.from_pretrained(self.folder)
        with torch.device(device):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, self.dtype))
        parameters = dict(model.named_parameters())
        for name, tensor in to_files(self.tensors(), find_names(parameters, "transformers").names).items():
            # PyTorch cannot take NumPy's bfloat16, but it can take the bytes.
            values = torch.from_numpy(tensor.read(()).view(np.uint8)).view(parameters[name].dtype)
            parameters[name].data.copy_(values)
        adapted = kind(model, settings)
        adapted.adapt()
        shapes_alone = hf.open_base(self.folder, weights=False)
        start = with_new_parts(shapes_alone, settings, seed).tensors
        new = {name: tensor for name, tensor in start.items() if name not in shapes_alone.tensors}
        set_trained(adapted, {name: tensor.read(()) for name, tensor in to_files(new, LMMS).items()})
        return adapted
