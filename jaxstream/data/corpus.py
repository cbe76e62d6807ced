"""All the examples of a run, from its list of data sets."""

import gc
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jaxstream.config import Config
from jaxstream.data.catalog import stored
from jaxstream.data.conversation import Conversation
from jaxstream.data.dataset import Dataset
from jaxstream.data.prompts import draw
from jaxstream.data.readers import raise_problems, read_list
from jaxstream.data.readers.source import VALIDATION
from jaxstream.data.split import real_paths, split_by_video, spread
from jaxstream.errors import UserError, counted

VIDEOS_FORMAT = 1


@dataclass(frozen=True)
class Corpus:
    train: list[Conversation]
    validation: list[Conversation]
    weights: dict[str, float]
    """By data set name, in the order of the list."""
    left_out: list[dict[str, str]] = field(default_factory=list)
    """The `dataset`, `video` and `cause` of each loss, and the `example` where the video itself is fine."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """For each data set and for validation, a hash of all that affects training, but of no folder."""
    videos: dict[str, Any] = field(default_factory=dict)
    """What the probes found, as JSON holds it. A resumed run hands it back as `pinned`."""
    summary: tuple[str, ...] = ()
    """Short lines for the screen: what each data set gives, and what it lost."""


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Loading makes millions of objects and no cycles. Searching them for some is a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def load_corpus(config: Config, pinned: Mapping[str, Any] | None = None) -> Corpus:
    """Reads and checks all annotations, probes their videos, and sets validation examples aside.

    With `pinned`, videos count as what they were when the run began, so the examples stay the same.
    """
    sets, validation_sets = _load_datasets(config, pinned)
    train = everything = [example for dataset in sets for example in dataset.examples]
    settings, validation, notes = config.validation, [], []
    if validation_sets:
        pool = [example for dataset in validation_sets for example in dataset.examples]
        pool.sort(key=lambda example: draw(config.seed, VALIDATION, example.id))
        validation = spread(pool, settings.max_examples)
        unused = len(pool) - len(validation)
        notes += [f"{dataset.name}: {note}" for dataset in validation_sets for note in dataset.notes()]
        if both := set(real_paths(validation).values()) & set(real_paths(train).values()):
            notes.append(f"videos that are also trained on: {len(both):,}")
    elif settings.share:
        train, validation = split_by_video(everything, settings.share, settings.max_examples, config.seed)
        if not (train and validation):
            raise UserError("validation.share needs a data set with at least two videos; add some, or set 0")
        unused = len(everything) - len(train) - len(validation)
    if validation and unused:
        notes.append(f"validation.max_examples={settings.max_examples} leaves {unused:,} examples unused")

    summary, fingerprints = [], {}
    for place, dataset in enumerate(sets):
        weight = dataset.entry.weight
        title = dataset.name if weight == 1 else f"{dataset.name} (weight {weight:g})"
        summary += _section(title, _members(dataset, train), dataset.notes())
        fingerprints[dataset.name] = _fingerprint([dataset], train, place, weight, config.prompts.system)
    if validation:
        summary += _section(VALIDATION, validation, notes)
    fingerprints[VALIDATION] = _fingerprint(validation_sets or sets, validation)
    return Corpus(
        train=train,
        validation=validation,
        weights={dataset.name: dataset.entry.weight for dataset in sets},
        left_out=[item for dataset in sets + validation_sets for item in dataset.left_out()],
        fingerprints=fingerprints,
        videos={
            "format": VIDEOS_FORMAT,
            "train": {dataset.name: stored(dataset.videos) for dataset in sets},
            "val": {dataset.name: stored(dataset.videos) for dataset in validation_sets},
        },
        summary=tuple(summary),
    )


def _load_datasets(config: Config, pinned: Mapping[str, Any] | None) -> tuple[list[Dataset], list[Dataset]]:
    if config.data is None:
        raise UserError("there is no data to train on; set data=FILE to a .csv, a .jsonl or a JSON list")
    problems: list[str] = []
    lists = [
        read_list(config.data, "train", problems),
        read_list(config.validation.data, "val", problems) if config.validation.data else [],
    ]
    raise_problems(problems)
    train, validation = (
        [
            Dataset(found, config, (pinned or {}).get(found.source.split, {}).get(found.source.name, {}))
            for found in sets
        ]
        for sets in lists
    )
    if problems := [problem for dataset in train + validation if (problem := dataset.problem())]:
        raise UserError("\n".join(problems))
    return train, validation


def _members(dataset: Dataset, examples: Sequence[Conversation]) -> list[Conversation]:
    return [example for example in examples if example.dataset == dataset.name]


def _section(title: str, examples: Sequence[Conversation], notes: Sequence[str]) -> list[str]:
    frames = sum(example.clip.count for example in examples if example.clip)
    return [
        f"{title}: {counted(len(examples), 'example')}, {counted(frames, 'frame')}",
        *(f"  {note}" for note in notes),
    ]


def _fingerprint(sets: Sequence[Dataset], examples: Sequence[Conversation], *settings: object) -> str:
    parts = [dataset.fingerprint(members) for dataset in sets if (members := _members(dataset, examples))]
    return hashlib.sha256(ascii(settings).encode() + b"".join(parts)).hexdigest()
