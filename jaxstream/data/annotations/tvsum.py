"""TVSum, as the pair of TSV files or the MATLAB file: 1 to 5 for each frame of the file, by 20 raters."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.data.annotations.item import Item, Scores
from jaxstream.data.annotations.source import Name, Record, Source, Text, Time
from jaxstream.data.annotations.tables import csv_records, open_hdf5, text_lines
from jaxstream.data.annotations.timeline import RELEVANCE
from jaxstream.errors import UserError

TOP_RATING = 5


class Info(Record):
    video_id: Name
    title: Text
    length: Time


def read_tvsum(source: Source) -> Iterator[Item]:
    path = source.entry.anno_file
    for id, title, duration, ratings in _matlab(path) if path.suffix.lower() == ".mat" else _pair(source):
        labels = {RELEVANCE: Scores((ratings.mean(axis=0) / TOP_RATING).astype(np.float32), rate=None)}
        video = source.video_named(id)
        # One published title is wrapped in quotes, which a TSV reader takes off.
        query = re.sub(r'^"(.*)"$', r"\1", title.strip())
        yield Item(video, query, labels, id=id, duration=duration, extra={"video_uuid": id})


def _matlab(path: Path) -> list[tuple[str, str, float, np.ndarray]]:
    def text(codes: Any) -> str:
        return codes.astype("<u2").tobytes().decode("utf-16-le")

    with open_hdf5(path) as file:
        try:
            columns = [file[f"tvsum50/{name}"][:, 0] for name in ("video", "title", "length", "user_anno")]
        except KeyError:
            raise UserError(f"{path}: has no tvsum50 with video, title, length and user_anno") from None
        rows = ([file[reference][()] for reference in row] for row in zip(*columns, strict=True))
        return [(text(id), text(title), length.item(), ratings) for id, title, length, ratings in rows]


def _pair(source: Source) -> Iterator[tuple[str, str, float, np.ndarray]]:
    """Either file names the pair: they differ in `anno` and `info` at the end of their names."""
    path = source.entry.anno_file
    stem = re.sub(r"(anno|info)$", "", path.stem)
    if stem == path.stem:
        raise UserError(f"{path}: TVSum's two TSV files need names that end in anno and info, as published")
    anno, info = path.with_stem(f"{stem}anno"), path.with_stem(f"{stem}info")
    rows = csv_records(info, list(Info.model_fields), source.problems)
    titles = {row.video_id: row for row in source.valid(Info, rows)}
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
