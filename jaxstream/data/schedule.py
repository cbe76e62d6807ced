"""The plan cut into batches for a number of slots: the order in which rows are loaded and used."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxstream.data.plan import Bucket

SPARE = -1
"""In place of an example's number: a slot that only fills out a batch."""


@dataclass(frozen=True)
class Batches:
    """Groups of examples, such as steps, each cut into equally many batches."""

    examples: np.ndarray
    """int[groups, batches, rows]: example numbers, or SPARE."""
    bucket_numbers: np.ndarray
    """int[groups, batches]"""
    buckets: Sequence[Bucket]

    def of(self, group: int) -> list[tuple[np.ndarray, Bucket]]:
        pairs = zip(self.examples[group], self.bucket_numbers[group], strict=True)
        return [(examples, self.buckets[number]) for examples, number in pairs]

    def used_buckets(self) -> list[Bucket]:
        return [self.buckets[number] for number in np.unique(self.bucket_numbers)]

    def padding(self, lengths: np.ndarray) -> float:
        """The share of the computed tokens that belong to no example."""
        computed = np.array([bucket.tokens for bucket in self.buckets])[self.bucket_numbers].sum()
        return 1 - lengths[self.examples[self.examples != SPARE]].sum() / (computed * self.examples.shape[-1])


def cut(groups: np.ndarray, lengths: np.ndarray, buckets: Sequence[Bucket], rows: int) -> Batches:
    """Cuts each row of `groups` into batches. Like lengths go together, as a batch is padded to its longest."""
    longest_first = np.take_along_axis(groups, np.argsort(-lengths[groups], axis=1, kind="stable"), axis=1)
    padded = np.pad(longest_first, ((0, 0), (0, -groups.shape[1] % rows)), constant_values=SPARE)
    examples = padded.reshape(len(groups), padded.shape[1] // rows, rows)
    numbers = np.searchsorted([bucket.tokens for bucket in buckets], lengths[examples[..., 0]])
    return Batches(examples, numbers, buckets)
