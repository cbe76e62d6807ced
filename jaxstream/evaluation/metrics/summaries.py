"""TVSum and Mr.HiSum: how well the highlight score picks a video's best frames."""

import math

import numpy as np

from jaxstream.evaluation.case import Case, Figures, Scoring
from jaxstream.evaluation.metrics.ranking import average_precision, best_first, f1, spearman, top_count, top_share
from jaxstream.inference.policy import highlights

SUMMARY_SHARE = 0.15
TVSUM_FIGURES = ("top5_mAP", "mAP@50", "mAP@15", "F1@15", "spearman", "kendall")
MRHISUM_FIGURES = ("mAP@50", "mAP@15", "F1")


def tvsum(case: Case, scoring: Scoring) -> Figures:
    if case.missed:
        return dict.fromkeys(TVSUM_FIGURES, 0.0)
    from scipy.stats import kendalltau  # Takes a second to import.

    truth, scores = _labelled(case, highlights(case.prediction.scores, scoring))
    best = _marked(best_first(scores)[: top_count(len(scores), SUMMARY_SHARE)], len(scores))
    values = (
        top5_ap(top_share(truth, 0.5), scores),
        average_precision(top_share(truth, 0.5), scores),
        average_precision(top_share(truth, SUMMARY_SHARE), scores),
        _set_f1(top_share(truth, SUMMARY_SHARE), best),
        spearman(truth, scores),
        kendalltau(truth, scores).statistic if np.ptp(truth) and np.ptp(scores) else 0,
    )
    return dict(zip(TVSUM_FIGURES, map(float, values), strict=True))


def tvsum_quality(case: Case, curves: np.ndarray, scoring: Scoring) -> np.ndarray:
    truth, curves = _labelled(case, curves)
    return top5_ap(top_share(truth, 0.5), curves)


def top5_ap(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Trapezoids from precision 1 over the five best frames, with recall over the hits among them."""
    # Five passes for the highest cost far less than a sort. Reversed, so that the later frame wins a tie.
    remaining, found = scores[..., ::-1].astype(float), []
    for _ in range(min(5, scores.shape[-1])):
        best = remaining.argmax(-1, keepdims=True)
        np.put_along_axis(remaining, best, -np.inf, -1)
        found.append(positive[::-1][best])
    hits = np.concatenate(found, -1)
    precision = hits.cumsum(-1) / np.arange(1, hits.shape[-1] + 1)
    before = np.concatenate([np.ones_like(precision[..., :1]), precision[..., :-1]], -1)
    return (hits * (precision + before) / 2).sum(-1) / np.maximum(hits.sum(-1), 1)


def mrhisum(case: Case, scoring: Scoring) -> Figures:
    if case.missed:
        return dict.fromkeys(MRHISUM_FIGURES, 0.0)
    truth, scores = _labelled(case, highlights(case.prediction.scores, scoring))
    size = _shot_frames(case, scoring)
    chosen, room = np.zeros(len(scores), bool), math.floor(SUMMARY_SHARE * len(scores))
    for shot in best_first(_shots(scores, size)):
        frames = chosen[shot * size : (shot + 1) * size]
        if len(frames) <= room:
            frames[:] = True
            room -= len(frames)
    return {
        "mAP@50": float(_shot_ap(truth, scores, size, 0.5)),
        "mAP@15": float(_shot_ap(truth, scores, size, SUMMARY_SHARE)),
        "F1": _set_f1(truth >= np.percentile(truth, 100 * (1 - SUMMARY_SHARE)), chosen),
    }


def mrhisum_quality(case: Case, curves: np.ndarray, scoring: Scoring) -> np.ndarray:
    return _shot_ap(*_labelled(case, curves), _shot_frames(case, scoring), 0.5)


def _shot_ap(truth: np.ndarray, scores: np.ndarray, size: int, share: float) -> np.ndarray:
    shots = _shots(truth.astype(float), size)
    positive = _marked(best_first(shots)[: top_count(len(shots), share)], len(shots))
    return average_precision(positive, _shots(scores, size))


def _shot_frames(case: Case, scoring: Scoring) -> int:
    return max(1, round(scoring.shot_seconds * case.prediction.fps))


def _shots(values: np.ndarray, size: int) -> np.ndarray:
    starts = np.arange(0, values.shape[-1], size)
    return np.add.reduceat(values, starts, axis=-1) / np.diff(starts, append=values.shape[-1])


def _labelled(case: Case, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    truth = case.labels("relevance")
    known = ~np.isnan(truth)
    return (truth, scores) if known.all() else (truth[known], scores[..., known])


def _marked(indices: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(indices, minlength=count) > 0


def _set_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return float(f1((truth & chosen).sum(), chosen.sum(), truth.sum()))
