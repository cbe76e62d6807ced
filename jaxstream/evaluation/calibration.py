"""Fits settings by grid search on stored scores, and recognises the videos that they were fitted on."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxstream.console import progress
from jaxstream.evaluation.cases import Case, ScoringSettings
from jaxstream.evaluation.metrics.frames import average_precision, labelled_frames, positives
from jaxstream.inference.moments import highlight_score, smooth
from jaxstream.weights.calibration import Videos, anonymous, short_digest

Grid = Mapping[str, Sequence[Any]]

WEIGHTS = ("alpha", "beta", "epsilon", "tau")
HEAD_OF_WEIGHT = {"alpha": "informative", "epsilon": "uncertainty", "tau": "uncertainty"}

# The first of equally good settings wins, so each axis begins with its plainest value.
FINE_GRID: Grid = {
    "alpha": (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.4, 2, 3, 5, 10),
    "epsilon": (0, 0.25, -0.25, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 5, -5),
    "tau": (0.3, 0, 0.05, 0.1, 0.15, 0.2, 0.5, 1),
    "smoothing": (0, 1, 2, 3, 4, 6, 8, 12),
}
COARSE_GRID: Grid = {
    "alpha": (0, 0.3, 0.7, 1.4, 5),
    "epsilon": (0, 1, -1, 3, -3),
    "tau": (0.3, 0.15),
    "smoothing": (0, 1, 2, 4, 8),
}
GROUNDING_GRID: Grid = {"alpha": (0, 0.3, 0.7), "smoothing": range(15)}
SPAN_THRESHOLDS = tuple(percent / 100 for percent in range(30, 71, 2))
TOTAL_THRESHOLDS = tuple(quarters / 4 for quarters in range(1, 41))

MIN_VIDEOS = 8
MIN_GAIN = 0.01
"""A run's validation needs these two before fitted score weights replace relevance alone."""
_BYTES_COMPARED = 1 << 16


class HighlightSearch(NamedTuple):
    """Searches the highlight score's weights and smoothing for the highest `target`."""

    target: str
    axes: Grid
    metric: Callable[[Case, np.ndarray, ScoringSettings, Grid], np.ndarray | None]
    """It takes a curve of highlight scores for each set of weights, and returns None if the case lacks labels."""

    def grid(self, settings: ScoringSettings) -> Grid:
        return {**{name: (getattr(settings, name),) for name in (*WEIGHTS, "smoothing")}, **self.axes}

    def measure(self, case: Case, settings: ScoringSettings, grid: Grid) -> np.ndarray | None:
        if "relevance" not in case.prediction.scores:
            return None
        weights = np.meshgrid(*(grid[name] for name in WEIGHTS), indexing="ij")
        curves = highlight_score(case.prediction.scores, *(weight.reshape(-1, 1) for weight in weights))
        results = [self.metric(case, smooth(curves, width), settings, grid) for width in grid["smoothing"]]
        rows = [result for result in results if result is not None]
        return np.stack(rows, axis=1) if rows else None


class TriggerSearch(NamedTuple):
    """Searches the reply threshold. `metric` takes the times of the replies and the spans of the answers."""

    metric: Callable[[np.ndarray, np.ndarray], float]
    target: str = "trigger_F1"

    def grid(self, settings: ScoringSettings) -> Grid:
        levels = [step / 50 for step in range(1, 50 * len(settings.trigger_heads))]
        # These are saved with the threshold that suits them. A gap that nobody gave must not replace the model's.
        kept = ["trigger", "trigger_heads", *(settings.model_fields_set & {"reply_gap"})]
        thresholds = TOTAL_THRESHOLDS if settings.trigger == "total" else levels
        return {name: (getattr(settings, name),) for name in kept} | {"threshold": thresholds}

    def measure(self, case: Case, settings: ScoringSettings, grid: Grid) -> np.ndarray | None:
        times = case.trigger_times(settings, grid["threshold"]) if case.item.replies else None
        spans = case.answer_spans()
        return None if times is None else np.array([self.metric(row, spans) for row in times])


