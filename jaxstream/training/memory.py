"""Estimates a step's memory on each device, and from that chooses the mesh and what to recompute."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import psutil

from jaxstream import sharding
from jaxstream.config import Config, MeshSettings
from jaxstream.data.plan import Bucket
from jaxstream.errors import UserError, listing
from jaxstream.hardware import GIB
from jaxstream.model.attention import backward_workspace, platform_kernel
from jaxstream.model.layers import Shape
from jaxstream.model.network import frames_per_block
from jaxstream.model.spec import ModelSpec
from jaxstream.model.weight_names import TOWER, part_of
from jaxstream.sharding import MeshShape
from jaxstream.training.forward import TEXT_CHUNK, Remat

_BATCHES_IN_FLIGHT = 3


@dataclass(frozen=True)
class Devices:
    count: int
    memory: int
    """What JAX may use of each."""
    platform: str


def present_devices() -> Devices:
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")
    memory = limit or psutil.virtual_memory().total // jax.local_device_count()
    return Devices(jax.device_count(), memory, device.platform)


class Memory(NamedTuple):
    """Bytes on each device."""

    frozen: int
    trained: int
    """With their moments and summed gradients."""
    tower: int
    """Its weights, its work and the features of the batches in flight."""
    step: int
    """Activations and other working space."""

    def __str__(self) -> str:
        parts = "frozen weights", "trained weights and optimiser", "tower and features", "activations"
        unit, scale = ("GiB", GIB) if sum(self) >= GIB else ("MiB", 2**20)
        details = ", ".join(f"{part} {size / scale:.1f}" for part, size in zip(parts, self, strict=True))
        return f"{sum(self) / scale:.1f} {unit} ({details})"

    def compiled(self, step: Any) -> "Memory":
        """With the compiler's own figure for the step in place of the estimate."""
        return self._replace(step=step.memory_analysis().temp_size_in_bytes)


class Strategy(NamedTuple):
    mesh: MeshShape
    recompute: Remat
    memory: Memory

    def __str__(self) -> str:
        return f"{self.mesh} recompute={self.recompute}"


@dataclass(frozen=True)
class Demand:
    """What a run puts on its devices."""

    spec: ModelSpec
    shapes: dict[str, Shape]
    train: Collection[str]
    largest: Bucket
    value_bytes: int
    extra_values: int

    def estimate(self, mesh: MeshShape, recompute: Remat, platform: str, rows: int = 1) -> Memory:
        """With `rows` examples on each device."""
        decoder, size = self.spec.decoder, self.value_bytes
        held = {name: sharding.shard_size(name, shape, mesh) for name, shape in self.shapes.items()}
        tower = sum(count for name, count in held.items() if name.startswith(TOWER))
        trained = sum(count for name, count in held.items() if part_of(name) in self.train)

        tokens, frames = rows * self.largest.tokens, rows * self.largest.frames
        mlp = decoder.intermediate_size / mesh.tensor
        heads = 2 * (decoder.num_heads + decoder.num_kv_heads) * decoder.head_dim / mesh.tensor
        saved = decoder.hidden_size + (recompute == "named") * (decoder.hidden_size + heads + 2 * mlp)
        layers = tokens * size * (decoder.num_layers * saved + 4 * mlp + 4 * decoder.hidden_size)
        chunk = min(self.largest.text, TEXT_CHUNK)
        logits = 4 * rows * decoder.vocab_size / mesh.tensor * (2 * chunk + (recompute == "named") * self.largest.text)
        layer = sum(map(math.prod, decoder.projections.values()))
        gathered = (mesh.fsdp > 1) * size * (2 * layer + 2 * decoder.vocab_size * decoder.hidden_size) / mesh.tensor
        projector = frames * self.spec.costs.projector_activations * size
        length, kernel = self.largest.tokens, platform_kernel(platform, in_bfloat16=size == 2)
        queries = length * decoder.num_heads * decoder.head_dim * size / mesh.tensor
        attention = rows * backward_workspace(kernel, length, queries, decoder.num_kv_heads / mesh.tensor)
        step = layers + attention + logits + gathered + projector + 4 * trained

        features = _BATCHES_IN_FLIGHT * frames * math.prod(self.spec.geometry.features)
        if self.spec.tower:
            features += frames_per_block(self.spec, platform) * self.spec.costs.tower_activations
        return Memory(
            size * (sum(held.values()) - tower - trained + self.extra_values),
            16 * trained,
            size * (tower + features),
            int(step),
        )


