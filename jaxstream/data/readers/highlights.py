"""A query and a score for each second: Mr.HiSum and HIHD."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import h5py
import numpy as np
from pydantic import AfterValidator, BeforeValidator, Json

from jaxstream.data.conversation import Degradation, DegradationKind
from jaxstream.data.readers.source import Draft, Name, Record, Seconds, Source, Text, ordered
from jaxstream.data.readers.tables import MissingColumns, csv_records, json_object
from jaxstream.data.readers.timeline import RELEVANCE, Timeline, Unusable
from jaxstream.errors import UserError

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def _split(name: str) -> str:
    if name.lower() not in SPLITS:
        raise ValueError("should be train, val or test")
    return SPLITS[name.lower()]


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
    title: str


class HihdRow(Record):
    youtube_id: Name
    query: Text
    scores: Annotated[Json[list[float]], AfterValidator(_score_array)]
    quality_dropout: Annotated[
        Json[list[Annotated[tuple[Seconds, Seconds, DegradationKind], AfterValidator(ordered)]]],
        BeforeValidator(lambda cell: cell or "[]"),
    ]
    training_split: Annotated[str, AfterValidator(_split)]


def read_hihd(source: Source) -> Iterator[Draft]:
    records = csv_records(source.entry.anno_file, list(HihdRow.model_fields), source.problems)
    for row in source.valid(HihdRow, records):
        if row.training_split == source.split:
            yield Draft(f"{row.youtube_id}.mp4", partial(_write_hihd, row))
        else:
            source.skipped[f"rows of the split {row.training_split}"] += 1


def read_hisum(source: Source) -> Iterator[Draft]:
    entry, split = source.entry, f"{source.split}_keys"
    if entry.hisum_h5_file is None or entry.hisum_metadata is None:
        raise UserError(f"{source.place}: HiSumDataset needs both hisum_h5_file and hisum_metadata")
    keys = json_object(entry.anno_file).get(split)
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise UserError(f"{entry.anno_file}: {split} should be a list of video ids")
    rows = _hisum_rows(entry.hisum_metadata, source)
    try:
        file = h5py.File(entry.hisum_h5_file, "r", locking=False)
    except OSError as error:
        cause = "not a readable HDF5 file" if entry.hisum_h5_file.exists() else "No such file or directory"
        raise UserError(f"{entry.hisum_h5_file}: {cause}") from error
    with file:
        for key in keys:
            if key not in rows:
                source.problems.append(f"{entry.hisum_metadata}: entry {key}: no row has this video_id")
                continue
            try:
                scores = _score_array(file[f"{key}/gtscore"][()])
            except (KeyError, OSError, TypeError, ValueError) as error:
                cause = "is missing" if isinstance(error, KeyError) else str(error)
                source.problems.append(f"{entry.hisum_h5_file}: entry {key}: gtscore {cause}")
                continue
            yield Draft(f"{rows[key].youtube_id}.mp4", partial(_write_hisum, rows[key].title, scores))


def _hisum_rows(path: Path, source: Source) -> dict[str, HiSumRow]:
    rows: dict[str, HiSumRow] = {}
    try:
        for row in source.valid(HiSumRow, csv_records(path, list(HiSumRow.model_fields), source.problems)):
            if rows.setdefault(row.video_id, row) != row:
                source.problems.append(f"{path}: entry {row.video_id}: two different rows have this video_id")
    except MissingColumns as error:
        if error.missing != ["title"]:
            raise
        raise UserError(
            f"{error}. The official Mr.HiSum file has none: add each video's YouTube title as its query"
        ) from None
    return rows


def _write_hisum(title: str, scores: np.ndarray, timeline: Timeline) -> None:
    if not title:
        raise Unusable("the video has no title")
    timeline.ask_for(title)
    score_frames(scores, timeline)


def _write_hihd(row: HihdRow, timeline: Timeline) -> None:
    timeline.ask_for(row.query, worded=False)
    timeline.degradations = tuple(Degradation(*spoiled) for spoiled in row.quality_dropout)
    score_frames(np.asarray(row.scores), timeline)


def score_frames(scores: np.ndarray, timeline: Timeline) -> None:
    """A stream turn for each frame that has a score: the one for the second that it lies in."""
    if not len(scores):
        raise Unusable("there are no scores")
    fps = timeline.fps
    count = min(timeline.frames, math.ceil(len(scores) * fps))
    # A rate written with many digits would overflow 64-bit products.
    frames = np.arange(count, dtype=np.int64 if fps.denominator < 2**31 else object)
    timeline.label(RELEVANCE, 0, count, scores[(frames * fps.denominator // fps.numerator).astype(np.int64)])
    timeline.watch(count, per_frame=True)