class Sweep:
    """Holds a search's metric at each point of its grid, summed over each video's cases."""

    def __init__(
        self, search: HighlightSearch | TriggerSearch, cases: Sequence[Case], start: ScoringSettings, held: Collection
    ) -> None:
        """The `held` settings, and the weights of a head that gave no score, keep their values in `start`."""
        cases = [case for case in cases if not case.missed]
        heads = {head for case in cases for head in case.prediction.scores}
        held = {*held, *(name for name, head in HEAD_OF_WEIGHT.items() if head not in heads)}
        self.target = search.target
        self.grid = {name: (getattr(start, name),) if name in held else x for name, x in search.grid(start).items()}
        self.shape = [len(values) for values in self.grid.values()]
        self.totals: dict[str, np.ndarray] = {}
        for case in progress(cases, desc=f"Fitting {search.target}", delay=2, leave=False):
            if (values := search.measure(case, start, self.grid)) is not None:
                self.totals[case.video] = self.totals.get(case.video, 0) + values.ravel()


def best_settings(sweeps: Sequence[Sweep], without: Collection[str] = ()) -> dict[str, Any]:
    """Returns the best point of every sweep, on the videos that are not in `without`."""
    settings: dict[str, Any] = {}
    for sweep in sweeps:
        if rows := [row for video, row in sweep.totals.items() if video not in without]:
            # The sums are rounded so that their order does not choose among equals.
            point = np.unravel_index(np.sum(rows, axis=0).round(9).argmax(), sweep.shape)
            settings |= {name: values[int(i)] for (name, values), i in zip(sweep.grid.items(), point, strict=True)}
    return settings


class Scored(NamedTuple):
    video: str
    scores: Mapping[str, np.ndarray]
    relevance: np.ndarray
    """This holds each frame's label, or NaN."""


def fit_score_weights(examples: Iterable[Scored]) -> dict[str, float] | None:
    """Returns the weights with the best average precision, or None if their gain may be noise.

    Each video is scored with the best weights of all the others. The mean gain must be two standard errors, and the
    frames of all examples must rank no worse together, so that a query's absence still shows as a low score.
    """
    # Each row is a set of weights, and the first is relevance alone.
    grid = np.array([*itertools.product(*(COARSE_GRID.get(name, [1]) for name in WEIGHTS))], float)
    by_video: dict[str, list[np.ndarray]] = {}
    all_curves, all_positives = [], []
    for video, scores, labels in examples:
        truth, curves = labelled_frames(labels, highlight_score(scores, *grid.T[..., None]))
        all_curves.append(curves)
        all_positives.append(positive := positives(truth))
        if positive.any():
            by_video.setdefault(video, []).append(average_precision(positive, curves))
    if len(by_video) < MIN_VIDEOS:
        return None
    precisions = np.array([np.mean(rows, axis=0) for rows in by_video.values()])
    total = precisions.sum(axis=0)
    left_out = (total - precisions).round(9).argmax(axis=1)
    gains = precisions[np.arange(len(precisions)), left_out] - precisions[:, 0]
    best = int(total.round(9).argmax())
    plain, fitted = average_precision(np.concatenate(all_positives), np.hstack([x[[0, best]] for x in all_curves]))
    is_sure = gains.mean() > max(MIN_GAIN, 2 * gains.std(ddof=1) / len(gains) ** 0.5)
    return dict(zip(WEIGHTS, grid[best].tolist(), strict=True)) if is_sure and fitted >= plain else None


def identities(videos: Iterable[tuple[str, Path | None]]) -> Videos:
    """Takes each video's name and path, and returns what a calibration stores to know them again."""
    return {name: content for video in sorted(videos, key=str) for name, content in _identity(*video).items()}


def shared_videos(cases: Iterable[Case], videos: Videos) -> set[str]:
    """Returns the cases' videos that are among these, by content where both files were seen, or else by name."""
    contents, found = set(videos.values()) - {None}, set()
    for video, path in {case.video_and_path for case in cases}:
        names = _identity(video, path)
        for name, content in {**names, **anonymous(names)}.items():
            if content in contents or (name in videos and None in (content, videos[name])):
                found.add(video)
    return found


def _identity(video: str, path: Path | None) -> Videos:
    if not path:
        return {video: None}
    try:
        with path.open("rb") as file:
            content = short_digest(b"%d " % path.stat().st_size + file.read(_BYTES_COMPARED))
    except OSError:
        content = None
    return dict.fromkeys([video, short_digest(os.fsencode(os.path.realpath(path)))], content)
