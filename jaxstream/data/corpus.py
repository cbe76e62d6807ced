"""Loads all the examples of a run from its list of data sets."""

import gc
import hashlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxstream.config import Config
from jaxstream.data.annotations import raise_problems, read_datasets
from jaxstream.data.annotations.schema import MAX_FPS, MAX_FRAMES, MIN_FPS, VALIDATION
from jaxstream.data.dataset import Dataset
from jaxstream.data.example import Example
from jaxstream.data.probing import to_json
from jaxstream.data.prompts import draw
from jaxstream.data.validation import REPLIES, real_paths, split_by_video, take_capped, targets, unmeasured
from jaxstream.errors import UserError, counted

VIDEOS_FORMAT = 2
FIRST_VIDEOS_FORMAT = 1
"""A run of this version chose validation examples at random only, and may have trained on marks as zeros."""


@dataclass(frozen=True)
class Corpus:
    train: list[Example]
    validation: list[Example]
    weights: dict[str, float]
    """The weight of each data set by its name, in the order of the list."""
    left_out: list[dict[str, str]] = field(default_factory=list)
    """The `dataset`, `video` and `cause` of each thing left out, and its `example` if the video itself is fine."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Each data set, and validation, has a hash of all that affects training. No folder enters it."""
    videos: dict[str, Any] = field(default_factory=dict)
    """What the probes found, as JSON holds it. A resumed run hands it back as `pinned`."""
    summary: tuple[str, ...] = ()
    """Short lines for the screen, which say what each data set gives, and what it lost."""
    plain: frozenset[str] = frozenset()
    """The names in `fingerprints` whose examples come from the plain format."""
    max_frames_keys: dict[str, str] = field(default_factory=dict)
    """The key that changes each data set's frame limit: `video.max_frames`, or its entry's own `max_num_frames`."""
    knows_stretch: bool = True
    """Whether every probe says if its video's pixels are square."""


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
def load_corpus(config: Config, pinned: Mapping[str, Any] | None = None, *, need_stretch: bool = False) -> Corpus:
    """Reads and checks all annotations, probes their videos, and sets validation examples aside.

    With `pinned`, videos count as what they were when the run began, so the examples stay the same.
    With `need_stretch`, a video is probed again if its cached probe does not say whether its pixels are square.
    """
    version = pinned["format"] if pinned else VIDEOS_FORMAT
    sets, validation_sets = _load_datasets(config, pinned, need_stretch)
    train = everything = [example for dataset in sets for example in dataset.examples]
    pool = [example for dataset in validation_sets for example in dataset.examples]
    labelled = targets(pool or everything)
    wanted = [] if version == FIRST_VIDEOS_FORMAT else labelled
    settings = config.validation
    validation, notes = [], []
    if validation_sets:
        pool.sort(key=lambda example: draw(config.seed, VALIDATION, example.rng_key))
        validation = take_capped(pool, settings.max_examples, wanted)
        unused = len(pool) - len(validation)
        notes += [f"{dataset.name}: {note}" for dataset in validation_sets for note in dataset.notes()]
        if both := set(real_paths(validation).values()) & set(real_paths(train).values()):
            notes.append(f"videos that are also trained on: {len(both):,}")
    elif settings.share:
        train, validation = split_by_video(everything, settings.share, settings.max_examples, config.seed, wanted)
        if not (train and validation):
            raise UserError("validation.share needs a data set with at least two videos; add some, or set 0")
        unused = len(everything) - len(train) - len(validation)
    if validation and unused:
        notes.append(f"validation.max_examples={settings.max_examples} leaves {unused:,} examples unused")
    if validation:
        is_chosen = bool(wanted) and not validation_sets
        notes += [_cannot_measure(target, is_chosen) for target in unmeasured(validation, labelled)]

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
            "format": version,
            "train": {dataset.name: to_json(dataset.videos) for dataset in sets},
            "val": {dataset.name: to_json(dataset.videos) for dataset in validation_sets},
        },
        summary=tuple(summary),
        max_frames_keys={dataset.name: dataset.max_frames_key for dataset in validation_sets + sets},
        knows_stretch=all(
            isinstance(video, str) or video.stretch for one in sets + validation_sets for video in one.videos.values()
        ),
        plain=frozenset(
            [dataset.name for dataset in sets if dataset.format.is_plain]
            + [VALIDATION for dataset in validation_sets or sets if dataset.format.is_plain]
        ),
    )


