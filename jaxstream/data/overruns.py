"""Finds the rows of the plain format whose times lie past their video's end. Training and scoring leave them out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from jaxstream.config import exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import Scores, Spans, Unusable
from jaxstream.data.losses import LeftOut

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
