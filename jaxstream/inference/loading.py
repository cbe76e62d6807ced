"""A model on one device, with the settings it watches by. Any number of engines may share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxstream import runtime
from jaxstream.config import Usage
from jaxstream.data.encoding import Encoder
from jaxstream.errors import UserError
from jaxstream.inference import programs
from jaxstream.inference.fusing import read_fused_layers, read_weights
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.attention import choose_kernel
from jaxstream.model.network import LAYERS, TOWER, frames_per_block, parameter_shapes, tower_weights
from jaxstream.model.spec import ModelSpec
from jaxstream.weights.opening import open_model
from jaxstream.weights.source import Source


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    weights: Mapping[str, Any]
    """All but the tower's. The decoder's layers are stacks, as in training, or tuples of arrays."""
    tower: Mapping[str, Any]
    encoder: Encoder
    settings: WatchSettings
    usage: Usage
    """The model's own, with what `settings` change."""
    dtype: np.dtype
    device: Any
    fused: bool = False
    """Whether `weights` have LoRA merged in and their matmuls fused, as `load` leaves them."""

    @classmethod
    def load(cls, model: str | Path | Source, settings: WatchSettings | None = None, device: Any = None) -> Self:
        runtime.start()
        settings = settings or WatchSettings()
        source = model if isinstance(model, Source) else open_model(model, settings.checkpoint)
        usage = settings.applied_to(source.usage)
        if missing := [name for name in parameter_shapes(source.spec) if name not in source.tensors]:
            raise UserError(f"this model has no {missing[0]}; train it first")
        device = device or jax.local_devices()[0]
        dtype = runtime.compute_dtype(settings.dtype, device)
        names = parameter_shapes(source.spec)
        layers = [name for name in names if name.startswith(LAYERS)]
        rest = [name for name in names if not name.startswith((LAYERS, TOWER))]
        weights = read_weights(source, rest, dtype, device) | read_fused_layers(source, layers, dtype, device)
        tower = source.load(
            tower_weights(source.spec, dtype, jax.sharding.SingleDeviceSharding(device), device.platform)
        )
        encoder = Encoder(source.tokenizer, usage.system, source.spec.tokens_per_frame)
        return cls(source.spec, weights, tower, encoder, settings, usage, dtype, device, fused=True)

    @property
    def image_size(self) -> int:
        if self.spec.tower is None:
            raise UserError("this model has no vision tower, so it cannot watch a video")
        return self.spec.tower.image_size

    def features(self, pictures: Sequence[np.ndarray], most: int) -> list[jax.Array]:
        """Starts the tower on letterboxed pictures, and does not wait. `most` come at once, as a rule."""
        blocks = -(-most // frames_per_block(self.spec, self.device.platform))
        block, kernel = -(-most // blocks), choose_kernel(self.device, self.dtype)
        features: list[jax.Array] = []
        for first in range(0, len(pictures), block):
            some = list(pictures[first : first + block])
            pixels = np.stack(some + some[-1:] * (block - len(some)))
            features += programs.see(self.spec, kernel, self.tower, pixels)[: len(some)]
        return features
