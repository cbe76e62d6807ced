"""Fits the highlight score's weights on a run's validation, where they surely beat relevance alone."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxstream.evaluation.benchmarks import COARSE
from jaxstream.evaluation.calibration import WEIGHTS
from jaxstream.evaluation.metrics.frames import positives
from jaxstream.evaluation.metrics.ranking import average_precision
from jaxstream.inference.policy import highlight_score

FEWEST_VIDEOS = 8
_STANDARD_ERRORS = 2
_LEAST_GAIN = 0.01

_GRID = np.array(list(itertools.product(COARSE["alpha"], [1], COARSE["epsilon"], COARSE["tau"])), float)
"""A row for each set of weights. The first is relevance alone."""


class Scored(NamedTuple):
    video: str
    scores: Mapping[str, np.ndarray]
    relevance: np.ndarray
    """Each frame's label, or NaN."""


def fit_score_weights(examples: Iterable[Scored]) -> dict[str, float] | None:
    """The weights with the best average precision, or None if their gain may be chance.

    Each video is scored with the best weights of all the others. The mean gain must be two standard errors, and the
    frames of all examples must rank no worse together, so that a query's absence still shows as a low score.
    """
    by_video: dict[str, list[np.ndarray]] = {}
    all_curves, all_positives = [], []
    for video, scores, labels in examples:
        known = ~np.isnan(labels)
        curves = highlight_score(scores, *_GRID.T[..., None])[:, known]
        all_curves.append(curves)
        all_positives.append(positive := positives(labels[known]))
        if positive.any():
            by_video.setdefault(video, []).append(average_precision(positive, curves))
    if len(by_video) < FEWEST_VIDEOS:
        return None
    precisions = np.array([np.mean(rows, axis=0) for rows in by_video.values()])
    total = precisions.sum(axis=0)
    left_out = (total - precisions).round(9).argmax(axis=1)
    gains = precisions[np.arange(len(precisions)), left_out] - precisions[:, 0]
    best = int(total.round(9).argmax())
    plain, fitted = average_precision(np.concatenate(all_positives), np.hstack([x[[0, best]] for x in all_curves]))
    is_sure = gains.mean() > max(_LEAST_GAIN, _STANDARD_ERRORS * gains.std(ddof=1) / len(gains) ** 0.5)
    return dict(zip(WEIGHTS, _GRID[best].tolist(), strict=True)) if is_sure and fitted >= plain else None
