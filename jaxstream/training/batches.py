"""The source of micro-batches: rows from the loader, through the tower's stage, onto the devices."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxstream import console, sharding
from jaxstream.data import plan
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.loader import ClipReader, ClipTable, Loader, affordable_workers
from jaxstream.data.plan import NO_EXAMPLE, Bucket
from jaxstream.hardware import usable_cores
from jaxstream.training.features import FeatureStage, feature_bits
from jaxstream.training.job import Job
from jaxstream.training.step import Arrays, Execution

_MOST_WORKERS_A_DEVICE = 48
"""At 0.5 frames a second of 720p video, one H100 keeps about this many busy."""


class Batch(NamedTuple):
    """A micro-batch. It comes from the source with only its features, and an objective adds the other arrays."""

    arrays: Arrays
    examples: np.ndarray
    """Each row has its number in the job's examples, or NO_EXAMPLE."""
    bucket: Bucket
    local_examples: list[int]
    """These are the numbers of this host's rows, with NO_EXAMPLE also where a video failed."""

    def with_rows(self, local: dict[str, Any], mesh: Mesh) -> Self:
        """Adds arrays, given this host's rows of them."""
        return self._replace(arrays=self.arrays | sharding.spread_rows(mesh, local))


def row_count(job: Job, execution: Execution) -> int:
    return job.config.batch_rows(sharding.MeshShape(**execution.mesh.shape).slots)


def _default_workers() -> int:
    cores, most = usable_cores(), _MOST_WORKERS_A_DEVICE * jax.local_device_count()
    return max(1, min(most, cores // 4 if jax.default_backend() == "cpu" else cores - 2))


class BatchSource:
    """Loads ahead through the rest of the run, validations included, so micro-batches must be taken in that order."""

    def __init__(
        self, job: Job, execution: Execution, cache: FeatureCache | None, done: int, validate_first: bool
    ) -> None:
        self._job, self._done = job, done
        self._told_of_damage = False
        rows, lengths = row_count(job, execution), job.sizes[:, 0]
        self._local = [row for run in sharding.local_rows(execution.mesh, rows) for row in run]
        self.steps = plan.micro_batches(job.plan.order[done:], lengths, job.buckets, rows)
        self.validations = plan.micro_batches(job.held_out[None], lengths, job.validation_buckets, rows)
        self.while_waiting: Callable[[], None] = lambda: None

        self._tower_flops = self._waited = 0.0
        # The other hosts are taken to encode as many frames as this one.
        spec, hosts = job.source.spec, rows / len(self._local)
        sizes = spec.geometry.sizes if spec.tower else ()
        self._flops_per_frame = {size: spec.costs_at(size).tower_flops * hosts for size in sizes}
        self._stage = FeatureStage(job.source, execution, rows, cache) if job.source.spec.tower else None

        held_out = self.validations.examples[0]
        order = [held_out if validate_first else held_out[:0]]
        for step, batches in enumerate(self.steps.examples, done + 1):
            order += [batches, held_out] if job.validates_after(step) else [batches]
        numbers = np.concatenate(order)[:, self._local].ravel()
        self._folder = tempfile.TemporaryDirectory(prefix="jaxstream-")
        clips = ClipTable.write(Path(self._folder.name), [example.clip for example in job.examples], numbers)

        geometry, bits = job.source.spec.geometry, feature_bits(execution.dtype)
        frame_bytes = max(3 * max(map(math.prod, geometry.sizes)), math.prod(geometry.features) * bits.itemsize)
        row_bytes = int(job.sizes[:, 1].max()) * frame_bytes
        settings = job.config.loader
        wanted = _default_workers() if settings.workers is None else settings.workers
        workers = affordable_workers(wanted, row_bytes) if row_bytes else 0
        reader = ClipReader(clips, geometry, bits, cache)
        self._loader = Loader(reader, len(numbers), workers, settings.timeout_seconds, len(self._local), row_bytes)

    def training(self, step: int) -> Iterator[Batch]:
        return (self._load(*batch, step) for batch in self.steps.of(step - self._done - 1))

    def validation(self, step: int) -> Iterator[Batch]:
        return (self._load(*batch, step) for batch in self.validations.of(0))

    def take_costs(self) -> dict[str, float]:
        """Gives the tower's FLOPs, and the time spent waiting for the loader, since the last call."""
        costs = {"tower_flops": self._tower_flops, "data_wait_seconds": self._loader.waited - self._waited}
        self._tower_flops, self._waited = 0.0, self._loader.waited
        return costs

    def _load(self, examples: np.ndarray, bucket: Bucket, step: int) -> Batch:
        numbers = examples[self._local].tolist()
        rows = [self._loader.next(self.while_waiting) for _ in numbers]
        for index, row in enumerate(rows):
            if row.damaged and not self._told_of_damage:
                self._told_of_damage = True
                console.say(f"{row.damaged} in the feature cache is damaged. All damaged features are computed again.")
            if row.error:
                self._record_failure(numbers[index], step, row.error)
                numbers[index] = NO_EXAMPLE
            if row.frames is not None:
                self._tower_flops += len(row.frames) * self._flops_per_frame[row.frames.shape[2:0:-1]]
        arrays = {"features": self._stage.features(rows, bucket.frames)} if self._stage and bucket.frames else {}
        return Batch(arrays, examples, bucket, numbers)

    def _record_failure(self, number: int, step: int, cause: str) -> None:
        example = self._job.examples[number]
        console.say(f"Step {step}: {example.dataset} example {example.id} gets weight 0: {cause}")
        record = {"step": step, "dataset": example.dataset, "example": example.id, "cause": cause}
        # Each host has a file of its own, since appending to one is not safe on a shared disk.
        path = self._job.config.run_dir / f"failed-examples-{jax.process_index()}.jsonl"
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)

    def close(self) -> None:
        self._loader.close()
        self._folder.cleanup()
        if self._stage:
            self._stage.close()
