"""Chooses how a job lies on its devices, and compiles its step, before any weight is read."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from jaxstream import sharding
from jaxstream.data.plan import Bucket
from jaxstream.hardware import CARDS
from jaxstream.model.attention import choose_kernel
from jaxstream.training import memory
from jaxstream.training.forward import Execution
from jaxstream.training.job import Job
from jaxstream.training.objective import Objective
from jaxstream.training.step import Stepper, compile_each

_MOST_UNROLLED_CPU_LAYERS = 12


class Placement(NamedTuple):
    layout: memory.Strategy
    stepper: Stepper
    largest_step: jax.stages.Compiled


def demand_of(job: Job, objective: Objective, dtype: np.dtype) -> memory.Demand:
    config = job.config
    return memory.Demand(
        job.source.spec, job.shapes, config.model.train, objective.largest, dtype.itemsize, objective.extra_values
    )


def _pays_to_unroll(job: Job, layout: memory.Strategy, platform: str) -> bool:
    """Unrolled layers take longer to compile, in proportion to their number.

    A GPU wins that back within a few thousand examples, by the scan's copies. A CPU hardly feels those, and gains only
    by the last layer's savings, which count for most in a shallow model. Under full remat a CPU needs the scan to save
    memory, and so does `fsdp`, or the compiler may gather every layer's weights at once. TPUs keep the scan too.
    """
    if platform == "tpu" or layout.mesh.fsdp > 1:
        return False
    is_shallow = job.source.spec.decoder.num_layers <= _MOST_UNROLLED_CPU_LAYERS
    decodes = job.config.objective == "grpo"  # A scan would copy every layer's weights for each decoded token.
    return platform == "gpu" or ((is_shallow or decodes) and layout.recompute == "named")


def make_stepper(
    job: Job, objective: Objective, layout: memory.Strategy, dtype: np.dtype, devices: Sequence[Any], unrolled: bool
) -> Stepper:
    mesh = sharding.make_mesh(layout.mesh, devices)
    execution = Execution(mesh, dtype, choose_kernel(devices[0], dtype), layout.recompute, unrolled)
    return Stepper(objective.loss, job.step_shapes, job.trained, job.config.optimizer, execution)


def _candidates(job: Job, demand: memory.Demand, capacity: memory.Devices) -> Iterator[tuple[memory.Strategy, bool]]:
    """Each layout with whether it is unrolled. A scan may fit where unrolled layers just do not."""
    for layout in memory.fitting_layouts(job.config, demand, capacity):
        if job.config.unroll is None and _pays_to_unroll(job, layout, capacity.platform):
            yield layout, True
        yield layout, bool(job.config.unroll)


def place(
    job: Job, objective: Objective, dtype: np.dtype, devices: Sequence[Any], capacity: memory.Devices
) -> Placement:
    """The fastest layout that fits, first by estimate and then by the compiler's figure for the longest batch."""
    demand = demand_of(job, objective, dtype)
    for layout, unrolled in _candidates(job, demand, capacity):
        stepper = make_stepper(job, objective, layout, dtype, devices, unrolled)
        try:
            step = stepper.lower(objective.describe_batch(job.buckets[-1], stepper.execution)).compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # the TPU's compiler refuses what does not fit
                raise
            continue
        layout = layout._replace(memory=layout.memory.compiled(step))
        if sum(layout.memory) <= capacity.memory:
            return Placement(layout, stepper, step)
    raise memory.does_not_fit(layout, job.config, demand, capacity)


def compile_steps(
    job: Job, objective: Objective, placement: Placement, buckets: Sequence[Bucket]
) -> Mapping[Bucket, jax.stages.Compiled]:
    """The step for each bucket. A second start finds them cached."""
    stepper, rest = placement.stepper, [bucket for bucket in buckets if bucket != job.buckets[-1]]
    steps = compile_each(lambda bucket: stepper.lower(objective.describe_batch(bucket, stepper.execution)), rest)
    return steps | {job.buckets[-1]: placement.largest_step}


_PER_HOST = 8

# The H100 SXM's published limits, by their names in XLA's GpuDeviceInfoProto.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": CARDS["h100"].memory,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def h100s(count: int) -> list[Any]:
    """Devices that a step can be compiled for, but not run on. Needs the CUDA extra."""
    from jax._src.lib import cuda_versions

    assert cuda_versions is not None
    major, rest = divmod(cuda_versions.cudnn_get_version(), 10_000)
    minor = rest // 100
    limits = " ".join(f"{name}: {value}" for name, value in _H100.items())
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {CARDS["h100"].kinds[0]}"
        dnn_version_info {{ major: {major} minor: {minor} }}
        gpu_device_info {{ {limits} dnn_version: "{major}.{minor}.0" cuda_compute_capability {{ major: 9 }} }}
    """
    topology = f"1x{-(-count // _PER_HOST)}x{min(count, _PER_HOST)}"
    return topologies.get_topology_desc(platform="cuda", topology=topology, target_config=description).devices[:count]
