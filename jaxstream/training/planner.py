"""Chooses a job's mesh and remat policy from the memory that a step needs, and compiles the step.

All of this happens before any weight is read.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import psutil

from jaxstream import sharding
from jaxstream.config import MeshSettings
from jaxstream.data.plan import Bucket
from jaxstream.errors import UserError, listing
from jaxstream.hardware import CARDS, GIB, MEMORY_FRACTION
from jaxstream.model.attention import backward_workspace, choose_kernel, platform_kernel
from jaxstream.model.network import frames_per_block
from jaxstream.model.weight_names import TOWER
from jaxstream.sharding import MeshShape
from jaxstream.training.job import Job
from jaxstream.training.objective import Objective
from jaxstream.training.step import TEXT_CHUNK, Execution, Remat, Stepper

_BATCHES_IN_FLIGHT = 3
_MOST_UNROLLED_CPU_LAYERS = 12


@dataclass(frozen=True)
class Devices:
    count: int
    memory: int
    """JAX may use this many bytes of each device."""
    platform: str

    @classmethod
    def present(cls) -> Self:
        device = jax.local_devices()[0]
        limit = (device.memory_stats() or {}).get("bytes_limit")
        memory = limit or psutil.virtual_memory().total // jax.local_device_count()
        return cls(jax.device_count(), memory, device.platform)

    @classmethod
    def of_card(cls, card: str, count: int) -> Self:
        return cls(count, int(CARDS[card].memory * MEMORY_FRACTION), CARDS[card].platform)


class Memory(NamedTuple):
    """The bytes that a run needs on each device."""

    frozen: int
    trained: int
    """This includes Adam's moments and the summed gradients."""
    tower: int
    """This covers its weights and activations, and the features of the micro-batches in flight."""
    step: int
    """This is for activations and other working space."""

    def __str__(self) -> str:
        parts = "frozen weights", "trained weights and optimiser", "tower and features", "activations"
        unit, scale = ("GiB", GIB) if sum(self) >= GIB else ("MiB", 2**20)
        details = ", ".join(f"{part} {size / scale:.1f}" for part, size in zip(parts, self, strict=True))
        return f"{sum(self) / scale:.1f} {unit} ({details})"

    def compiled(self, step: Any) -> Self:
        """Replaces the estimate for the step with what the compiler has allotted."""
        return self._replace(step=step.memory_analysis().temp_size_in_bytes)


class Layout(NamedTuple):
    mesh: MeshShape
    remat: Remat
    memory: Memory

    def __str__(self) -> str:
        return f"{self.mesh} recompute={self.remat}"


class Placement(NamedTuple):
    """The layout that was chosen, and the step that was compiled to check it."""

    layout: Layout
    stepper: Stepper
    steps: dict[Bucket, jax.stages.Compiled]


