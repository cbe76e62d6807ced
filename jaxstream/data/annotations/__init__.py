"""Reads annotation files into items. `FORMATS` names the reader and the layout of each `dataset_cls`."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.config import exact
from jaxstream.data.annotations import aha_mmduet, layouts, plain
from jaxstream.data.annotations.benchmarks import (
    read_charades,
    read_mrhisum,
    read_qvhighlights,
    read_segments,
    read_tvsum,
)
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import ExampleBuilder
from jaxstream.data.annotations.schema import VALIDATION, DatasetEntry, DatasetSource, Split, checked
from jaxstream.data.annotations.tables import json_lines, json_records
from jaxstream.errors import UserError, listing, suggestion
from jaxstream.files import read_json, read_typed

MAX_PROBLEMS = 50

LIST = "list"
"""The format of a JSON list of data sets, which is not a data set itself."""


class DatasetFormat(NamedTuple):
    read: Callable[[DatasetSource], Iterable[Item]]
    lay_out: Callable[[Item, ExampleBuilder], None] = layouts.release
    fps: float | None = None
    """The benchmark's frame rate."""
    max_frames: int | None = None
    """The frame at which the benchmark stops watching. Training ignores it."""
    windows: bool = True
    """Whether a long video trains as consecutive windows. The published recipes truncate it."""

    @property
    def is_plain(self) -> bool:
        return self.lay_out is layouts.plain


FORMATS = {
    "plain": DatasetFormat(plain.read_file, layouts.plain),
    "tvsum": DatasetFormat(read_tvsum, fps=1),
    "mrhisum": DatasetFormat(read_mrhisum, layouts.titled, fps=1),
    "qvhighlights": DatasetFormat(read_qvhighlights, fps=1),
    "charades": DatasetFormat(read_charades, fps=2, max_frames=400),
    "youcook2": DatasetFormat(read_segments, fps=0.5, max_frames=200),
    "activitynet": DatasetFormat(read_segments, fps=0.5, max_frames=200),
    "coin": DatasetFormat(read_segments, fps=0.5, max_frames=200),
    "questions": DatasetFormat(aha_mmduet.read_test_file, fps=2, max_frames=400),
    "DenseVideoCaptioningStreamDataset": DatasetFormat(aha_mmduet.read_captions, layouts.captions, windows=False),
    "MAGQAStreamDataset": DatasetFormat(aha_mmduet.read_qa, layouts.qa, windows=False),
    "GroundingStreamDataset": DatasetFormat(aha_mmduet.read_grounding, windows=False),
    "HiSumDataset": DatasetFormat(read_mrhisum, layouts.titled, windows=False),
    "HIHD": DatasetFormat(aha_mmduet.read_hihd, windows=False),
}
_USER_FUNCTION = DatasetFormat(plain.read_with_function, layouts.plain)

_CHARADES_LINE = re.compile(r"^[ \t]*\S+(?:[ \t]+[-\d.]+){2}[ \t]*##", re.MULTILINE)
_JSON_KEYS = {
    "dataset_cls": LIST,
    "question_id": "questions",
    "database": "youcook2",
    "test_keys": "mrhisum",
    "train_keys": "mrhisum",
    "sentences": "activitynet",
    "qid": "qvhighlights",
}


class Annotations(NamedTuple):
    source: DatasetSource
    format: DatasetFormat
    items: list[Item]


class Items(NamedTuple):
    items: list[Item]
    notes: list[str]
    """A line for each thing in the files that the items do not hold."""


def read_items(
    data: Path, videos: Path | None = None, kind: str | None = None, split: Split | None = None, scoring: bool = False
) -> Items:
    """Reads whole videos to predict or to score, in the order of the file. No video needs to exist.

    `data` is any annotation file, or a JSON list of data sets. `kind` is a `dataset_cls`, for a file that
    does not show its own. From a file with several splits this takes the test split, or else validation.
    """
    kind = kind or _detect_format(data)
    entries = [value for _, value in json_records(data)] if kind == LIST else [{"dataset_cls": kind, "anno_file": data}]
    given = {key: value for key, value in {"video_root": videos, "split": split}.items() if value}
    entries = [entry | given if isinstance(entry, dict) else entry for entry in entries]
    problems: list[str] = []
    sets = read_datasets(entries, "test", problems, origin=data, scoring=scoring)
    items, notes = [], []
    for source, format, members in sets:
        entry = source.entry
        fps = entry.frame_fps or format.fps
        for item in members:
            item.id = f"{source.name}/{item.id}" if len(sets) > 1 else item.id
            item.root = entry.video_root
            item.fps = exact(fps) if fps else None
            item.max_frames = format.max_frames
        items += members[: entry.max_examples]
        notes += [f"{source.name}: skipped {count:,} {what}" for what, count in source.skipped.items()]
        if entry.max_examples and entry.max_examples < len(members):
            notes.append(f"{source.name}: max_examples took the first {entry.max_examples:,} of {len(members):,}")
    repeated = [id for id, count in Counter(str(item.id) for item in items).items() if count > 1]
    raise_problems(problems + [f"{data}: the id {id} names more than one item" for id in repeated])
    if not items:
        raise UserError(listing(f"{data} holds no item", notes))
    return Items(items, notes)


