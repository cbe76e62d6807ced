"""Decides which examples form each step, and fits the few shapes that they are padded to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from jaxstream.config import Config
from jaxstream.data.example import Example
from jaxstream.errors import UserError

Count = TypeVar("Count", int, np.ndarray)

MAX_STEPS = 10_000_000
MAX_EXAMPLES = 200_000_000
"""This limits a whole plan, and also one epoch, repeats included."""

NO_EXAMPLE = -1
"""This takes the place of an example's number in a row that only fills out a micro-batch."""

# A bucket costs a compilation, so one more must save this fraction of all tokens. The bar is lower
# while padding is high, where several small savings add up.
MIN_SAVING = 0.015
HIGH_PADDING = 0.06
MIN_SAVING_AT_HIGH_PADDING = 0.005


@dataclass(frozen=True)
class Bucket:
    """A compiled shape. An example fits every bucket that has at least its tokens."""

    tokens: int
    frames: int
    text: int


@dataclass(frozen=True)
class Plan:
    order: np.ndarray
    """This is int32[steps, examples_per_step], and holds indices into the corpus's training examples."""
    steps_per_epoch: int
    examples_per_epoch: int
    """If these are too few for one step, they repeat to fill it."""


def fit_buckets(sizes: np.ndarray, most: int = 8) -> tuple[Bucket, ...]:
    """Gives the ascending buckets that pad `sizes`, rows of (tokens, frames, learned tokens), the least."""
    if not len(sizes):
        return ()
    buckets = []
    for length in _best_lengths(sizes[:, 0], most):
        _, frames, text = sizes[sizes[:, 0] <= length].max(axis=0)
        buckets.append(Bucket(length, int(frames), int(round_up(text, 32))))
    return tuple(buckets)


def round_up(values: Count, multiple: Count | int) -> Count:
    return -(-values // multiple) * multiple


def _allowed_length(tokens: np.ndarray) -> np.ndarray:
    return round_up(tokens.astype(np.int64), np.where(tokens > 1024, 128, 32))


def _best_lengths(tokens: np.ndarray, most: int) -> list[int]:
    lengths, counts = np.unique(_allowed_length(tokens), return_counts=True)
    covered = np.cumsum(counts)
    # cost[j] is the fewest tokens that hold all examples up to lengths[j], and ends[j] are the buckets that do it.
    cost = lengths * covered
    ends = [[j] for j in range(len(lengths))]
    for _ in range(most - 1):
        next_cost, next_ends = cost.copy(), list(ends)
        for j in range(1, len(lengths)):
            totals = cost[:j] + lengths[j] * (covered[j] - covered[:j])
            before = int(totals.argmin())
            next_cost[j], next_ends[j] = totals[before], [*ends[before], j]
        high = 1 - tokens.sum() / cost[-1] > HIGH_PADDING
        if 1 - next_cost[-1] / cost[-1] < (MIN_SAVING_AT_HIGH_PADDING if high else MIN_SAVING):
            break
        cost, ends = next_cost, next_ends
    return lengths[ends[-1]].tolist()


def make_plan(train: Sequence[Example], weights: Mapping[str, float], sizes: np.ndarray, config: Config) -> Plan:
    """Plans the whole run from the seed and the data. `weights` are by data set, and `sizes` by example."""
    members: dict[str, list[int]] = {name: [] for name in weights}
    for index, example in enumerate(train):
        members[example.dataset].append(index)
    quotas = [
        (np.array(indices, np.int32), round(weights[name] * len(indices)))
        for name, indices in members.items()
        if indices
    ]
    examples = sum(quota for _, quota in quotas)
    batch_size = config.examples_per_step
    if not examples:
        raise UserError("the data sets' weights leave no example in an epoch; raise one")
    steps_per_epoch = max(1, examples // batch_size)
    steps = config.steps or config.epochs * steps_per_epoch
    if steps > MAX_STEPS or max(steps * batch_size, examples) > MAX_EXAMPLES:
        raise UserError(
            f"{steps:,} steps of {batch_size:,} examples, from epochs of {examples:,}, are past the limits of "
            f"{MAX_STEPS:,} steps and {MAX_EXAMPLES:,} examples; lower steps, epochs or the weights"
        )
    # Lengths are grouped as coarsely as buckets can be, which leaves a step's company to the shuffle.
    lengths = _allowed_length(sizes[:, 0])
    order = np.empty((steps, batch_size), np.int32)
    for epoch, first in enumerate(range(0, steps, steps_per_epoch)):
        rng = np.random.default_rng([config.seed, epoch])
        pool = np.concatenate([np.resize(rng.permutation(indices), quota) for indices, quota in quotas])
        chosen = np.resize(rng.permutation(pool), steps_per_epoch * batch_size)
        if config.loader.group_by_length:
            rows = rng.permutation(chosen[np.argsort(lengths[chosen], kind="stable")].reshape(-1, batch_size))
        else:
            rows = chosen.reshape(-1, batch_size)
        order[first : first + steps_per_epoch] = rows[: steps - first]
    return Plan(order, steps_per_epoch, examples)


@dataclass(frozen=True)
class MicroBatches:
    """Holds groups of examples, such as steps, each cut into equally many micro-batches."""

    examples: np.ndarray
    """This is [groups, micro-batches, rows], and holds example numbers or NO_EXAMPLE."""
    bucket_numbers: np.ndarray
    """This is [groups, micro-batches]."""
    buckets: Sequence[Bucket]

    def of(self, group: int) -> list[tuple[np.ndarray, Bucket]]:
        pairs = zip(self.examples[group], self.bucket_numbers[group], strict=True)
        return [(examples, self.buckets[number]) for examples, number in pairs]

    def used_buckets(self) -> list[Bucket]:
        return [self.buckets[number] for number in np.unique(self.bucket_numbers)]

    def padding(self, lengths: np.ndarray) -> float:
        """Gives the fraction of the computed tokens that belong to no example."""
        computed = np.array([bucket.tokens for bucket in self.buckets])[self.bucket_numbers].sum()
        return 1 - lengths[self.examples[self.examples != NO_EXAMPLE]].sum() / (computed * self.examples.shape[-1])


def micro_batches(groups: np.ndarray, lengths: np.ndarray, buckets: Sequence[Bucket], rows: int) -> MicroBatches:
    """Cuts each row of `groups` into micro-batches. Like lengths go together, as each is padded to its longest."""
    longest_first = np.take_along_axis(groups, np.argsort(-lengths[groups], axis=1, kind="stable"), axis=1)
    padded = np.pad(longest_first, ((0, 0), (0, -groups.shape[1] % rows)), constant_values=NO_EXAMPLE)
    examples = padded.reshape(len(groups), padded.shape[1] // rows, rows)
    numbers = np.searchsorted([bucket.tokens for bucket in buckets], lengths[examples[..., 0]])
    return MicroBatches(examples, numbers, buckets)
