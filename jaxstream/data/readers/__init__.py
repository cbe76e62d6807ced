"""Annotation files to drafts of conversations: a short reader for each kind of data set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxstream.data.readers.captions import read_captions
from jaxstream.data.readers.grounding import read_grounding
from jaxstream.data.readers.highlights import read_hihd, read_hisum
from jaxstream.data.readers.qa import read_qa
from jaxstream.data.readers.source import VALIDATION, Draft, Entry, Source, Split, checked
from jaxstream.data.readers.tables import json_records
from jaxstream.errors import UserError, suggestion

Reader = Callable[[Source], Iterable[Draft]]

READERS: dict[str, Reader] = {
    "DenseVideoCaptioningStreamDataset": read_captions,
    "MAGQAStreamDataset": read_qa,
    "GroundingStreamDataset": read_grounding,
    "HiSumDataset": read_hisum,
    "HIHD": read_hihd,
}


def read_list(
    data: Path | Sequence[Mapping[str, Any]], split: Split, problems: list[str]
) -> list[tuple[Source, list[Draft]]]:
    """Reads every data set of a list. It goes on past each fault, which it adds to `problems`."""
    try:
        entries = _entries(data, problems)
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
        if not entry.video_root.is_dir():
            problems.append(f"{place}: video_root {entry.video_root.absolute()} is not a folder")
        source = Source(name, entry, split, place, problems)
        try:
            results.append((source, list(_reader(source)(source))))
        except UserError as error:
            problems.append(str(error))
    return results


def _entries(data: Path | Sequence[Mapping[str, Any]], problems: list[str]) -> list[tuple[str, Entry]]:
    if isinstance(data, Path):
        records = json_records(data)
    else:
        records = [(f"data: entry {number}", value) for number, value in enumerate(data, 1)]
    if not records:
        raise UserError(f"{data or 'data'} lists no data set")
    return [(place, entry) for place, value in records if (entry := checked(Entry, value, place, problems))]


def _reader(source: Source) -> Reader:
    kind = source.entry.dataset_cls
    if kind not in READERS:
        raise UserError(f"{source.place}: unknown dataset_cls {kind}; {suggestion(kind, READERS)}")
    return READERS[kind]


def _free_name(stem: str, taken: set[str]) -> str:
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