def read_datasets(
    data: Path | Sequence[Any], split: Split, problems: list[str], origin: Path | str = "data", scoring: bool = False
) -> list[Annotations]:
    """Reads every data set of a list, or one file. It adds each error to `problems`, and goes on."""
    try:
        records = _entry_records(data, origin)
    except UserError as error:
        problems.append(str(error))
        return []
    entries = [(place, entry) for place, value in records if (entry := checked(DatasetEntry, value, place, problems))]
    reserved = {entry.name for _, entry in entries if entry.name}
    names = {VALIDATION}
    results = []
    for place, entry in entries:
        stem = entry.anno_file.stem
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = entry.name or next(one for one in candidates if one not in names | reserved)
        if name in names:
            problems.append(f"{place}: the name {name} is taken; choose another")
        names.add(name)
        if not scoring and not entry.video_root.is_dir():
            problems.append(f"{place}: video_root {entry.video_root.absolute()} is not a folder")
        try:
            results.append(_read_dataset(DatasetSource(name, entry, split, place, problems, scoring)))
        except UserError as error:
            problems.append(str(error))
    plain.share_between_files([(found.source, found.items) for found in results if found.format.is_plain], problems)
    return results


def _read_dataset(source: DatasetSource) -> Annotations:
    name = source.entry.dataset_cls
    format = _USER_FUNCTION if ":" in name else FORMATS.get(name)
    if format is None:
        raise UserError(f"{source.place}: unknown dataset_cls {name}; {suggestion(name, FORMATS)}")
    items = list(format.read(source))
    seen: Counter[str | None] = Counter()
    for item in items:
        seen[item.video] += 1
        item.rng_key = f"{item.video or 'text'}#{seen[item.video]}"
        if item.id == "":
            item.id = item.rng_key
        if source.entry.source_fps and not item.source_fps:
            item.source_fps = exact(source.entry.source_fps)
    return Annotations(source, format, items)


def raise_problems(problems: Sequence[str]) -> None:
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - MAX_PROBLEMS:,} more"] if len(problems) > MAX_PROBLEMS else []
        raise UserError(listing(f"Problems in the data ({len(problems):,}):", problems[:MAX_PROBLEMS] + more))


def _entry_records(data: Path | Sequence[Any], origin: Path | str) -> list[tuple[str, Any]]:
    if not isinstance(data, Path):
        records = [(f"{origin}: entry {number}", value) for number, value in enumerate(data, 1)]
    else:
        try:
            kind = _detect_format(data) if data.suffix else LIST
        except UserError:
            if data.suffix.lower() != ".json":
                raise
            kind = LIST  # Read as a list, a JSON file of no known format gets its errors reported entry by entry.
        records = json_records(data) if kind == LIST else [(str(data), {"dataset_cls": kind, "anno_file": data})]
    if not records:
        raise UserError(f"{data or origin} lists no data set")
    return records


def _detect_format(path: Path) -> str:
    """Tells a file's `dataset_cls` by its suffix and by the keys of its first record."""
    match path.suffix.lower():
        case ".mat":
            return "tvsum"
        case ".tsv" if "tvsum" in path.name.lower():
            return "tvsum"
        case ".txt" if _CHARADES_LINE.search(read_typed(path)):
            return "charades"
        case ".h5":
            raise UserError(f"{path}: for Mr.HiSum name its split file, and keep this one beside it")
        case ".jsonl":
            first = next(json_lines(path, []), ("", None))[1]
            return "qvhighlights" if {"qid", "vid"} <= _keys(first) else "plain"
        case ".json":
            content = read_json(path, read_typed)
            members = content.values() if isinstance(content, dict) else content
            keys = _keys(content) | _keys(next(iter(members), None) if isinstance(content, dict | list) else None)
            if known := [kind for key, kind in _JSON_KEYS.items() if key in keys]:
                return known[0]
            if not keys & {"video", "query", "messages"} or "video_uid" in keys:
                raise UserError(f"{path}: cannot tell its kind; name it with dataset_cls in a list of data sets")
    return "plain"


def _keys(value: Any) -> set[str]:
    return set(value) if isinstance(value, dict) else set()
