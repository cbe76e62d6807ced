"""Fits the highlight score's weights on a run's validation, where they surely beat relevance alone."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxstream.evaluation.calibration import COARSE_GRID, WEIGHTS
from jaxstream.evaluation.metrics.frames import average_precision, labelled_frames, positives
from jaxstream.inference.policy import highlight_score

MIN_VIDEOS = 8
MIN_GAIN = 0.01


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
