"""Reports the videos, examples and annotations that a data set leaves out, each with its cause and its rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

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
