"""A model on one device, with the settings it watches by. Any number of engines may share it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxstream import runtime
from jaxstream.config import Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.errors import UserError
from jaxstream.inference import steps
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.attention import choose_kernel
from jaxstream.model.decoder import FUSED
from jaxstream.model.network import LAYERS, TOWER, described, frames_per_block, parameter_shapes, tower_weights
from jaxstream.model.spec import ModelSpec
from jaxstream.weights.opening import open_model
from jaxstream.weights.source import ModelSource, place


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    weights: Mapping[str, Any]
    """All but the tower's. The decoder's layers are stacks, as in training, or tuples of arrays."""
    tower: Mapping[str, Any]
    encoder: ChatTemplate
    settings: WatchSettings
    usage: Usage
    """The model's own, with what `settings` change."""
    dtype: np.dtype
    device: Any
    fused: bool = False
    """Whether `weights` have LoRA merged in and their matmuls fused, as `load` leaves them."""

    @classmethod
    def load(cls, model: str | Path | ModelSource, settings: WatchSettings | None = None, device: Any = None) -> Self:
        runtime.start()
        settings = settings or WatchSettings()
        source = model if isinstance(model, ModelSource) else open_model(model, settings.checkpoint)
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
        encoder = ChatTemplate(source.tokenizer, usage.system, source.spec.tokens_per_frame)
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
            features += steps.see(self.spec, kernel, self.tower, pixels)[: len(some)]
        return features


def read_weights(source: ModelSource, names: Iterable[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """The named weights as training has them, but on one device and with arrays of their own for each layer."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    return source.load(
        {name: described(name, source.tensors[name].shape, dtype, sharding, unrolled=True) for name in names}
    )


def read_fused_layers(source: ModelSource, names: Sequence[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """The decoder's layers for `Model(spec, fused=True)`.

    Each stack is read to its end before the next, because a checkpoint restores a whole stack for any of its layers.
    """
    sharding, scale = jax.sharding.SingleDeviceSharding(device), source.spec.lora.scale if source.spec.lora else 0

    def read(name: str, dtype: DTypeLike) -> Iterator[jax.Array]:
        stack = source.tensors[name]
        like = jax.ShapeDtypeStruct(stack.shape[1:], dtype, sharding=sharding)
        return (place(stack.layer(index), like) for index in range(stack.shape[0]))

    def merged(name: str) -> list[jax.Array]:
        module, _, kind = name.rpartition(".")
        if kind != "weight" or f"{module}.lora_A" not in names:
            return list(read(name, dtype))
        a, b = (list(read(f"{module}.lora_{part}", np.float32)) for part in "AB")
        layers = zip(read(name, source.tensors[name].dtype), a, b, strict=True)
        return [_merge(*layer, scale, dtype).block_until_ready() for layer in layers]

    weights = {name: merged(name) for name in names if ".lora_" not in name}
    for parts, whole in FUSED.items():
        for kind in [kind for kind in ("weight", "bias") if f"{LAYERS}{parts[0]}.{kind}" in weights]:
            stacks = [weights.pop(f"{LAYERS}{part}.{kind}") for part in parts]
            # A layer's parts are let go as they are joined, so that only one layer is on the device twice.
            weights[f"{LAYERS}{whole}.{kind}"] = [
                jnp.concatenate([stack.pop(0) for stack in stacks]).block_until_ready()
                for _ in range(source.spec.decoder.num_layers)
            ]
    return {name: tuple(layers) for name, layers in weights.items()}


@functools.partial(jax.jit, static_argnums=4)
def _merge(weight: jax.Array, a: jax.Array, b: jax.Array, scale: float, dtype: np.dtype) -> jax.Array:
    """LoRA is merged in float32, so each weight is rounded once."""
    return (weight + scale * jnp.matmul(b, a, precision="highest")).astype(dtype)
