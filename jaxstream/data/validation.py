"""Chooses the validation examples, so that each head and the loss of replies can be measured on them."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxstream.data.example import Example, Message
from jaxstream.data.prompts import draw

REPLIES = "replies"
"""A target is something that validation measures: a head, by its name, or the replies."""


def targets(examples: Sequence[Example]) -> list[str]:
    """Returns the heads that have labels, and `REPLIES` if there are any."""
    heads = sorted({head for example in examples for head in example.labels})
    return [*heads, REPLIES] if any(has_positive(example, REPLIES) for example in examples) else heads


def has_positive(example: Example, target: str) -> bool:
    """A positive is a label above 0, or a reply to learn."""
    if target == REPLIES:
        return any(isinstance(turn, Message) and turn.role == "assistant" and turn.learn for turn in example.turns)
    return target in example.labels and bool((example.labels[target] > 0).any())


def measures(example: Example, target: str) -> bool:
    """Average precision is taken within an example, so a head needs positive and negative frames in one."""
    if not has_positive(example, target):
        return False
    return target == REPLIES or bool(np.nanmin(example.labels[target]) < np.nanmax(example.labels[target]))


def unmeasured(examples: Sequence[Example], wanted: Sequence[str]) -> list[str]:
    return [target for target in wanted if not any(measures(example, target) for example in examples)]


def round_robin(examples: Iterable[Example], limit: int) -> list[Example]:
    """Takes up to `limit` examples, from each data set in turn."""
    rounds = itertools.zip_longest(*_by_dataset(examples))
    return list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), limit))


def take_capped(examples: Sequence[Example], limit: int, wanted: Sequence[str]) -> list[Example]:
    """Works like `round_robin`, but keeps an example that measures each `wanted` target if there is one."""
    first: list[Example] = []
    chosen = round_robin(examples, limit)
    if lacking := [target for target in unmeasured(chosen, wanted) if not unmeasured(examples, [target])]:
        for target in [*lacking, *wanted]:
            if unmeasured(first, [target]):
                first += itertools.islice((example for example in examples if measures(example, target)), 1)
        chosen = [*first, *(example for example in chosen if example not in first)][:limit]
    return chosen


def split_by_video(
    examples: Sequence[Example], fraction: float, limit: int, seed: int, wanted: Sequence[str]
) -> tuple[list[Example], list[Example]]:
    """Returns training and validation examples with no video in common.

    Each data set offers a `fraction` of its videos, but never one with over half of any set's examples. Those that
    the cap leaves unused stay in training. Videos then change sides only so that each `wanted` target has a
    positive to train on and, where a second video has one, can be measured.
    """
    split = _VideoSplit(examples, seed)
    offered: set[int] = set()
    for videos in split.sets.values():
        spare = sorted(videos.keys() - split.needed)
        offered.update(spare[: min(max(1, round(fraction * len(videos))), len(videos) - 1)])
    validation = round_robin(split.examples_of(offered), limit)
    drawn = {split.rank[example] for example in validation}
    split.held = set(drawn)
    for target in wanted:
        split.keep_a_positive(target, wanted)
    for target in wanted:
        split.hold_a_measure(target, wanted)
    if split.held != drawn or unmeasured(validation, wanted):
        validation = take_capped(split.examples_of(split.held), limit, wanted)
    held = {split.rank[example] for example in validation}
    return [example for example in examples if split.rank[example] not in held], validation


class _VideoSplit:
    """Tracks which videos are held out. A video is identified by its random rank."""

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self.rank = _video_ranks(examples, seed)
        self.sets = {
            members[0].dataset: Counter(self.rank[example] for example in members) for members in _by_dataset(examples)
        }
        self.needed = {
            video for sizes in self.sets.values() for video, size in sizes.most_common(1) if 2 * size > sizes.total()
        }
        """A video with more than half of a data set's examples is never held out."""
        self.held: set[int] = set()
        self._videos: dict[int, list[Example]] = defaultdict(list)
        for example in examples:
            self._videos[self.rank[example]].append(example)

    def examples_of(self, videos: Iterable[int]) -> list[Example]:
        return [example for video in sorted(videos) for example in self._videos[video]]

    def keep_a_positive(self, target: str, wanted: Sequence[str]) -> None:
        """If all of a target's positives are held out, one video with some gives its place to another."""
        held = [video for video in self.held if self._has_positive(video, target)]
        if not held or any(self._has_positive(video, target) for video in self._trained()):
            return
        video = min(held, key=lambda video: (self._measures(video, target), video))
        self.held.remove(video)
        others = sorted(self.sets[self._videos[video][0].dataset].keys() - self.held)
        self.held.update(itertools.islice((other for other in others if self._is_spare(other, wanted)), 1))
        self.held = self.held or {video}

    def hold_a_measure(self, target: str, wanted: Sequence[str]) -> None:
        """If no held video measures a target, the first spare one that does replaces one that measures nothing."""
        if any(self._measures(video, target) for video in self.held):
            return
        for video in sorted(self._trained()):
            if self._measures(video, target):
                peers = self.held & self.sets[self._videos[video][0].dataset].keys()
                idle = {peer for peer in peers if not any(self._measures(peer, other) for other in wanted)}
                before = self.held
                # An idle video with a positive frees the newcomer from being the last to teach the target.
                self.held = before - set(sorted(idle, key=lambda peer: (self._has_positive(peer, target), peer))[-1:])
                if self._is_spare(video, wanted):
                    self.held.add(video)
                    return
                self.held = before

    def _is_spare(self, video: int, wanted: Sequence[str]) -> bool:
        """Whether training keeps every data set, and a positive of every target, without this video."""
        if video in self.needed:
            return False
        rest = self._trained() - {video}
        return all(not rest.isdisjoint(videos) for videos in self.sets.values() if video in videos) and all(
            any(self._has_positive(other, target) for other in rest)
            for target in wanted
            if self._has_positive(video, target)
        )

    def _trained(self) -> set[int]:
        return self._videos.keys() - self.held

    def _has_positive(self, video: int, target: str) -> bool:
        return any(has_positive(example, target) for example in self._videos[video])

    def _measures(self, video: int, target: str) -> bool:
        return not unmeasured(self._videos[video], [target])


