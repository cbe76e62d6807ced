"""Reports the videos, examples and annotations that a data set leaves out, each with its cause and its rows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jaxstream.config import exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import Scores, Spans, Unusable

ROWS_ON_SCREEN = 3


class LeftOut(NamedTuple):
    video: str | None
    item_id: str | int
    """This is empty if the video itself cannot be used."""
    cause: str
    places: Sequence[str]
    """The rows that caused it. Only the plain format has them."""

    def record(self, dataset: str) -> dict[str, str]:
        """Returns its line of `left-out.jsonl`."""
        fields = {"example": str(self.item_id), "cause": self.cause, "rows": _name_rows(self.places)}
        return {"dataset": dataset, "video": self.video or ""} | {key: value for key, value in fields.items() if value}


def by_cause(left_out: Iterable[LeftOut]) -> list[str]:
    """Returns a line for each cause, with its count and its first rows."""
    groups = defaultdict(list)
    for one in left_out:
        groups[one.cause].append(one)
    return [f"{len(members):,}, as {cause}{see_rows(members)}" for cause, members in groups.items()]


def see_rows(left_out: Iterable[LeftOut]) -> str:
    rows = _name_rows([place for one in left_out for place in one.places], ROWS_ON_SCREEN)
    return f"; see {rows}" if rows else ""


def _name_rows(places: Iterable[str], limit: int | None = None) -> str:
    """Shortens places in one file to `a.csv: line 2, 5, 9 and 4 more`."""
    places = list(dict.fromkeys(places))
    shown = places[:1] + [place.rpartition(" ")[2] for place in places[1:limit]]
    more = f" and {len(places) - len(shown):,} more" if len(places) > len(shown) else ""
    return ", ".join(shown) + more


LOOSE_END_SECONDS = 5

PAST_THE_END = "a time lies after the video's end (check its unit, and that the video is the one that was marked)"
AS_HOURS = (
    "a time that looks like hours:minutes:seconds lies after the video's end "
    "(a spreadsheet saves 1:30 as 01:30:00; format the column as text and retype it)"
)
ALSO_AS_HOURS = "its times look like hours:minutes:seconds, like others in the file that lie after their video's end"


def check_times(item: Item, duration: Fraction, fps: Fraction) -> None:
    """A time far past the end means a wrong unit and not a loose annotation, so no label can be trusted."""
    latest_start = float(math.ceil(duration * fps) / fps)
    latest_end = float(duration + LOOSE_END_SECONDS)
    times: list[tuple[object, Sequence[float]]] = [
        (span, span) for track in item.labels.values() if isinstance(track, Spans) for span in track.spans
    ]
    times += [(one, one.span) for one in item.messages if one.span]
    times += [(one, (0, one.time) if one.span else (one.time, 0)) for one in item.messages if one.time]
    if late := [item.places[key] for key, span in times if span[0] > latest_start or span[1] > latest_end]:
        raise Unusable(PAST_THE_END if set(late).isdisjoint(item.as_hours) else AS_HOURS, late)


def check_scores(item: Item, duration: Fraction) -> list[tuple[str, str]]:
    """Refuses scores that end long after the video. Returns the cause and the row of those that are a little off."""
    mismatches = []
    for head, track in item.labels.items():
        if isinstance(track, Scores) and track.rate:
            excess = len(track.values) / track.rate - duration
            if excess > LOOSE_END_SECONDS + 1 / track.rate:
                raise Unusable("the scores go on after the video's end (check scores_fps)", [item.places[head]])
            if abs(excess) > 1 + 1 / track.rate:
                cause = f"the scores end {'after' if excess > 0 else 'before'} the video does (check scores_fps)"
                mismatches.append((cause, item.places[head]))
    return mismatches


def also_as_hours(kept: Iterable[Item], left_out: Iterable[LeftOut]) -> dict[Item, LeftOut]:
    """If one row had its minutes saved as hours, rows like it would mark the wrong frames inside a long video."""
    if not any(one.cause == AS_HOURS for one in left_out):
        return {}
    return {item: LeftOut(item.video, item.id, ALSO_AS_HOURS, item.as_hours) for item in kept if item.as_hours}


def overruns(watched: Mapping[Item, tuple[float, Fraction]]) -> dict[Item, LeftOut]:
    """Returns the items that cannot be scored. `watched` has each item's duration and frame rate."""
    found = {}
    for item, (duration, fps) in watched.items():
        try:
            if item.places and exact(duration) * fps >= 1:
                check_times(item, exact(duration), fps)
        except Unusable as cause:
            found[item] = LeftOut(item.video, item.id, str(cause), cause.places)
    return found | also_as_hours((item for item in watched if item not in found), found.values())
