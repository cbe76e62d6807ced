"""What the training loop asks of an objective."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxstream.data.plan import Bucket
from jaxstream.model.layers import Weights
from jaxstream.training.batches import Batch, BatchSource
from jaxstream.training.forward import Execution
from jaxstream.training.step import Arrays


class Outcome(NamedTuple):
    """One example's row of what the devices reported."""

    number: int
    report: dict[str, Any]


Fetch = Callable[[Iterable[tuple[Arrays, np.ndarray]]], list[Outcome]]
"""Takes each micro-batch's report with its examples, and returns the outcomes of the examples that were loaded."""


class Summary(NamedTuple):
    """What to log about a step or a validation."""

    scalars: dict[str, float]
    pictures: dict[str, bytes] = {}  # noqa: RUF012
    texts: dict[str, str] = {}  # noqa: RUF012
    fit: dict[str, Any] | None = None
    """The settings that a validation fitted, and the videos that it saw."""


class Objective(Protocol):
    trained_heads: set[str]
    metric_names: list[str]
    """The metrics that `validate` can give."""
    largest: Bucket
    """The shape of the longest row that a step can have."""

    @property
    def extra_values(self) -> int:
        """How many values the objective itself keeps on each device, in the precision of matmuls."""

    def describe_batch(self, bucket: Bucket, execution: Execution) -> Arrays:
        """Returns the shapes and shardings of a micro-batch of examples in this bucket."""

    def loss(self, weights: Weights, batch: Arrays, execution: Execution) -> tuple[jax.Array, Arrays]:
        """Returns each row's loss, and what else to report about each row."""

    def start(self, source: BatchSource, execution: Execution, weights: Weights) -> None:
        """Compiles what is needed beside the step, so that a stop signal never waits for the compiler."""

    def batches(self, step: int, weights: Weights) -> Iterator[Batch]:
        """Yields a step's micro-batches, with all their arrays already on the devices."""

    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        """Returns what to log about a step. The scalars must include its `frames`, `tokens` and `flops`."""

    def validate(self, step: int, weights: Weights, fetch: Fetch) -> Summary:
        """Scores the held-out examples. Results must come through `fetch`, where the hosts can agree to stop."""


def outcomes_of(examples: np.ndarray, report: Arrays) -> list[Outcome]:
    """Splits a fetched report by row. Spare rows are left out, and examples that failed to load have weight 0."""
    rows = [(row, int(number)) for row, number in enumerate(examples) if number >= 0]
    return [Outcome(number, jax.tree.map(operator.itemgetter(row), report)) for row, number in rows]


def means(pairs: Iterable[tuple[str, Any]]) -> dict[str, float]:
    groups = defaultdict(list)
    for name, value in pairs:
        groups[name].append(float(value))
    return {name: sum(values) / len(values) for name, values in groups.items()}
