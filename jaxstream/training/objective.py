"""What the loop asks of an objective."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxstream.data.plan import Bucket
from jaxstream.model.layers import Weights
from jaxstream.training.batches import Batch, BatchSource
from jaxstream.training.dispatch import Flight
from jaxstream.training.forward import Execution
from jaxstream.training.step import Arrays


class Outcome(NamedTuple):
    """One example's part of what the devices reported."""

    number: int
    report: dict[str, Any]


class Summary(NamedTuple):
    scalars: dict[str, float]
    pictures: dict[str, bytes] = {}  # noqa: RUF012
    texts: dict[str, str] = {}  # noqa: RUF012
    fit: dict[str, Any] | None = None
    """The settings that a validation fitted, and the videos that it saw."""


class Objective(Protocol):
    trained_heads: set[str]
    metric_names: list[str]
    """What `validate` can give."""
    largest: Bucket
    """The longest row of a step."""

    @property
    def extra_values(self) -> int:
        """What the objective itself keeps on each device, in the precision of products."""

    def describe_batch(self, bucket: Bucket, execution: Execution) -> Arrays:
        """The shapes and shardings of what `batches` gives for examples in this bucket."""

    def loss(self, weights: Weights, batch: Arrays, execution: Execution) -> tuple[jax.Array, Arrays]:
        """Each row's loss, and what else to report about each row."""

    def start(self, source: BatchSource, execution: Execution, weights: Weights) -> None:
        """Compiles what is needed beside the step, so that a stop signal never waits for the compiler."""

    def batches(self, step: int, weights: Weights) -> Iterator[Batch]: ...

    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        """What to log about a step, with its `frames`, `tokens` and `operations`."""

    def validate(self, step: int, weights: Weights, flight: Flight) -> Summary: ...


def outcomes_of(batch_examples: np.ndarray, report: Arrays) -> list[Outcome]:
    """Splits a fetched report by row. Spare slots are left out, and failed ones have weight 0."""
    rows = [(row, int(number)) for row, number in enumerate(batch_examples) if number >= 0]
    return [Outcome(number, jax.tree.map(operator.itemgetter(row), report)) for row, number in rows]


def means(pairs: Iterable[tuple[str, Any]]) -> dict[str, float]:
    groups = defaultdict(list)
    for name, value in pairs:
        groups[name].append(float(value))
    return {name: sum(values) / len(values) for name, values in groups.items()}
