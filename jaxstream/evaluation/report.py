"""Each case's figures to a table of means, with intervals and a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream.errors import counted
from jaxstream.evaluation.case import Case, Figures

RESAMPLES = 1000
UNSCALED = ("spearman", "kendall", "replies", "captions", "in_span_score", "negative_peak")
"""The endings of the names that are not percentages."""


@dataclass(frozen=True)
class Figure:
    value: float
    interval: tuple[float, float] | None
    """95%, from resampling whole videos. None for a single video."""
    random: float | None
    items: int


@dataclass(frozen=True)
class Report:
    benchmark: str
    protocol: str
    description: str
    settings: Mapping[str, Any]
    degradation: str | None
    items: int
    missing: Mapping[str, str]
    """By id, why an item has no prediction."""
    figures: Mapping[str, Figure]
    notes: Sequence[str]

    def table(self) -> str:
        lines = [f"{self.benchmark}: {counted(self.items, 'item')}", f"protocol: {self.protocol} ({self.description})"]
        if self.settings:
            shown = (f"{name}={_setting(value)}" for name, value in self.settings.items())
            title = (
                "settings fitted on all folds" if self.protocol in ("cross-validated", "training-set") else "settings"
            )
            lines.append(f"{title}: {' '.join(shown)}")
        if self.degradation:
            lines.append(f"frames degraded by: {self.degradation}")
        rows = [("figure", "value", "95% interval", "random", "items")]
        for name, figure in self.figures.items():
            form = "{:.3f}" if name.endswith(UNSCALED) else "{:.2f}"
            interval = " to ".join(map(form.format, figure.interval or ()))
            random = "" if figure.random is None else form.format(figure.random)
            rows.append((name, form.format(figure.value), interval, random, f"{figure.items:,}"))
        if self.figures:
            first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
            lines += ["", *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)]
        notes = list(self.notes)
        if self.missing:
            some = "; ".join(f"{id}: {cause}" for id, cause in list(self.missing.items())[:3])
            notes.insert(
                0, f"no prediction for {counted(len(self.missing), 'item')}, counted as missed, such as {some}"
            )
        return "\n".join([*lines, *([""] if notes else []), *(f"note: {note}" for note in notes)])


def _setting(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def summarise(
    cases: Sequence[Case], rows: Sequence[Figures], chance: Sequence[Figures], seed: int
) -> dict[str, Figure]:
    """The mean of each figure over the cases that have it. One that only misses have was never predicted."""
    answered = [row for case, row in zip(cases, rows, strict=True) if not case.missed]
    names = list(dict.fromkeys(name for row in sorted(answered, key=len, reverse=True) for name in row))
    if not names:
        return {}
    videos = np.unique([case.video for case in cases], return_inverse=True)[1]
    count = videos.max() + 1
    draws = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)
    figures = {}
    for name in names:
        scale = 1 if name.endswith(UNSCALED) else 100
        has = np.array([name in row for row in rows])
        values = scale * np.array([row[name] for row in rows if name in row], float)
        sums, sizes = (draws @ np.bincount(videos[has], weights, count) for weights in (values, None))
        low, high = np.percentile(sums[sizes > 0] / sizes[sizes > 0], (2.5, 97.5))
        interval = (float(low), float(high)) if len(set(videos[has])) > 1 else None
        random = [scale * row[name] for row in chance if name in row]
        figures[name] = Figure(float(values.mean()), interval, float(np.mean(random)) if random else None, len(values))
    return figures
