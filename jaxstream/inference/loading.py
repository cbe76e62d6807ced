"""Puts a model on its devices, with the settings that it watches by."""

import functools
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike, fspath
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxstream import runtime, sharding
from jaxstream.config import Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.example import Message
from jaxstream.data.geometry import FrameGeometry
from jaxstream.errors import UserError, option
from jaxstream.inference import steps
from jaxstream.inference.dialogue import Dialogue
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.attention import Kernel, choose_kernel
from jaxstream.model.decoder import FUSED
from jaxstream.model.layers import Weights
from jaxstream.model.lora import merge
from jaxstream.model.network import frames_per_block, parameter_shapes, tower_weights
from jaxstream.model.spec import ModelSpec
from jaxstream.model.weight_names import LAYERS, TOWER
from jaxstream.weights.load import open_model
from jaxstream.weights.source import ModelSource, place


@dataclass(frozen=True, repr=False, eq=False)
class LoadedModel:
    """Any number of engines may share one of these."""

    spec: ModelSpec
    weights: Weights
    """These are all but the tower's. They may be a trainer's own arrays, however it has sharded them."""
    tower: Weights
    template: ChatTemplate
    settings: WatchSettings
    usage: Usage
    """This is the model's own usage, with what `settings` change."""
    dtype: np.dtype
    mesh: Mesh

    @classmethod
    def load(
        cls, model: str | PathLike | ModelSource, settings: WatchSettings | None = None, device: Any = None
    ) -> Self:
        """Loads onto one device, with LoRA merged in and the matmuls that share an input fused."""
        runtime.start()
        settings = settings or WatchSettings()
        source = model if isinstance(model, ModelSource) else open_model(fspath(model), settings.checkpoint)
        usage, shapes = settings.applied_to(source.usage), parameter_shapes(source.spec)
        if missing := [name for name in shapes if name not in source.tensors]:
            raise UserError(f"this model has no {missing[0]}; train it first")
        if device is None or isinstance(device, str):
            device = _first_device(device)
        dtype = runtime.compute_dtype(settings.dtype, device)
        mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), [device])
        placement = sharding.replicated(mesh)
        rest = [name for name in shapes if not name.startswith((LAYERS, TOWER))]
        weights = source.load({name: jax.ShapeDtypeStruct(shapes[name], dtype, sharding=placement) for name in rest})
        weights |= _read_fused_layers(source, [name for name in shapes if name.startswith(LAYERS)], dtype, placement)
        tower = source.load(
            tower_weights(source.spec, dtype, jax.sharding.SingleDeviceSharding(device), device.platform)
        )
        return cls(source.spec, weights, tower, source.chat_template(usage.system), settings, usage, dtype, mesh)

    @property
    def device(self) -> Any:
        return self.mesh.local_devices[0]

    @property
    def geometry(self) -> FrameGeometry:
        if self.spec.tower is None:
            raise UserError("this model has no vision tower, so it cannot watch a video")
        return self.template.geometry

    @property
    def reads_published_frames(self) -> bool:
        """The published layout reproduces the papers' tables, so it also reads frames as their code does."""
        return self.usage.layout == "published"

    def dialogue(self, messages: Iterable[Message | tuple[float, str]]) -> Dialogue:
        """Starts a dialogue. A user's message may be given as (seconds, text)."""
        return Dialogue(self.template, self.usage, self.settings, map(_as_message, messages))

    @functools.cached_property
    def _longest_block(self) -> int:
        return frames_per_block(self.spec, self.device.platform)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return choose_kernel(self.device, self.dtype)

    def features(self, frames: Sequence[np.ndarray], most: int) -> list[jax.Array]:
        """Starts the tower on preprocessed frames, and does not wait. Its blocks are sized for `most` at a time."""
        blocks = -(-most // self._longest_block)
        block = -(-most // blocks)
        by_size, features = defaultdict(list), dict[int, jax.Array]()
        for number, frame in enumerate(frames):
            by_size[frame.shape].append(number)
        for numbers in by_size.values():
            for first in range(0, len(numbers), block):
                some = numbers[first : first + block]
                pixels = np.stack([frames[number] for number in some + some[-1:] * (block - len(some))])
                features.update(zip(some, steps.encode(self.spec, self._kernel, self.tower, pixels), strict=False))
        return [features[number] for number in range(len(frames))]


def _first_device(platform: str | None) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError as error:
        raise UserError(f"{option('device', platform)}: {error}") from None


def _as_message(given: Any) -> Message:
    match given:
        case Message():
            return given
        case (Real() as seconds, str(text)):
            return Message("user", text, float(seconds))
    raise UserError(f"a message should be (seconds, text), and {reprlib.repr(given)} is not")


def _read_fused_layers(source: ModelSource, names: Sequence[str], dtype: np.dtype, placement: Any) -> dict[str, Any]:
    """Reads the decoder's layers for `StreamingModel(spec, fused=True)`, with an array for each layer.

    Each stack is read to its end before the next, because a checkpoint restores a whole stack for any of its layers.
    """
    scale = source.spec.lora.scale if source.spec.lora else 0

    def read(name: str, dtype: DTypeLike) -> Iterator[jax.Array]:
        stack = source.tensors[name]
        like = jax.ShapeDtypeStruct(stack.shape[1:], dtype, sharding=placement)
        return (place(name, stack.layer(index), like) for index in range(stack.shape[0]))

    def merged(name: str) -> list[jax.Array]:
        module, _, kind = name.rpartition(".")
        if kind != "weight" or f"{module}.lora_A" not in names:
            return list(read(name, dtype))
        a, b = (list(read(f"{module}.lora_{part}", np.float32)) for part in "AB")
        layers = zip(read(name, source.tensors[name].dtype), a, b, strict=True)
        return [_merge_on_device(*layer, scale, dtype).block_until_ready() for layer in layers]

    weights = {name: merged(name) for name in names if ".lora_" not in name}
    for whole, parts in FUSED.items():
        for kind in [kind for kind in ("weight", "bias") if f"{LAYERS}{parts[0]}.{kind}" in weights]:
            stacks = [weights.pop(f"{LAYERS}{part}.{kind}") for part in parts]
            # A layer's parts are let go as they are joined, so that only one layer is on the device twice.
            weights[f"{LAYERS}{whole}.{kind}"] = [
                jnp.concatenate([stack.pop(0) for stack in stacks]).block_until_ready()
                for _ in range(source.spec.decoder.num_layers)
            ]
    return {name: tuple(layers) for name, layers in weights.items()}


_merge_on_device = jax.jit(merge, static_argnums=4)
