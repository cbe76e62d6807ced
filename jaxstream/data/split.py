"""Choosing validation examples."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from jaxstream.data.conversation import Conversation
from jaxstream.data.prompts import draw


def spread(examples: Iterable[Conversation], most: int) -> list[Conversation]:
    """Up to `most` examples, taken from each data set in turn."""
    rounds = itertools.zip_longest(*_by_dataset(examples))
    return list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), most))


def split_by_video(
    examples: Sequence[Conversation], share: float, most: int, seed: int
) -> tuple[list[Conversation], list[Conversation]]:
    """Training and validation examples with no video in common.

    Each data set offers `share` of its videos, but never one with most of any set's examples. Those that the cap
    leaves unused stay in training.
    """
    rank = _video_ranks(examples, seed)
    sets = [Counter(rank[example] for example in members) for members in _by_dataset(examples)]
    needed = {video for videos in sets for video, count in videos.items() if 2 * count > videos.total()}
    offered: set[int] = set()
    for videos in sets:
        spare = sorted(videos.keys() - needed)
        offered.update(spare[: min(max(1, round(share * len(videos))), len(videos) - 1)])
    candidates = sorted((example for example in examples if rank[example] in offered), key=rank.__getitem__)
    validation = spread(candidates, most)
    held = {rank[example] for example in validation}
    return [example for example in examples if rank[example] not in held], validation


def real_paths(examples: Iterable[Conversation]) -> dict[str, str]:
    """The file behind each video path of the examples."""
    paths = {example.clip.path for example in examples if example.clip}
    return {path: os.path.realpath(path) for path in paths}


def _video_ranks(examples: Sequence[Conversation], seed: int) -> dict[Conversation, int]:
    """A random number for each example, the same for all that show one file or name the same video.

    It comes from names, never from paths, so that moving a folder keeps the split.
    """
    files = real_paths(examples)
    parent: dict[str, str] = {}

    def leader(name: str) -> str:
        while name in parent:
            name = parent[name]
        return name

    first_name: dict[str, str] = {}
    for clip in (example.clip for example in examples if example.clip):
        low, high = sorted((leader(clip.name), leader(first_name.setdefault(files[clip.path], clip.name))))
        if low != high:
            parent[high] = low
    return {
        example: draw(seed, "validation", leader(example.clip.name) if example.clip else example.id)
        for example in examples
    }


def _by_dataset(examples: Iterable[Conversation]) -> list[list[Conversation]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.dataset].append(example)
    return list(groups.values())