def _meshes(count: int, wanted: MeshSettings) -> Iterator[MeshShape]:
    """Those that agree with the settings, from the least talk between devices to the most."""
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    for tensor in divisors:
        for fsdp in (n for n in divisors if count // tensor % n == 0):
            mesh = MeshShape(count // tensor // fsdp, fsdp, tensor)
            if all(getattr(wanted, axis) in (None, size) for axis, size in mesh._asdict().items()):
                yield mesh


def _fault(mesh: MeshShape, demand: Demand, examples: int) -> str | None:
    num_kv_heads = demand.spec.decoder.num_kv_heads
    if num_kv_heads % mesh.tensor:
        return f"mesh.tensor={mesh.tensor} does not divide the model's {num_kv_heads} key heads"
    if mesh.slots > examples:
        return f"{mesh} takes {mesh.slots} examples at once, and a step has {examples}"
    return None


def _layouts(config: Config, demand: Demand, devices: Devices) -> list[Strategy]:
    modes: tuple[Remat, ...] = ("named", "full") if config.recompute == "auto" else (config.recompute,)
    return [
        Strategy(mesh, mode, demand.estimate(mesh, mode, devices.platform, config.rows_per_slot(mesh.slots)))
        for mesh in _meshes(devices.count, config.mesh)
        if not _fault(mesh, demand, config.examples_per_step)
        for mode in modes
    ]


def fitting_layouts(config: Config, demand: Demand, devices: Devices) -> list[Strategy]:
    """The ways to run that should fit, fastest first. If there is none, says what would work."""
    layouts = _layouts(config, demand, devices)
    if fitting := [layout for layout in layouts if sum(layout.memory) <= devices.memory]:
        return fitting
    if layouts:
        raise does_not_fit(min(layouts, key=lambda layout: sum(layout.memory)), config, demand, devices)
    mesh = next(_meshes(devices.count, config.mesh), None)
    cause = _fault(mesh, demand, config.examples_per_step) if mesh else None
    cause = cause or f"mesh.data × mesh.fsdp × mesh.tensor must be {devices.count}, the number of devices"
    raise UserError(listing(f"{cause}. These settings would work:", _remedies(config, demand, devices)))


def does_not_fit(layout: Strategy, config: Config, demand: Demand, devices: Devices) -> UserError:
    title = (
        f"this run needs {layout.memory} on each device with {layout}, and each has "
        f"{devices.memory / GIB:.1f} GiB. By estimate, any of these would fit:"
    )
    return UserError(listing(title, _remedies(config, demand, devices)))


def _remedies(config: Config, demand: Demand, devices: Devices) -> list[str]:
    free = config.model_copy(update={"mesh": MeshSettings(), "recompute": "auto"})
    lighter = [part for part in demand.train if part in ("lora", "projector", "heads")]
    options = [
        ("", free, demand, devices),
        ("examples_per_device=1 ", free.model_copy(update={"examples_per_device": 1}), demand, devices),
        (f"model.train=[{','.join(lighter)}] ", free, replace(demand, train=lighter), devices),
    ]
    if config.examples_per_step < (wide := devices.count):
        options.append(
            (f"examples_per_step={wide} ", free.model_copy(update={"examples_per_step": wide}), demand, devices)
        )
    if frames := demand.largest.frames // 2:
        shorter = replace(
            demand.largest, tokens=demand.largest.tokens - frames * demand.spec.geometry.tokens, frames=frames
        )
        options.append(
            (f"max_num_frames: {frames} in each data set, with ", free, replace(demand, largest=shorter), devices)
        )

    def first_fit(label: str, config: Config, demand: Demand, devices: Devices) -> list[str]:
        layouts = [layout for layout in _layouts(config, demand, devices) if sum(layout.memory) <= devices.memory]
        return [f"{label}{layout}" for layout in layouts[:1]]

    if found := first_fit(*options[0]):
        return found
    more = [replace(devices, count=count) for count in (2, 4, 8, 16, 32, 64) if count > devices.count]
    larger = [line for many in more for line in first_fit(f"{many.count} such devices, with ", free, demand, many)]
    found = [line for option in options[1:] for line in first_fit(*option)] + larger[: devices.platform != "cpu"]
    return found or ["none: use a smaller model, or devices with more memory"]