def real_paths(examples: Iterable[Example]) -> dict[str, str]:
    """Returns the file behind each video path of the examples."""
    paths = {example.clip.path for example in examples if example.clip}
    return {path: os.path.realpath(path) for path in paths}


def _video_ranks(examples: Sequence[Example], seed: int) -> dict[Example, int]:
    """Draws a random number for each example, which is the same for all that show one file or name the same video.

    It comes from names, never from paths, so that moving a folder keeps the split.
    """
    files = real_paths(examples)
    parent: dict[str, str] = {}

    def find_root(name: str) -> str:
        while name in parent:
            name = parent[name]
        return name

    first_name: dict[str, str] = {}
    for clip in (example.clip for example in examples if example.clip):
        low, high = sorted((find_root(clip.name), find_root(first_name.setdefault(files[clip.path], clip.name))))
        if low != high:
            parent[high] = low
    return {
        example: draw(seed, "validation", find_root(example.clip.name) if example.clip else example.rng_key)
        for example in examples
    }


def _by_dataset(examples: Iterable[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.dataset].append(example)
    return list(groups.values())


def with_shuffled_queries(examples: Sequence[Example], seed: int) -> list[Example]:
    """Copies each example that has a query, with the same labels but the query of a random other in its data set."""
    asked: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        if example.query and isinstance(example.turns[0], Message):
            asked[example.dataset].append(example)
    rng = np.random.default_rng(seed)
    controls = []
    for members in asked.values():
        for example in members:
            drawn = (members[number] for number in rng.permutation(len(members)))
            if other := next((other for other in drawn if other.query != example.query), None):
                controls.append(replace(example, query=other.query, turns=(other.turns[0], *example.turns[1:])))
    return controls
