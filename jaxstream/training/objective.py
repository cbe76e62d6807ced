"""What the training loop asks of an objective, and the code that all objectives share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstream import console, sharding
from jaxstream.data.plan import Bucket
from jaxstream.model.decoder import FUSED
from jaxstream.model.layers import Weights
from jaxstream.model.spec import ModelSpec
from jaxstream.training.batches import Batch, BatchSource, row_count
from jaxstream.training.dispatch import Dispatcher, Outcome
from jaxstream.training.job import Job
from jaxstream.training.step import Arrays, Execution


class Summary(NamedTuple):
    """What to log about a step or a validation."""

    scalars: dict[str, float]
    pictures: dict[str, bytes] = {}  # noqa: RUF012
    texts: dict[str, str] = {}  # noqa: RUF012
    fit: dict[str, Any] | None = None
    """These are the settings that a validation fitted, and the videos that it saw."""


class Objective(ABC):
    _job: Job
    trained_heads: set[str]
    metric_names: list[str]
    """These are the metrics that `validate` can give."""
    largest: Bucket
    """This is the shape of the longest row that a step can have."""
    extra_values = 0
    """The objective itself keeps this many values on each device, in the precision of matmuls."""

    @abstractmethod
    def _empty_rows(self, bucket: Bucket, rows: int) -> dict[str, Any]:
        """Returns the NumPy arrays of a micro-batch with no examples, without its features."""

    @abstractmethod
    def loss(self, weights: Weights, batch: Arrays, execution: Execution) -> tuple[jax.Array, Arrays]:
        """Returns each row's loss, and what else to report about each row."""

    @abstractmethod
    def start(self, source: BatchSource, execution: Execution, weights: Weights) -> None:
        """Compiles what is needed beside the step, so that a stop signal never waits for the compiler."""

    @abstractmethod
    def batches(self, step: int, weights: Weights) -> Iterator[Batch]:
        """Yields a step's micro-batches, with all their arrays already on the devices."""

    @abstractmethod
    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        """Returns what to log about a step. The scalars must include those of `_work`."""

    @abstractmethod
    def validate(self, step: int, weights: Weights, dispatcher: Dispatcher) -> Summary:
        """Scores the held-out examples. Results must come through the dispatcher, where the hosts can agree to stop."""

    def describe_batch(self, bucket: Bucket, execution: Execution) -> Arrays:
        """Returns the shapes and shardings of a micro-batch of examples in this bucket."""
        rows, placement = row_count(self._job, execution), sharding.by_rows(execution.mesh)
        arrays = self._empty_rows(bucket, rows)
        if bucket.frames:
            shape = (rows, bucket.frames, *self._job.source.spec.geometry.features)
            arrays["features"] = jax.ShapeDtypeStruct(shape, execution.dtype)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), arrays)

    def compile_each(
        self, lower: Callable[[Arrays], jax.stages.Lowered], buckets: Sequence[Bucket], execution: Execution
    ) -> dict[Bucket, jax.stages.Compiled]:
        """Compiles a function of a micro-batch for each bucket, in parallel."""
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(lower(self.describe_batch(bucket, execution)).compile) for bucket in buckets]
            shown = console.progress(futures, desc="Compiling", leave=False, delay=2)
            return {bucket: future.result() for bucket, future in zip(buckets, shown, strict=True)}

    def _work(self, sizes: np.ndarray) -> dict[str, float]:
        """Counts a step's tokens, frames and FLOPs, from rows of (tokens, frames, learned tokens)."""
        tokens, frames, _ = sizes.sum(axis=0, dtype=int).tolist()
        flops = step_flops(self._job.source.spec, self._job.config.model.train, sizes)
        return {"frames": frames, "tokens": tokens, "flops": float(flops.sum())}

    def _by_dataset(self, number: int, metrics: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Puts the name of an example's data set before the name of each of its metrics."""
        return [(f"{self._job.examples[number].dataset}/{name}", value) for name, value in metrics.items()]


def means(pairs: Iterable[tuple[str, Any]]) -> dict[str, float]:
    groups = defaultdict(list)
    for name, value in pairs:
        groups[name].append(float(value))
    return {name: sum(values) / len(values) for name, values in groups.items()}


def step_flops(spec: ModelSpec, train: Collection[str], sizes: np.ndarray) -> np.ndarray:
    """Counts the forward and backward pass, without remat, for rows of (tokens, frames, learned tokens).

    After its attention, the last layer is needed only at each frame's last token and at the learned tokens.
    """
    tokens, frames, learned = sizes.astype(float).T
    decoder, projections = spec.decoder, 0.0
    for name, (inputs, outputs) in decoder.projections.items():
        rank = spec.lora.rank if spec.lora and name in spec.lora.targets else 0
        each = (6 if "decoder" in train else 4) * inputs * outputs + 6 * rank * (inputs + outputs)
        in_last_layer = tokens if name in FUSED["qkv_proj"] else frames + learned
        projections += each * ((decoder.num_layers - 1) * tokens + in_last_layer)
    # Fused kernels compute half of the score matrix, in two matmuls forward and five back.
    attention = 7 * decoder.num_layers * tokens**2 * decoder.num_heads * decoder.head_dim
    logits = (6 if "lm_head" in train else 4) * decoder.hidden_size * decoder.vocab_size
    return projections + attention + frames * spec.costs.projector_flops + learned * logits
