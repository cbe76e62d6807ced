"""Metrics of how well scores rank a video's frames. Validation during training uses these too.

Frames lie on the last axis, so one call scores many settings or raters at once. scikit-learn's average precision
and SciPy's Spearman take up to a millisecond a call, which is too slow for thousands of queries or settings. Tests
hold these functions to their results.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

SUMMARY_FRACTION = 0.15
UNCERTAINTY_METRIC = "uncertainty_error_spearman"


def frame_metric_names(heads: Iterable[str]) -> list[str]:
    """Returns every name that `frame_metrics` may give for these heads."""
    heads = list(heads)
    names = [f"{head}_{kind}" for head in heads if head != "uncertainty" for kind in ("ap", "spearman")]
    return [*names, UNCERTAINTY_METRIC] if {"relevance", "uncertainty"} <= set(heads) else names


def frame_metrics(scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Both arguments hold a value for each frame, by head. A frame with no label has NaN.

    A metric that the labels leave undefined is left out. A metric of scores that are not finite is NaN.
    """
    metrics = {}
    for head in (head for head in labels if head in scores):
        truth, predicted = labelled_frames(labels[head], np.asarray(scores[head], np.float64))
        if (positive := positives(truth)).any():
            metrics[f"{head}_ap"] = float(average_precision(positive, predicted))
            if not np.isin(truth, (0, 1)).all():
                metrics[f"{head}_spearman"] = spearman(truth, predicted)
    if "relevance" in labels:
        metrics |= uncertainty_metrics(scores, labels["relevance"])
    return metrics


def uncertainty_metrics(scores: Mapping[str, np.ndarray], relevance: np.ndarray) -> dict[str, float]:
    """Measures whether the model is less sure on the frames where it is further from the `relevance` labels."""
    if not {"relevance", "uncertainty"} <= scores.keys():
        return {}
    known = ~np.isnan(relevance)
    errors = np.abs(np.asarray(scores["relevance"], np.float64) - relevance)[known]
    if len(errors) < 2 or errors.min() == errors.max():
        return {}
    return {UNCERTAINTY_METRIC: spearman(errors, np.asarray(scores["uncertainty"])[known])}


