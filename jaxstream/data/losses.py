"""The examples and annotations that a data set goes without, each with its cause and its rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ROWS_ON_SCREEN = 3


class Loss(NamedTuple):
    video: str
    example: str
    cause: str
    places: Sequence[str]
    """The rows at fault. Only the plain format has them."""

    def record(self, dataset: str) -> dict[str, str]:
        fields = {"video": self.video, "example": self.example, "cause": self.cause, "rows": rows_named(self.places)}
        return {"dataset": dataset} | {key: value for key, value in fields.items() if value or key == "video"}


def by_cause(losses: Iterable[Loss]) -> list[str]:
    """A line for each cause, with its count and its first rows."""
    groups = defaultdict(list)
    for loss in losses:
        groups[loss.cause].append(loss)
    lines = []
    for cause, members in groups.items():
        rows = rows_named([place for loss in members for place in loss.places], ROWS_ON_SCREEN)
        lines.append(f"{len(members):,}, as {cause}" + f"; see {rows}" * bool(rows))
    return lines


def rows_named(places: Iterable[str], most: int | None = None) -> str:
    """`a.csv: line 2, 5, 9 and 4 more`, from places in one file."""
    places = list(dict.fromkeys(places))
    shown = places[:1] + [place.rpartition(" ")[2] for place in places[1:most]]
    return ", ".join(shown) + f" and {len(places) - len(shown):,} more" * (len(places) > len(shown))
