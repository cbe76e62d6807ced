"""Reads TVSum and Mr.HiSum, which give a title and a highlight score for each frame or second."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import RELEVANCE, Scores
from jaxstream.data.annotations.source import DatasetSource, Name, Record, Text, Time
from jaxstream.data.annotations.tables import csv_records, text_lines
from jaxstream.errors import UserError
from jaxstream.files import read_object

TOP_RATING = 5
_TITLE_HINT = ". The official Mr.HiSum file has none: add each video's YouTube title as its query"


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
