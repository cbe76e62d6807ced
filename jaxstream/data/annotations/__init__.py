"""Annotation files to items: a short reader for each kind of data set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.config import exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.kinds import LIST, Kind, kind_named, kind_of
from jaxstream.data.annotations.merging import share_between_files
from jaxstream.data.annotations.source import VALIDATION, Entry, Source, Split, checked
from jaxstream.data.annotations.tables import json_records
from jaxstream.errors import UserError, listing

MOST_PROBLEMS = 50

Entries = Sequence[Mapping[str, Any]]


class Annotations(NamedTuple):
    source: Source
    kind: Kind
    items: list[Item]


class Items(NamedTuple):
    items: list[Item]
    notes: list[str]
    """A line for each thing in the files that the items do not hold."""


def read_items(
    data: Path, videos: Path | None = None, kind: str | None = None, split: Split | None = None, scoring: bool = False
) -> Items:
    """Whole videos to predict or to score, in the order of the file. No video is opened, and none need exist.

    `data` is any annotation file, or a JSON list of data sets. `kind` is a `dataset_cls`, for a file that
    does not show its own. From a file with several splits this takes the test split, or else validation.
    """
    kind = kind or kind_of(data)
    entries = [value for _, value in json_records(data)] if kind == LIST else [{"dataset_cls": kind, "anno_file": data}]
    given = {key: value for key, value in {"video_root": videos, "split": split}.items() if value}
    entries = [entry | given if isinstance(entry, dict) else entry for entry in entries]
    problems: list[str] = []
    sets = read_list(entries, "test", problems, origin=data, scoring=scoring)
    items, notes = [], []
    for source, found, members in sets:
        entry = source.entry
        seen: Counter[str | None] = Counter()
        for item in members:
            seen[item.video] += 1
            item.id = f"{item.video}#{seen[item.video]}" if item.id == "" else item.id
            item.id = f"{source.name}/{item.id}" if len(sets) > 1 else item.id
            item.root = entry.video_root
            item.fps = exact(entry.frame_fps) if "frame_fps" in entry.model_fields_set else None
            item.max_frames = found.max_frames
        items += members[: entry.max_examples]
        notes += [f"{source.name}: skipped {count:,} {what}" for what, count in source.skipped.items()]
        if entry.max_examples and entry.max_examples < len(members):
            notes.append(f"{source.name}: max_examples took the first {entry.max_examples:,} of {len(members):,}")
    repeated = [id for id, count in Counter(str(item.id) for item in items).items() if count > 1]
    raise_problems(problems + [f"{data}: the id {id} names more than one item" for id in repeated])
    if not items:
        raise UserError(listing(f"{data} holds no item", notes))
    return Items(items, notes)


def read_list(
    data: Path | Entries, split: Split, problems: list[str], origin: Path | str = "data", scoring: bool = False
) -> list[Annotations]:
    """Reads every data set of a list, or one file. It adds each fault to `problems`, and goes on."""
    try:
        entries = _entries(data, origin, problems)
    except UserError as error:
        problems.append(str(error))
        return []
    taken = {VALIDATION, *(entry.name for _, entry in entries if entry.name)}
    given = {VALIDATION}
    results = []
    for place, entry in entries:
        name = entry.name or _free_name(entry.anno_file.stem, taken)
        if name in given:
            problems.append(f"{place}: the name {name} is taken; choose another")
        given.add(name)
        taken.add(name)
        if not scoring and not entry.video_root.is_dir():
            problems.append(f"{place}: video_root {entry.video_root.absolute()} is not a folder")
        try:
            kind = kind_named(entry.dataset_cls, place)
            if kind.fps and "frame_fps" not in entry.model_fields_set:
                entry = entry.model_copy(update={"frame_fps": kind.fps})
            source = Source(name, entry, split, place, problems, scoring)
            items = list(kind.read(source))
        except UserError as error:
            problems.append(str(error))
            continue
        if entry.source_fps:
            for item in items:
                item.source_fps = item.source_fps or exact(entry.source_fps)
        results.append(Annotations(source, kind, items))
    share_between_files([(found.source, found.items) for found in results if found.kind.is_plain], problems)
    return results


def raise_problems(problems: Sequence[str]) -> None:
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - MOST_PROBLEMS:,} more"] if len(problems) > MOST_PROBLEMS else []
        raise UserError(listing(f"Problems in the data ({len(problems):,}):", problems[:MOST_PROBLEMS] + more))


def _entries(data: Path | Entries, origin: Path | str, problems: list[str]) -> list[tuple[str, Entry]]:
    if not isinstance(data, Path):
        records = [(f"{origin}: entry {number}", value) for number, value in enumerate(data, 1)]
    elif _is_list(data):
        records = json_records(data)
    else:
        records = [(str(data), {"dataset_cls": kind_of(data), "anno_file": data})]
    if not records:
        raise UserError(f"{data or origin} lists no data set")
    return [(place, entry) for place, value in records if (entry := checked(Entry, value, place, problems))]


def _is_list(path: Path) -> bool:
    """A JSON file of no known kind is taken for a list, so that its faults are told entry by entry."""
    if path.suffix.lower() != ".json":
        return not path.suffix
    try:
        return kind_of(path) == LIST
    except UserError:
        return True


def _free_name(stem: str, taken: set[str]) -> str:
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