@dataclass(frozen=True)
class Planner:
    """Finds the layouts that fit. To find advice for a run that has none, it asks changed copies of itself."""

    job: Job
    objective: Objective
    dtype: np.dtype
    devices: Devices
    dropped_frames: int = 0
    """The longest example is taken to have this many frames fewer."""

    def place(self, devices: Sequence[Any]) -> Placement:
        """Gives the fastest layout that fits, first by estimate and then by compiling the longest bucket."""
        longest = self.job.buckets[-1]
        for layout in self.fitting_layouts():
            for unrolled in self._unroll_choices(layout):
                stepper = self.stepper(layout.mesh, layout.remat, unrolled, devices)
                try:
                    step = stepper.lower(self.objective.describe_batch(longest, stepper.execution)).compile()
                except jax.errors.JaxRuntimeError as error:
                    if "RESOURCE_EXHAUSTED" not in str(error):  # The TPU's compiler refuses what does not fit.
                        raise
                    continue
                layout = layout._replace(memory=layout.memory.compiled(step))
                if self._fits(layout):
                    return Placement(layout, stepper, {longest: step})
        raise self._out_of_memory(layout)

    def stepper(self, mesh: MeshShape, remat: Remat, unrolled: bool, devices: Sequence[Any]) -> Stepper:
        job, kernel = self.job, choose_kernel(devices[0], self.dtype)
        execution = Execution(sharding.make_mesh(mesh, devices), self.dtype, kernel, remat, unrolled)
        return Stepper(self.objective.loss, job.step_shapes, job.trained, job.config.optimizer, execution)

    def _unroll_choices(self, layout: Layout) -> list[bool]:
        """Unrolled layers take longer to compile, in proportion to their number, and a scan may fit where they do not.

        A GPU wins that time back within a few thousand examples, by the scan's copies. A CPU hardly feels those, and
        gains only by the last layer's savings, which count for most in a shallow model. Under full remat a CPU needs
        the scan to save memory, and so does `fsdp`, or the compiler may gather every layer's weights at once.
        """
        config, platform = self.job.config, self.devices.platform
        if config.unroll is not None:
            return [config.unroll]
        if platform == "tpu" or layout.mesh.fsdp > 1:
            return [False]
        is_shallow = self.job.source.spec.decoder.num_layers <= _MOST_UNROLLED_CPU_LAYERS
        pays = platform == "gpu" or (is_shallow and layout.remat == "named")
        return [True, False] if pays else [False]

    def fitting_layouts(self) -> list[Layout]:
        """Gives the layouts that fit by estimate, fastest first. If there is none, the error says what would work."""
        layouts = self._layouts()
        if fitting := list(filter(self._fits, layouts)):
            return fitting
        if layouts:
            raise self._out_of_memory(min(layouts, key=lambda layout: sum(layout.memory)))
        no_mesh = f"mesh.data × mesh.fsdp × mesh.tensor must be {self.devices.count}, the number of devices"
        cause = next(map(self._mesh_error, self._meshes()), no_mesh)
        raise UserError(listing(f"{cause}. These settings would work:", self._advice()))

    def _fits(self, layout: Layout) -> bool:
        return sum(layout.memory) <= self.devices.memory

    def _layouts(self) -> list[Layout]:
        wanted = self.job.config.recompute
        remats: tuple[Remat, ...] = ("named", "full") if wanted == "auto" else (wanted,)
        meshes = (mesh for mesh in self._meshes() if not self._mesh_error(mesh))
        return [Layout(mesh, remat, self.estimate(mesh, remat)) for mesh in meshes for remat in remats]

    def _meshes(self) -> Iterator[MeshShape]:
        """Yields the meshes that agree with the settings, from the least communication to the most."""
        count, wanted = self.devices.count, self.job.config.mesh
        divisors = [n for n in range(1, count + 1) if count % n == 0]
        for tensor in divisors:
            for fsdp in (n for n in divisors if count // tensor % n == 0):
                mesh = MeshShape(count // tensor // fsdp, fsdp, tensor)
                if all(getattr(wanted, axis) in (None, size) for axis, size in mesh._asdict().items()):
                    yield mesh

    def _mesh_error(self, mesh: MeshShape) -> str | None:
        num_kv_heads, examples = self.job.source.spec.decoder.num_kv_heads, self.job.config.examples_per_step
        if num_kv_heads % mesh.tensor:
            return f"mesh.tensor={mesh.tensor} does not divide the model's {num_kv_heads} KV heads"
        if mesh.slots > examples:
            return f"{mesh} takes {mesh.slots} examples at once, and a step has {examples}"
        return None

    def estimate(self, mesh: MeshShape, remat: Remat) -> Memory:
        """Estimates by arithmetic what the longest micro-batch needs."""
        job, platform, size = self.job, self.devices.platform, self.dtype.itemsize
        spec, decoder, largest = job.source.spec, job.source.spec.decoder, self.objective.largest
        rows = job.config.rows_per_slot(mesh.slots)
        length = largest.tokens - self.dropped_frames * min(len(job.template.frame(x)) for x in spec.geometry.sizes)
        frames = rows * (largest.frames - self.dropped_frames)

        held = {name: sharding.shard_size(name, shape, mesh) for name, shape in job.shapes.items()}
        tower = sum(count for name, count in held.items() if name.startswith(TOWER))
        trained = sum(held[name] for name in job.trained)
        frozen = sum(held.values()) - tower - trained + self.objective.extra_values
        tower += _BATCHES_IN_FLIGHT * frames * math.prod(spec.geometry.features)
        if spec.tower:
            tower += frames_per_block(spec, platform) * spec.costs.tower_activations

        mlp = decoder.intermediate_size / mesh.tensor
        saved, logit_rows = float(decoder.hidden_size), 2 * min(largest.text, TEXT_CHUNK)
        if remat == "named":
            heads = 2 * (decoder.num_heads + decoder.num_kv_heads) * decoder.head_dim / mesh.tensor
            saved += decoder.hidden_size + heads + 2 * mlp
            logit_rows += largest.text
        step = rows * length * size * (decoder.num_layers * saved + 4 * mlp + 4 * decoder.hidden_size)
        step += 4 * rows * logit_rows * decoder.vocab_size / mesh.tensor
        step += frames * spec.costs.projector_activations * size
        step += 2 * spec.costs.deepstack * rows * length * decoder.hidden_size * size  # with their gradients
        step += 4 * trained  # These are the micro-batch's own gradients.
        kernel = platform_kernel(platform, in_bfloat16=size == 2)
        queries = length * decoder.num_heads * decoder.head_dim * size / mesh.tensor
        step += rows * backward_workspace(kernel, length, queries, decoder.num_kv_heads / mesh.tensor)
        if mesh.fsdp > 1:  # Two layers, the embeddings and lm_head may be gathered at once.
            layer = sum(map(math.prod, decoder.projections.values()))
            step += 2 * size * (layer + decoder.vocab_size * decoder.hidden_size) / mesh.tensor
        return Memory(size * frozen, 16 * trained, size * tower, int(step))

    def _out_of_memory(self, layout: Layout) -> UserError:
        title = (
            f"this run needs {layout.memory} on each device with {layout}, and each has "
            f"{self.devices.memory / GIB:.1f} GiB. By estimate, any of these would fit:"
        )
        return UserError(listing(title, self._advice()))

    def _advice(self) -> list[str]:
        """Lists changes that would fit. If another mesh or remat policy is enough, nothing else is suggested."""
        config, count = self.job.config, self.devices.count
        free = self._with_settings(mesh=MeshSettings(), recompute="auto")
        if found := free._first_fit(""):
            return found
        found += free._with_settings(examples_per_device=1)._first_fit("examples_per_device=1 ")
        light = tuple(part for part in config.model.train if part in ("lora", "projector", "heads"))
        found += free._with_settings(model=config.model.replace(train=light))._first_fit(
            f"model.train=[{','.join(light)}] "
        )
        if config.examples_per_step < count:
            found += free._with_settings(examples_per_step=count)._first_fit(f"examples_per_step={count} ")
        if half := self.objective.largest.frames // 2:
            change = f"video.max_frames={half} "
            if "max_num_frames" in self.job.corpus.max_frames_keys.values():
                change = f"max_num_frames: {half} in each data set, with "
            found += replace(free, dropped_frames=self.objective.largest.frames - half)._first_fit(change)
        for more in (2, 4, 8, 16, 32, 64):
            larger = replace(free, devices=replace(self.devices, count=more))
            can_add = more > count and self.devices.platform != "cpu"
            if can_add and (fit := larger._first_fit(f"{more} such devices, with ")):
                return found + fit
        return found or ["none: use a smaller model, or devices with more memory"]

    def _with_settings(self, **settings: Any) -> Self:
        return replace(self, job=replace(self.job, config=self.job.config.replace(**settings)))

    def _first_fit(self, change: str) -> list[str]:
        return [f"{change}{layout}" for layout in self._layouts() if self._fits(layout)][:1]
