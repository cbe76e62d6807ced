"""Joins the rows of one video and query into an item, so that no row's marks are zeros in another's example."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxstream.config import exact
from jaxstream.data.readers.item import Item, MarkedScores, Marks, Said, Scores, Spans
from jaxstream.data.readers.row import Row
from jaxstream.data.readers.source import Source
from jaxstream.data.readers.spelling import files_named, query_key, video_key
from jaxstream.data.readers.timeline import RELEVANCE

Span = tuple[float, ...]


class Placed(NamedTuple):
    place: str
    row: Row
    as_hours: bool
    """Whether its times may be minutes and seconds that a spreadsheet saved as hours and minutes."""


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
            for _, (_, row, _) in subject.rows:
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

    def _marks(self, row: Row, query: str) -> dict[str, list[Span]]:
        spans = row.spans_by_head()
        if row.text and row.start is not None and query in self._with_spans and (mark := row.mark()):
            return spans | {RELEVANCE: [*spans.get(RELEVANCE, []), mark]}
        return spans

    def _item(self, subject: _Subject, rows: Sequence[Placed]) -> Item:
        first = rows[0].row
        spans: dict[str, list[Span]] = {}
        scores: dict[str, Scores] = {}
        messages: list[Said] = []
        places: dict[object, str] = {None: rows[0].place}
        has_scores = any(placed.row.scores is not None for placed in rows)
        rate = None
        for place, row, _ in rows:
            for said in row.said():
                messages.append(said)
                places.setdefault(said, place)
            if rate and row.source_fps not in (None, rate):
                self._problems.append(f"{place}: source_fps differs from an earlier row's")
            rate = rate or row.source_fps
            for head, more in (row.spans_by_head() if has_scores else self._marks(row, subject.query_key)).items():
                spans.setdefault(head, []).extend(more)
                places.update(dict.fromkeys(more, place))
            for head, values in row.scores_by_head().items():
                if head in scores:
                    self._problems.append(f"{place}: an earlier row gave {head} scores for this video and query")
                scores[head], places[head] = MarkedScores(np.array(values, np.float32), exact(row.scores_fps)), place
            if both := [head for head in scores if spans.get(head)]:
                self._problems.append(f"{place}: this video and query have both spans and scores for {both[0]}")
                break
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


def _share_marks(items: Sequence[Item]) -> None:
    places: dict[str, dict[Span, str]] = defaultdict(dict)
    for item in items:
        for head, track in item.labels.items():
            places[head] |= {tuple(span): item.places[span] for span in getattr(track, "spans", ())}
    for item in items:
        shared = {head: Marks(list(places[head])) for head, track in item.labels.items() if isinstance(track, Marks)}
        item.labels = {**item.labels, **shared}
        item.places = {**item.places, **{span: place for head in shared for span, place in places[head].items()}}
