"""Joins the rows of one video and query into an item, so that no row's marks are zeros in another's example."""

import functools
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxstream.config import exact
from jaxstream.data.annotations.item import Item, MarkedScores, Marks, Scores, Spans
from jaxstream.data.annotations.row import Row
from jaxstream.data.annotations.source import Source
from jaxstream.data.annotations.spelling import files_named, query_key, video_key
from jaxstream.data.annotations.timeline import RELEVANCE
from jaxstream.data.example import Message

Span = tuple[float, ...]


class Placed(NamedTuple):
    place: str
    row: Row
    as_hours: bool
    """Whether its times may be minutes and seconds that a spreadsheet saved as hours and minutes."""
    beside: Sequence[Span]
    """Spans that the row gives under another format's name, beside its own times."""

    def implied_marks(self) -> list[Span]:
        """Those spans, and a reply's. They are marks only where the query has others."""
        told = self.row.mark() if self.row.text and self.row.start is not None else None
        return [*self.beside, told] if told else [*self.beside]


class _Subject(NamedTuple):
    """The rows of one video and query, each with its number in the file."""

    video: str | None
    query_key: str
    rows: list[tuple[int, Placed]]


def merged_items(rows: Sequence[Placed], has_negatives: bool, source: Source) -> Iterator[Item]:
    """Items in the order of their first rows. With `has_negatives`, a query with no answer matches no frame."""
    subjects = list(_subjects(rows, source))
    merger = _Merger(subjects, has_negatives, source.problems)
    numbered = {number: item for subject in subjects for number, item in merger.items(subject).items()}
    seen: Counter[str] = Counter()
    for number in sorted(numbered):
        item, first = numbered[number], rows[number].row
        if item.id == "":
            name = f"{first.video}: {first.query}" if first.video and first.query else first.video or "text"
            seen[name] += 1
            item.id = name if seen[name] == 1 else f"{name}#{seen[name]}"
        yield item


def _subjects(rows: Sequence[Placed], source: Source) -> Iterator[_Subject]:
    root = source.entry.video_root
    of_video = functools.cache(functools.partial(video_key, root.absolute().as_posix()))
    of_query = functools.cache(query_key)
    groups: dict[tuple[str, str], list[tuple[int, Placed]]] = defaultdict(list)
    for number, placed in enumerate(rows):
        if placed.row.video:
            groups[of_video(placed.row.video), of_query(placed.row.query or "")].append((number, placed))
        else:
            yield _Subject(None, "", [(number, placed)])
    for (_, query), members in groups.items():
        names = list({str(placed.row.video): None for _, placed in members})
        if len(names) == 1:
            yield _Subject(names[0], query, members)
            continue
        files = files_named(root, names)
        for file in dict.fromkeys(files.values()):
            yield _Subject(file, query, [member for member in members if files[str(member[1].row.video)] == file])


