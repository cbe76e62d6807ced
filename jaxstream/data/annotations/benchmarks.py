"""Reads TVSum, Mr.HiSum, Charades-STA, QVHighlights, YouCook2, ActivityNet Captions and COIN, as published."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import h5py
import numpy as np
from pydantic import AliasChoices, Field, NonNegativeInt, model_validator

from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import RELEVANCE, Scores, Spans
from jaxstream.data.annotations.schema import DatasetSource, Name, Record, Seconds, Span, SplitName, Text, Time, checked
from jaxstream.data.annotations.tables import csv_records, json_lines, text_lines
from jaxstream.data.example import Message
from jaxstream.errors import UserError
from jaxstream.files import read_object

TOP_RATING = 5
_TITLE_HINT = ". The official Mr.HiSum file has none: add each video's YouTube title as its query"
CLIP_SECONDS = 2
Rating = Annotated[int, Field(ge=0, le=4)]


class TvsumRecord(Record):
    video_id: Name
    title: Text
    length: Time


def read_tvsum(source: DatasetSource) -> Iterator[Item]:
    """Twenty raters gave 1 to 5 to each frame of the file. The label is their mean over 5."""
    path = source.entry.anno_file
    videos = _read_matlab(path) if path.suffix.lower() == ".mat" else _read_tsv_pair(source)
    for id, title, duration, ratings in videos:
        labels = {RELEVANCE: Scores((ratings.mean(axis=0) / TOP_RATING).astype(np.float32), rate=None)}
        # One published title is wrapped in quotes, which a TSV reader takes off.
        query = re.sub(r'^"(.*)"$', r"\1", title.strip())
        yield Item(source.find_video(id), query, labels, id=id, duration=duration, extra={"video_uuid": id})


def _read_matlab(path: Path) -> list[tuple[str, str, float, np.ndarray]]:
    def text(codes: Any) -> str:
        return codes.astype("<u2").tobytes().decode("utf-16-le")

    with _open_hdf5(path) as file:
        try:
            columns = [file[f"tvsum50/{name}"][:, 0] for name in ("video", "title", "length", "user_anno")]
        except KeyError:
            raise UserError(f"{path}: has no tvsum50 with video, title, length and user_anno") from None
        rows = ([file[reference][()] for reference in row] for row in zip(*columns, strict=True))
        return [(text(id), text(title), length.item(), ratings) for id, title, length, ratings in rows]


def _read_tsv_pair(source: DatasetSource) -> Iterator[tuple[str, str, float, np.ndarray]]:
    """Either file names the pair: they differ in `anno` and `info` at the end of their names."""
    path = source.entry.anno_file
    stem = re.sub(r"(anno|info)$", "", path.stem)
    if stem == path.stem:
        raise UserError(f"{path}: TVSum's two TSV files need names that end in anno and info, as published")
    anno, info = path.with_stem(f"{stem}anno"), path.with_stem(f"{stem}info")
    rows = csv_records(info, list(TvsumRecord.model_fields), source.problems)
    titles = {row.video_id: row for row in source.valid(TvsumRecord, rows)}
    raters: dict[str, list[np.ndarray]] = {}
    for place, line in text_lines(anno):
        parts = re.fullmatch(r'"?([^\s"]+)"?\s+\S+\s+"?([1-5](?:,[1-5])*+)"?', line)
        if not parts:
            source.problems.append(f"{place}: should hold an id, a category, and ratings of 1 to 5 with commas")
            continue
        ratings = np.frombuffer(parts[2][::2].encode(), np.uint8) - ord("0")
        others = raters.setdefault(parts[1], [])
        if others and len(ratings) != len(others[0]):
            source.problems.append(f"{place}: {len(ratings)} ratings, and the first rater gave {len(others[0])}")
        else:
            others.append(ratings)
    for id, all_ratings in raters.items():
        if id in titles:
            yield id, titles[id].title, titles[id].length, np.stack(all_ratings)
        else:
            source.problems.append(f"{info}: entry {id}: no row has this video_id")
    if unrated := len(titles.keys() - raters.keys()):
        source.skipped["videos with no ratings"] += unrated


class HiSumRecord(Record):
    video_id: Name
    youtube_id: Name
    title: str = ""


def read_mrhisum(source: DatasetSource) -> Iterator[Item]:
    entry = source.entry
    scores_file = entry.hisum_h5_file or _file_beside(entry.anno_file, "*.h5")
    table = entry.hisum_metadata or _file_beside(entry.anno_file, "*metadata*.csv")
    if scores_file is None or table is None:
        raise UserError(
            f"{source.place}: {entry.dataset_cls} needs both hisum_h5_file and hisum_metadata, "
            f"or else one .h5 file and one metadata.csv beside {entry.anno_file}"
        )
    splits = read_object(entry.anno_file)
    split = source.choose_split([name.removesuffix("_keys") for name in splits]) + "_keys"
    keys = splits.get(split)
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise UserError(f"{entry.anno_file}: {split} should be a list of video ids")

    rows: dict[str, HiSumRecord] = {}
    columns = [name for name in HiSumRecord.model_fields if name != "title" or not source.scoring]
    for row in source.valid(HiSumRecord, csv_records(table, columns, source.problems, {"title": _TITLE_HINT})):
        if rows.setdefault(row.video_id, row) != row:
            source.problems.append(f"{table}: entry {row.video_id}: two different rows have this video_id")

    with _open_hdf5(scores_file) as file:
        for key in keys:
            if key not in rows:
                source.problems.append(f"{table}: entry {key}: no row has this video_id")
                continue
            try:
                labels = {RELEVANCE: Scores(score_array(file[f"{key}/gtscore"][()]))}
            except (KeyError, OSError, TypeError, ValueError) as error:
                cause = "is missing" if isinstance(error, KeyError) else str(error)
                source.problems.append(f"{scores_file}: entry {key}: gtscore {cause}")
                continue
            extra = {"video_uuid": rows[key].youtube_id, "h5_identifier": key}
            yield Item(source.find_video(rows[key].youtube_id), rows[key].title, labels, id=key, extra=extra)


def score_array(values: Any) -> np.ndarray:
    scores = np.asarray(values, np.float32)
    if scores.ndim != 1:
        raise ValueError("should be one list of numbers")
    outside = np.flatnonzero(~((scores >= 0) & (scores <= 1)))
    if len(outside):
        raise ValueError(f"should lie between 0 and 1, and second {outside[0]} has {scores[outside[0]]:g}")
    return scores


def _file_beside(path: Path, pattern: str) -> Path | None:
    found = list(path.parent.glob(pattern))
    return found[0] if len(found) == 1 else None


def _open_hdf5(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        cause = f"not a readable HDF5 file ({error})" if path.exists() else "No such file or directory"
        raise UserError(f"{path}: {cause}") from error


class CharadesRecord(Record):
    video: Name
    start: Seconds
    end: Seconds
    sentence: Text


class DurationRecord(Record):
    duration: Seconds


def read_charades(source: DatasetSource) -> Iterator[Item]:
    """Reads lines of `ID start end##sentence`. Durations come from a `charades.json` beside the file, if any."""
    durations_file = source.entry.anno_file.with_name("charades.json")
    videos = read_object(durations_file) if durations_file.is_file() else {}
    seen: Counter[str] = Counter()
    for place, text in text_lines(source.entry.anno_file):
        parts = re.fullmatch(r"(?P<video>\S+)\s+(?P<start>\S+)\s+(?P<end>\S+)\s*##\s*(?P<sentence>.*)", text)
        if not parts:
            source.problems.append(f"{place}: should read `ID start end##sentence`")
        elif line := checked(CharadesRecord, parts.groupdict(), place, source.problems):
            seen[line.video] += 1
            if line.end < line.start:
                source.skipped["lines whose span ends before it starts"] += 1
                continue
            entry = [(f"{durations_file}: entry {line.video}", videos[line.video])] if line.video in videos else []
            duration = next((record.duration for record in source.valid(DurationRecord, entry)), None)
            if duration and line.end > duration:
                source.skipped["ends of spans after the video's end"] += 1
            labels = {RELEVANCE: Spans([[min(time, duration or time) for time in (line.start, line.end)]])}
            id = f"{line.video}#{seen[line.video]}"
            yield Item(source.find_video(line.video), line.sentence, labels, id=id, duration=duration)


class SaliencyRecord(Record):
    """The labels of a QVHighlights query. Its test file has none."""

    relevant_windows: list[Span] | None = None
    relevant_clip_ids: list[NonNegativeInt] = Field(default=[])
    saliency_scores: list[tuple[Rating, Rating, Rating]] = Field(default=[])
    duration: Seconds | None = None

    @model_validator(mode="after")
    def _check_ratings(self) -> Self:
        if len(self.relevant_clip_ids) != len(self.saliency_scores):
            raise ValueError("relevant_clip_ids and saliency_scores differ in length")
        if self.duration and max(self.relevant_clip_ids, default=-1) >= self.duration // CLIP_SECONDS:
            raise ValueError("a relevant clip lies after the duration")
        return self

    def labels(self) -> Mapping[str, Spans]:
        return {} if self.relevant_windows is None else {RELEVANCE: Spans(self.relevant_windows)}

    def ratings(self) -> np.ndarray | None:
        if not (self.saliency_scores and self.duration):
            return None
        ratings = np.zeros((int(self.duration // CLIP_SECONDS), 3), np.int8)
        ratings[self.relevant_clip_ids] = self.saliency_scores
        return ratings


class QvhRecord(SaliencyRecord):
    qid: int | str
    query: Text
    vid: Name
    duration: Seconds


def read_qvhighlights(source: DatasetSource) -> Iterator[Item]:
    for line in source.valid(QvhRecord, json_lines(source.entry.anno_file, source.problems)):
        item = Item(source.find_video(line.vid), line.query, line.labels(), id=line.qid, duration=line.duration)
        item.ratings = line.ratings()
        item.extra = {"vid": line.vid}
        yield item


class SegmentRecord(Record):
    segment: tuple[Seconds, Seconds]
    sentence: Text = Field(validation_alias=AliasChoices("sentence", "label"))


class DatabaseRecord(Record):
    id: Name
    duration: Seconds
    subset: SplitName
    annotations: list[SegmentRecord] = Field(validation_alias=AliasChoices("annotations", "annotation"))


class ActivityNetRecord(Record):
    id: Name
    duration: Seconds
    timestamps: list[tuple[Seconds, Seconds]]
    sentences: list[Text]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.timestamps) != len(self.sentences):
            raise ValueError("timestamps and sentences differ in length")
        return self


def read_segments(source: DatasetSource) -> Iterator[Item]:
    """YouCook2 and COIN keep their videos under `database`, and ActivityNet keeps them at the top."""
    path = source.entry.anno_file
    content = read_object(path)
    videos = content.get("database", content)
    if not isinstance(videos, dict):
        raise UserError(f"{path}: database should be an object of videos by id")
    with_ids = {id: value | {"id": id} if isinstance(value, dict) else value for id, value in videos.items()}
    records = [(f"{path}: entry {id}", value) for id, value in with_ids.items()]
    if "database" in content:
        for entry in source.in_split(list(source.valid(DatabaseRecord, records)), "subset", "videos"):
            yield _captioned_item(
                entry.id, entry.duration, [(one.segment, one.sentence) for one in entry.annotations], source
            )
    else:
        for video in source.valid(ActivityNetRecord, records):
            # ActivityNet puts v_ before YouTube's 11 characters, which may themselves begin so.
            id = video.id.removeprefix("v_") if len(video.id) == 13 else video.id
            yield _captioned_item(id, video.duration, [*zip(video.timestamps, video.sentences, strict=True)], source)


def _captioned_item(
    id: str, duration: float, segments: list[tuple[tuple[float, float], str]], source: DatasetSource
) -> Item:
    captions = [Message("assistant", text.strip(), span=span) for span, text in segments if span[0] <= span[1]]
    if len(captions) < len(segments):
        source.skipped["segments that end before they start"] += len(segments) - len(captions)
    return Item(source.find_video(id), messages=captions, id=id, duration=duration)
