"""Searches settings on stored scores, so that no setting needs the model to run again."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxstream.console import progress
from jaxstream.evaluation.case import Case, Scoring
from jaxstream.evaluation.metrics.replies import trigger_times
from jaxstream.inference.policy import highlight_score, smooth

Grid = Mapping[str, Sequence[Any]]

WEIGHTS = ("alpha", "beta", "epsilon", "tau")
HEAD_OF = {"alpha": "informative", "epsilon": "uncertainty", "tau": "uncertainty"}
TOTALS = tuple(quarters / 4 for quarters in range(1, 41))
FOLDS = 5


class Search(NamedTuple):
    target: str
    """The figure that it raises."""
    grid: Callable[[Scoring], Grid]
    """The values of each setting that the result depends on."""
    measure: Callable[[Case, Grid, Scoring], np.ndarray | None]
    """The figure at every point of the grid, or None for a case that has no such figure."""


def curve_search(target: str, axes: Grid, quality: Callable[..., np.ndarray | None]) -> Search:
    """Over highlight scores. `quality` rates a row of them for each set of weights."""

    def grid(scoring: Scoring) -> Grid:
        return {name: (getattr(scoring, name),) for name in (*WEIGHTS, "smoothing")} | dict(axes)

    def measure(case: Case, grid: Grid, scoring: Scoring) -> np.ndarray | None:
        scores = case.prediction.scores
        if "relevance" not in scores:
            return None
        weights = np.meshgrid(*(grid[name] for name in WEIGHTS), indexing="ij")
        curves = highlight_score(scores, *(weight.reshape(-1, 1) for weight in weights))
        last = grid.get("span_threshold", scoring)
        results = [quality(case, smooth(curves, width), last) for width in grid["smoothing"]]
        rows = [result for result in results if result is not None]
        return np.stack(rows, axis=1) if rows else None

    return Search(target, grid, measure)


def trigger_search(quality: Callable[[Case, np.ndarray], float]) -> Search:
    """Over the reply threshold. `quality` rates the times at which replies would come."""

    def grid(scoring: Scoring) -> Grid:
        levels = tuple(step / 50 for step in range(1, 50 * len(scoring.trigger_heads)))
        # These are kept with the threshold that suits them. A gap that nobody gave must not replace the model's.
        beside = ["trigger", "trigger_heads", *(scoring.model_fields_set & {"reply_gap"})]
        thresholds = TOTALS if scoring.trigger == "total" else levels
        return {name: (getattr(scoring, name),) for name in beside} | {"threshold": thresholds}

    def measure(case: Case, grid: Grid, scoring: Scoring) -> np.ndarray | None:
        times = trigger_times(case, scoring, grid["threshold"]) if case.item.replies else None
        return None if times is None else np.array([quality(case, row) for row in times])

    return Search("trigger_F1", grid, measure)


@dataclass(frozen=True)
class Sweep:
    """A search's figure at each point of its grid, summed over each video's cases."""

    target: str
    grid: Grid
    totals: Mapping[str, np.ndarray]

    @property
    def size(self) -> int:
        return int(np.prod([len(values) for values in self.grid.values()]))

    def best(self, without: Collection[str] = ()) -> dict[str, Any]:
        rows = [row for video, row in self.totals.items() if video not in without]
        if not rows:
            return {}
        # Rounded, so that the order of a sum does not choose among equals.
        index = int(np.sum(rows, axis=0).round(9).argmax())
        point = next(itertools.islice(itertools.product(*self.grid.values()), index, None))
        return dict(zip(self.grid, point, strict=True))


def sweep(search: Search, cases: Sequence[Case], scoring: Scoring, held: Collection[str]) -> Sweep:
    """Settings in `held`, and those of a head that gave no score, keep their values in `scoring`."""
    cases = [case for case in cases if not case.missed]
    heads = {head for case in cases for head in case.prediction.scores}
    held = {*held, *(name for name, head in HEAD_OF.items() if head not in heads)}
    grid = {
        name: (getattr(scoring, name),) if name in held else values for name, values in search.grid(scoring).items()
    }
    totals: dict[str, np.ndarray] = {}
    for case in progress(cases, desc=f"Fitting {search.target}", delay=2, leave=False):
        if (figures := search.measure(case, grid, scoring)) is not None:
            totals[case.video] = totals.get(case.video, 0) + figures.ravel()
    return Sweep(search.target, grid, totals)


def fitted(sweeps: Sequence[Sweep], without: Collection[str] = ()) -> dict[str, Any]:
    """The best settings of all the sweeps, on the videos that are not in `without`."""
    return {name: value for one in sweeps for name, value in one.best(without).items()}


def folds(videos: Collection[str], seed: int) -> list[set[str]]:
    order = np.random.default_rng(seed).permutation(sorted(videos)).tolist()
    return [set(order[first::FOLDS]) for first in range(min(FOLDS, len(order)))]