class _Merger:
    """A row with a text is a message. Where other rows mark moments for its query, its span marks one too."""

    def __init__(self, subjects: Sequence[_Subject], has_negatives: bool, problems: list[str]) -> None:
        self._has_negatives, self._problems = has_negatives, problems
        self._with_spans: set[str] = set()
        for subject in subjects:
            for _, (_, row, *_) in subject.rows:
                if subject.query_key not in self._with_spans and (
                    RELEVANCE in row.spans_by_head() or (has_negatives and row.is_bare)
                ):
                    self._with_spans.add(subject.query_key)

    def items(self, subject: _Subject) -> dict[int, Item]:
        """By the number of its first row. A row with `messages` is an item of its own, but shares all marks."""
        groups = {number: [placed] for number, placed in subject.rows if placed.row.messages}
        if rest := [member for member in subject.rows if member[0] not in groups]:
            groups[rest[0][0]] = [placed for _, placed in rest]
        items = {number: self._item(subject, rows) for number, rows in groups.items()}
        if len(items) > 1:
            _share_marks(list(items.values()))
        return items

    def _marks(self, placed: Placed, query: str) -> dict[str, list[Span]]:
        spans = placed.row.spans_by_head()
        if query in self._with_spans and (implied := placed.implied_marks()):
            return spans | {RELEVANCE: [*spans.get(RELEVANCE, []), *implied]}
        return spans

    def _check_scored(self, rows: Sequence[Placed], scores: Scores, origin: str) -> None:
        """Scores are a query's whole label, so a span beside them can only agree with them or not."""
        rate = scores.rate or 1
        for placed in rows:
            for start, end, *score in placed.implied_marks():
                first = math.floor(exact(start) * rate)
                inside = scores.values[first : max(first + 1, math.ceil(exact(end) * rate))]
                if score != [0] and (inside == 0).any() and not (inside > 0).any():
                    self._problems.append(
                        f"{placed.place}: the span from {start:g} s to {end:g} s would train as a negative, since its "
                        f"scores are 0 ({origin}); raise them, or drop the span and give any reply a time"
                    )

    def _item(self, subject: _Subject, rows: Sequence[Placed]) -> Item:
        first = rows[0].row
        spans: dict[str, list[Span]] = {}
        scores: dict[str, Scores] = {}
        messages: list[Message] = []
        places: dict[object, str] = {None: rows[0].place}
        has_scores = any(placed.row.scores is not None for placed in rows)
        rate = None
        for placed in rows:
            place, row = placed.place, placed.row
            for said in row.said():
                messages.append(said)
                places.setdefault(said, place)
            if rate and row.source_fps not in (None, rate):
                self._problems.append(f"{place}: source_fps differs from an earlier row's")
            rate = rate or row.source_fps
            for head, more in (row.spans_by_head() if has_scores else self._marks(placed, subject.query_key)).items():
                spans.setdefault(head, []).extend(more)
                places.update(dict.fromkeys(more, place))
            for head, values in row.scores_by_head().items():
                if head in scores:
                    self._problems.append(f"{place}: an earlier row gave {head} scores for this video and query")
                scores[head], places[head] = MarkedScores(np.array(values, np.float32), exact(row.scores_fps)), place
            if both := [head for head in scores if spans.get(head)]:
                self._problems.append(f"{place}: this video and query have both spans and scores for {both[0]}")
                break
        if RELEVANCE in scores:
            self._check_scored(rows, scores[RELEVANCE], places[RELEVANCE])
        if self._has_negatives and first.video and first.query and not messages:
            spans.setdefault(RELEVANCE, [])
        labels: dict[str, Spans | Scores] = {head: Marks(list(dict.fromkeys(found))) for head, found in spans.items()}
        return Item(
            subject.video,
            first.query,
            labels | scores,
            messages,
            next((placed.row.id for placed in rows if placed.row.id is not None), ""),
            source_fps=exact(rate) if rate else None,
            places=places,
            as_hours=[placed.place for placed in rows if placed.as_hours],
        )


def share_between_files(files: Sequence[tuple[Source, Sequence[Item]]], problems: list[str]) -> None:
    """Items of one video and query stay in their data sets, and each gets the spans of all."""
    resolved = functools.cache(os.path.realpath)
    groups: dict[tuple[str, str], list[tuple[str, str, Item]]] = defaultdict(list)
    for source, items in files if len(files) > 1 else ():
        for item in items:
            if item.video and item.labels:
                path = resolved(source.entry.video_root / item.video)
                groups[video_key("/", path), query_key(item.query or "")].append((source.name, path, item))
    for members in groups.values():
        if len({name for name, _, _ in members}) == 1:
            continue
        same = files_named(Path("/"), [path for _, path, _ in members])
        for file in dict.fromkeys(same.values()):
            found = [(name, item) for name, path, item in members if same[path] == file]
            for (name, one), (other_name, other) in itertools.combinations(found, 2):
                problems.extend(_disagreements(one, other) if name != other_name else ())
            _share_marks([item for _, item in found])


def _disagreements(one: Item, other: Item) -> Iterator[str]:
    """Spans can be joined. Scores cannot, so they must be above 0 at the same times."""
    for head in sorted(one.labels.keys() & other.labels.keys()):
        first, second = one.labels[head], other.labels[head]
        if isinstance(first, Scores) and isinstance(second, Scores):
            agree = first.rate == second.rate and not any(
                (a == 0 and b > 0) or (a > 0 and b == 0) for a, b in zip(first.values, second.values, strict=False)
            )
        else:
            agree = isinstance(first, Spans) and isinstance(second, Spans)
        if not agree and not (first.is_all_zero and second.is_all_zero):
            here, there = (item.places.get(head, item.places[None]) for item in (other, one))
            yield (
                f"{here}: this video and query have other {head} labels in {there}, and scores cannot be joined "
                "with them; keep one of the two"
            )


def _share_marks(items: Sequence[Item]) -> None:
    places: dict[str, dict[Span, str]] = defaultdict(dict)
    for item in items:
        for head, track in item.labels.items():
            places[head] |= {tuple(span): item.places[span] for span in getattr(track, "spans", ())}
    as_hours = list(dict.fromkeys(place for item in items for place in item.as_hours))
    for item in items:
        shared = {head: Marks(list(places[head])) for head, track in item.labels.items() if isinstance(track, Marks)}
        item.labels = {**item.labels, **shared}
        item.places = {**item.places, **{span: place for head in shared for span, place in places[head].items()}}
        rows = set(item.places.values())
        item.as_hours = [place for place in as_hours if place in rows or place in item.as_hours]
