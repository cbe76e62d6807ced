"""A query and a score for each second: Mr.HiSum and HIHD."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Json

from jaxstream.data.annotations.item import Item, Scores
from jaxstream.data.annotations.layout import lay_out
from jaxstream.data.annotations.source import Name, Record, Seconds, Source, SplitName, Text, ordered
from jaxstream.data.annotations.tables import MissingColumns, csv_records, open_hdf5
from jaxstream.data.annotations.timeline import RELEVANCE, Timeline, Unusable
from jaxstream.data.example import Degradation, DegradationKind
from jaxstream.errors import UserError
from jaxstream.files import read_object


def _score_array(values: Any) -> np.ndarray:
    scores = np.asarray(values, np.float32)
    if scores.ndim != 1:
        raise ValueError("should be one list of numbers")
    outside = np.flatnonzero(~((scores >= 0) & (scores <= 1)))
    if len(outside):
        raise ValueError(f"should lie between 0 and 1, and second {outside[0]} has {scores[outside[0]]:g}")
    return scores


class HiSumRow(Record):
    video_id: Name
    youtube_id: Name
    title: str = ""


class HihdRow(Record):
    youtube_id: Name
    query: Text
    scores: Annotated[Json[list[float]], AfterValidator(_score_array)]
    quality_dropout: Annotated[
        Json[list[Annotated[tuple[Seconds, Seconds, DegradationKind], AfterValidator(ordered)]]],
        BeforeValidator(lambda cell: cell or "[]"),
    ]
    training_split: SplitName


def read_hihd(source: Source) -> Iterator[Item]:
    records = csv_records(source.entry.anno_file, list(HihdRow.model_fields), source.problems)
    rows = list(source.valid(HihdRow, records))
    split = source.split_among({row.training_split for row in rows})
    for row in rows:
        if row.training_split == split:
            labels = {RELEVANCE: Scores(np.asarray(row.scores))}
            spoiled = tuple(Degradation(*span) for span in row.quality_dropout)
            yield Item(f"{row.youtube_id}.mp4", row.query, labels, worded=False, degradations=spoiled)
        else:
            source.skipped[f"rows of the split {row.training_split}"] += 1


def hisum_keys(source: Source) -> list[str]:
    path = source.entry.anno_file
    splits = read_object(path)
    split = source.split_among([name.removesuffix("_keys") for name in splits]) + "_keys"
    keys = splits.get(split)
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise UserError(f"{path}: {split} should be a list of video ids")
    return keys


def read_hisum(source: Source) -> Iterator[Item]:
    entry = source.entry
    scores_file = entry.hisum_h5_file or _beside(entry.anno_file, "*.h5")
    table = entry.hisum_metadata or _beside(entry.anno_file, "*metadata*.csv")
    if scores_file is None or table is None:
        raise UserError(
            f"{source.place}: {entry.dataset_cls} needs both hisum_h5_file and hisum_metadata, "
            f"or else one .h5 file and one metadata.csv beside {entry.anno_file}"
        )
    keys, rows = hisum_keys(source), _hisum_rows(table, source)
    with open_hdf5(scores_file) as file:
        for key in keys:
            if key not in rows:
                source.problems.append(f"{table}: entry {key}: no row has this video_id")
                continue
            try:
                labels = {RELEVANCE: Scores(_score_array(file[f"{key}/gtscore"][()]))}
            except (KeyError, OSError, TypeError, ValueError) as error:
                cause = "is missing" if isinstance(error, KeyError) else str(error)
                source.problems.append(f"{scores_file}: entry {key}: gtscore {cause}")
                continue
            row = rows[key]
            extra = {"video_uuid": row.youtube_id, "h5_identifier": key}
            yield Item(source.video_named(row.youtube_id), row.title, labels, id=key, extra=extra)


def _beside(path: Path, pattern: str) -> Path | None:
    found = list(path.parent.glob(pattern))
    return found[0] if len(found) == 1 else None


def _hisum_rows(path: Path, source: Source) -> dict[str, HiSumRow]:
    rows: dict[str, HiSumRow] = {}
    columns = [name for name in HiSumRow.model_fields if name != "title" or not source.scoring]
    try:
        for row in source.valid(HiSumRow, csv_records(path, columns, source.problems)):
            if rows.setdefault(row.video_id, row) != row:
                source.problems.append(f"{path}: entry {row.video_id}: two different rows have this video_id")
    except MissingColumns as error:
        if error.missing != ["title"]:
            raise
        raise UserError(
            f"{error}. The official Mr.HiSum file has none: add each video's YouTube title as its query"
        ) from None
    return rows


def write_titled(item: Item, timeline: Timeline) -> None:
    if not item.query:
        raise Unusable("the video has no title")
    lay_out(item, timeline)
