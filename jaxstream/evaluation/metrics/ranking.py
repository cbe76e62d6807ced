"""Figures of a ranking. Frames lie on the last axis, so one call scores many settings or raters at once.

scikit-learn's average precision and SciPy's Spearman take up to a millisecond a call, too slow for thousands
of queries or settings. Tests hold these to their results.
"""

import math

import numpy as np


def top_count(frames: int, share: float) -> int:
    return max(1, math.floor(round(share * frames, 9)))


def top_share(values: np.ndarray, share: float) -> np.ndarray:
    """Marks the highest `share` of the values, with all that tie with the last of them."""
    return values >= np.sort(values)[-top_count(len(values), share)]


def best_first(scores: np.ndarray) -> np.ndarray:
    """Frame numbers by falling score. The later frame wins a tie."""
    return np.argsort(scores, axis=-1, kind="stable")[..., ::-1]


def precision_at_hits(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By falling score: which frames are positive, which end a run of ties, and the precision at each."""
    positive, scores = np.broadcast_arrays(positive, scores)
    order = np.argsort(-scores, axis=-1)
    hits, ranked = np.take_along_axis(positive, order, -1), np.take_along_axis(scores, order, -1)
    ends = np.ones(hits.shape, bool)
    ends[..., :-1] = ranked[..., :-1] != ranked[..., 1:]
    return hits, ends, hits.cumsum(-1) / np.arange(1, hits.shape[-1] + 1)


def average_precision(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """As scikit-learn defines it: tied frames enter together. 0 with no positive."""
    hits, ends, precision = precision_at_hits(positive, scores)
    if not ends.all():
        frames = hits.shape[-1]
        run_end = np.minimum.accumulate(np.where(ends, np.arange(frames), frames)[..., ::-1], -1)[..., ::-1]
        precision = np.take_along_axis(precision, run_end, -1)
    result = (precision * hits).sum(-1) / np.maximum(hits.sum(-1), 1)
    return np.where(np.isfinite(scores).all(-1), result, np.nan)


def _ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2


def spearman(truth: np.ndarray, scores: np.ndarray) -> float:
    """0 where either side is constant, as such scores rank nothing."""
    if not np.isfinite(scores).all():
        return math.nan
    first, second = (ranks - ranks.mean() for ranks in (_ranks(truth), _ranks(scores)))
    scale = math.sqrt((first @ first) * (second @ second))
    return float(first @ second / scale) if scale else 0.0


def interpolated_ap(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """QVHighlights': over thresholds that add a positive, the mean of the best precision there or lower."""
    hits, ends, precision = precision_at_hits(positive, scores)
    best = np.maximum.accumulate((precision * ends)[..., ::-1], -1)[..., ::-1]
    adds = np.diff(np.maximum.accumulate(hits.cumsum(-1) * ends, -1), prepend=0) > 0
    return (best * adds).sum(-1) / np.maximum(adds.sum(-1), 1)


def f1(hits: np.ndarray | float, predicted: np.ndarray | int, true: int) -> np.ndarray:
    return 2 * hits / np.maximum(predicted + true, 1)


def span_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A row for each of the first spans, and a column for each of the second."""
    starts, ends = first[:, :1], first[:, 1:2]
    shared = np.maximum(np.minimum(ends, second[:, 1]) - np.maximum(starts, second[:, 0]), 0)
    return shared / np.maximum(ends - starts + (second[:, 1] - second[:, 0]) - shared, 1e-12)
