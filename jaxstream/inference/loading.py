"""A model on one device, with the settings it watches by. Any number of engines may share it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxstream import runtime
from jaxstream.config import Usage
from jaxstream.data.encoding import Encoder
from jaxstream.errors import UserError
from jaxstream.inference import programs
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.attention import choose_kernel
from jaxstream.model.network import LAYERS, TOWER, frames_per_block, parameter_shapes
from jaxstream.model.spec import ModelSpec
from jaxstream.weights.opening import open_model
from jaxstream.weights.source import Source
from jaxstream.weights.tensors import Stored


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    weights: Mapping[str, Any]
    """All but the tower's. The decoder's layers are stacks, as in training, or tuples of arrays."""
    tower: Mapping[str, jax.Array]
    encoder: Encoder
    settings: WatchSettings
    usage: Usage
    """The model's own, with what `settings` change."""
    dtype: np.dtype
    device: Any

    @classmethod
    def load(cls, model: str | Path | Source, settings: WatchSettings | None = None, device: Any = None) -> Self:
        runtime.start()
        settings = settings or WatchSettings()
        source = model if isinstance(model, Source) else open_model(model, settings.checkpoint)
        usage = settings.applied_to(source.usage)
        if missing := [name for name in parameter_shapes(source.spec) if name not in source.tensors]:
            raise UserError(f"this model has no {missing[0]}; train it first")
        device = device or jax.local_devices()[0]
        dtype = runtime.compute_dtype(settings.dtype, device.platform)
        weights = read_weights(source, parameter_shapes(source.spec), dtype, device)
        tower = {name: weights.pop(name) for name in list(weights) if name.startswith(TOWER)}
        encoder = Encoder(source.tokenizer, usage.system, source.spec.tokens_per_frame)
        return cls(source.spec, weights, tower, encoder, settings, usage, dtype, device)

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


def read_weights(source: Source, names: Iterable[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """Each decoder layer gets arrays of its own, because every step would copy its slice out of a stack."""
    sharding = jax.device_put(np.zeros(()), device).sharding

    def place(tensor: Stored) -> jax.Array:
        like = jax.ShapeDtypeStruct(tensor.shape, dtype, sharding=sharding)
        return replace(source, tensors={"": tensor}).load({"": like})[""]

    def place_layers(stack: Stored) -> tuple[jax.Array, ...]:
        return tuple(place(stack.layer(index)) for index in range(stack.shape[0]))

    return {name: (place_layers if name.startswith(LAYERS) else place)(source.tensors[name]) for name in names}
