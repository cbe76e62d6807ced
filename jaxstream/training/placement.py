"""Chooses how a job lies on its devices, and compiles its step, before any weight is read."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstream import console, sharding
from jaxstream.data.plan import Bucket
from jaxstream.model.attention import choose_kernel
from jaxstream.training import memory
from jaxstream.training.forward import Execution
from jaxstream.training.job import Job
from jaxstream.training.objective import Objective
from jaxstream.training.step import Stepper


class Placement(NamedTuple):
    layout: memory.Layout
    stepper: Stepper
    largest_step: jax.stages.Compiled


def demand_of(job: Job, objective: Objective, dtype: np.dtype) -> memory.Demand:
    config = job.config
    return memory.Demand(
        job.source.spec, job.shapes, config.model.train, objective.largest, dtype.itemsize, objective.extra_values
    )


def make_stepper(
    job: Job, objective: Objective, layout: memory.Layout, dtype: np.dtype, devices: Sequence[Any]
) -> Stepper:
    mesh = sharding.make_mesh(layout.mesh, devices)
    execution = Execution(mesh, dtype, choose_kernel(devices[0], dtype), layout.recompute)
    return Stepper(objective.loss, job.step_shapes, job.trained, job.config.optimizer, execution)


def place(
    job: Job, objective: Objective, dtype: np.dtype, devices: Sequence[Any], capacity: memory.Devices
) -> Placement:
    """The fastest layout that fits, first by estimate and then by the compiler's figure for the longest batch."""
    demand = demand_of(job, objective, dtype)
    for layout in memory.fitting_layouts(job.config, demand, capacity):
        stepper = make_stepper(job, objective, layout, dtype, devices)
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
    """The step for each bucket. Compilations run side by side, and a second start finds them cached."""
    stepper, rest = placement.stepper, [bucket for bucket in buckets if bucket != job.buckets[-1]]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(stepper.lower(objective.describe_batch(bucket, stepper.execution)).compile) for bucket in rest
        ]
        steps = [future.result() for future in console.progress(futures, desc="Compiling", leave=False, delay=2)]
    return dict(zip(rest, steps, strict=True)) | {job.buckets[-1]: placement.largest_step}