def tvsum_metrics(truth: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    from scipy.stats import kendalltau  # This import takes a second.

    half, summary = top_fraction(truth, 0.5), top_fraction(truth, SUMMARY_FRACTION)
    return {
        "top5_mAP": float(top5_ap(half, scores)),
        "mAP@50": float(average_precision(half, scores)),
        "mAP@15": float(average_precision(summary, scores)),
        "F1@15": _mask_f1(summary, _top_k(scores, SUMMARY_FRACTION)),
        "spearman": spearman(truth, scores),
        "kendall": float(kendalltau(truth, scores).statistic) if np.ptp(truth) and np.ptp(scores) else 0.0,
    }


def mrhisum_metrics(truth: np.ndarray, scores: np.ndarray, shot_frames: int) -> dict[str, float]:
    summary = np.zeros(len(scores), bool)
    room = math.floor(SUMMARY_FRACTION * len(scores))
    for shot in _best_first(_shot_means(scores, shot_frames)):
        frames = summary[shot * shot_frames : (shot + 1) * shot_frames]
        if len(frames) <= room:
            frames[:] = True
            room -= len(frames)
    return {
        "mAP@50": float(shot_ap(truth, scores, shot_frames, 0.5)),
        "mAP@15": float(shot_ap(truth, scores, shot_frames, SUMMARY_FRACTION)),
        "F1": _mask_f1(truth >= np.percentile(truth, 100 * (1 - SUMMARY_FRACTION)), summary),
    }


def labelled_frames(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drops the frames whose label is NaN from both arrays."""
    known = ~np.isnan(labels)
    return (labels, scores) if known.all() else (labels[known], scores[..., known])


def positives(labels: np.ndarray) -> np.ndarray:
    """Marks the top half of the labels, but never the lowest label, which may fill more than the other half."""
    return top_fraction(labels, 0.5) & (labels > labels.min()) if len(labels) else np.zeros(0, bool)


def top_fraction(values: np.ndarray, fraction: float) -> np.ndarray:
    """Marks the highest `fraction` of the values, and all that tie with the last of them."""
    return values >= np.sort(values)[-_top_count(values, fraction)]


def average_precision(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Tied frames enter together, as in scikit-learn. The result is 0 where there is no positive."""
    hits, ends_tie, precision = _precision_curve(positive, scores)
    if not ends_tie.all():
        frames = hits.shape[-1]
        tie_end = np.minimum.accumulate(np.where(ends_tie, np.arange(frames), frames)[..., ::-1], -1)[..., ::-1]
        precision = np.take_along_axis(precision, tie_end, -1)
    return np.where(np.isfinite(scores).all(-1), _mean_where(precision, hits), np.nan)


def interpolated_ap(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """QVHighlights averages, over the thresholds that add a positive, the best precision there or lower."""
    hits, ends_tie, precision = _precision_curve(positive, scores)
    best = np.maximum.accumulate((precision * ends_tie)[..., ::-1], -1)[..., ::-1]
    return _mean_where(best, np.diff(np.maximum.accumulate(hits.cumsum(-1) * ends_tie, -1), prepend=0) > 0)


def top5_ap(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Sums trapezoids from precision 1 over the five best frames. Recall is over the hits among those five."""
    # Five passes for the highest cost far less than a sort. The frames are reversed so that the later wins a tie.
    remaining, found = scores[..., ::-1].astype(float), []
    for _ in range(min(5, scores.shape[-1])):
        best = remaining.argmax(-1, keepdims=True)
        np.put_along_axis(remaining, best, -np.inf, -1)
        found.append(positive[::-1][best])
    hits = np.concatenate(found, -1)
    precision = hits.cumsum(-1) / np.arange(1, hits.shape[-1] + 1)
    before = np.concatenate([np.ones_like(precision[..., :1]), precision[..., :-1]], -1)
    return _mean_where((precision + before) / 2, hits)


def shot_ap(truth: np.ndarray, scores: np.ndarray, shot_frames: int, fraction: float) -> np.ndarray:
    """Ranks shots of equal length, of which exactly the top `fraction` are positive."""
    positive = _top_k(_shot_means(truth.astype(float), shot_frames), fraction)
    return average_precision(positive, _shot_means(scores, shot_frames))


def spearman(truth: np.ndarray, scores: np.ndarray) -> float:
    """The result is 0 where either side is constant, as such scores rank nothing."""
    if not np.isfinite(scores).all():
        return math.nan
    first, second = _centred_ranks(truth), _centred_ranks(scores)
    scale = math.sqrt((first @ first) * (second @ second))
    return float(first @ second / scale) if scale else 0.0


def f1(hits: float, predicted: int, true: int) -> float:
    return float(2 * hits / max(predicted + true, 1))


def _mask_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return f1((truth & chosen).sum(), chosen.sum(), truth.sum())


def _precision_curve(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns, by falling score, which frames are positive, which end a run of ties, and the precision at each."""
    positive, scores = np.broadcast_arrays(positive, scores)
    order = np.argsort(-scores, axis=-1)
    hits, ranked = np.take_along_axis(positive, order, -1), np.take_along_axis(scores, order, -1)
    ends_tie = np.ones(hits.shape, bool)
    ends_tie[..., :-1] = ranked[..., :-1] != ranked[..., 1:]
    return hits, ends_tie, hits.cumsum(-1) / np.arange(1, hits.shape[-1] + 1)


def _mean_where(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return (values * mask).sum(-1) / np.maximum(mask.sum(-1), 1)


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right") - len(values)) / 2


def _top_count(values: np.ndarray, fraction: float) -> int:
    return max(1, math.floor(round(fraction * len(values), 9)))


def _best_first(values: np.ndarray) -> np.ndarray:
    """Returns the positions by falling value. The later position wins a tie."""
    return np.argsort(values, kind="stable")[::-1]


def _top_k(values: np.ndarray, fraction: float) -> np.ndarray:
    """Marks exactly the highest `fraction` of the values, even where others tie with them."""
    return np.bincount(_best_first(values)[: _top_count(values, fraction)], minlength=len(values)) > 0


def _shot_means(values: np.ndarray, shot_frames: int) -> np.ndarray:
    starts = np.arange(0, values.shape[-1], shot_frames)
    return np.add.reduceat(values, starts, axis=-1) / np.diff(starts, append=values.shape[-1])