def _cannot_measure(target: str, is_chosen: bool) -> str:
    needed = "a reply" if target == REPLIES else "both positive and negative frames"
    metric = "the loss of replies" if target == REPLIES else f"{target}_ap"
    if is_chosen:
        return f"no split can measure {metric}: no video that training can spare has an example with {needed}"
    return f"these examples cannot measure {metric}: none has {needed}"


def how_to_continue(run_dir: Path) -> str:
    """Advises the user of a run that cannot resume because its labels were wrong."""
    settings = [str(run_dir / "config.yaml"), f"model.adapter={run_dir}", f"run_dir={run_dir}-continued"]
    command = shlex.join(["python", "-m", "jaxstream.train", *settings])
    return f"To continue from its weights, in a new run with the right labels:\n  {command}"


def _load_datasets(
    config: Config, pinned: Mapping[str, Any] | None, need_stretch: bool
) -> tuple[list[Dataset], list[Dataset]]:
    if config.data is None:
        raise UserError("there is no data to train on; set data=FILE to a .csv, a .jsonl or a JSON list")
    if config.video.fps and not MIN_FPS <= config.video.fps <= MAX_FPS:
        raise UserError(f"video.fps is {config.video.fps:g}: should lie between {MIN_FPS} and {MAX_FPS}")
    if config.video.max_frames and config.video.max_frames > MAX_FRAMES:
        raise UserError(f"video.max_frames is {config.video.max_frames}: should be at most {MAX_FRAMES}")
    problems: list[str] = []
    for_training = read_datasets(config.data, "train", problems)
    for_validation = read_datasets(config.validation.data, "val", problems) if config.validation.data else []
    try:
        raise_problems(problems)
    except UserError as error:
        entries = [found.source.entry for found in for_training + for_validation if found.format.is_plain]
        origins = tuple(f"{origin}: " for entry in entries for origin in (entry.anno_file, entry.dataset_cls))
        if pinned and pinned["format"] == FIRST_VIDEOS_FORMAT and any(one.startswith(origins) for one in problems):
            raise UserError(
                f"{error}\nIf these files are as they were when {config.run_dir} began, an earlier release passed "
                f"over this, so the run's labels were wrong and it cannot resume. Fix the files first. "
                + how_to_continue(config.run_dir)
            ) from None
        raise
    pinned = pinned or {}
    train, validation = (
        [Dataset(one, config, pinned.get(split, {}).get(one.source.name, {}), need_stretch) for one in found]
        for split, found in (("train", for_training), ("val", for_validation))
    )
    if problems := [problem for dataset in train + validation if (problem := dataset.problem(resuming=bool(pinned)))]:
        raise UserError("\n".join(problems))
    return train, validation


def _members(dataset: Dataset, examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if example.dataset == dataset.name]


def _section(title: str, examples: Sequence[Example], notes: Sequence[str]) -> list[str]:
    frames = sum(example.clip.count for example in examples if example.clip)
    heading = f"{title}: {counted(len(examples), 'example')}, {counted(frames, 'frame')}"
    return [heading, *(f"  {note}" for note in notes)]


def _fingerprint(sets: Sequence[Dataset], examples: Sequence[Example], *settings: object) -> str:
    parts = [dataset.fingerprint(members) for dataset in sets if (members := _members(dataset, examples))]
    return hashlib.sha256(ascii(settings).encode() + b"".join(parts)).hexdigest()
