"""QVHighlights and Charades-STA: finding the moments that match a query."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstream.evaluation.case import Case, Figures, Scoring
from jaxstream.evaluation.metrics.ranking import interpolated_ap, span_iou
from jaxstream.inference.policy import highlights

CLIP_SECONDS = 2
MOST_WINDOWS = 10
LEAST_RATINGS = {"VeryGood": 4, "Good": 3, "Fair": 2}
LENGTHS = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}
IOUS = tuple(percent / 100 for percent in range(50, 100, 5))
SPAN_THRESHOLDS = tuple(percent / 100 for percent in range(30, 71, 2))


def charades(case: Case, scoring: Scoring) -> Figures:
    thresholds = [scoring.span_threshold, *(SPAN_THRESHOLDS if scoring.threshold_per_query else ())]
    ious = np.zeros(len(thresholds))
    if not case.missed:
        ious = frame_ious(case, highlights(case.prediction.scores, scoring), thresholds)
    figures = _recalls(ious[0])
    if scoring.threshold_per_query:
        figures |= {f"{name} (best threshold per query)": x for name, x in _recalls(ious[1:].max()).items()}
    return figures


def _recalls(iou: float) -> Figures:
    return {"mIoU": float(iou)} | {f"R@{least}": float(iou >= least) for least in (0.3, 0.5, 0.7)}


def frame_ious(case: Case, curves: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """For each curve and threshold, the IoU of the frames kept and the frames within a span."""
    spans, times = case.spans(), case.prediction.times
    truth = ((spans[:, :1] <= times) & (times <= spans[:, 1:])).any(0)
    kept = _scaled(curves)[..., None, :] >= np.array(thresholds)[:, None]
    return (kept & truth).sum(-1) / np.maximum((kept | truth).sum(-1), 1)


def _scaled(curves: np.ndarray) -> np.ndarray:
    """0 to 1 within each curve. A flat one is all 0."""
    width = np.ptp(curves, axis=-1, keepdims=True)
    return (curves - curves.min(-1, keepdims=True)) / np.where(width > 1e-12, width, np.inf)


def qvhighlights(case: Case, scoring: Scoring) -> Figures:
    saliency, windows = _answers(case, scoring)
    figures = {}
    if saliency is not None and (ratings := case.item.ratings) is not None:
        positive = np.array([*LEAST_RATINGS.values()])[:, None, None] <= ratings.T
        aps = interpolated_ap(positive, _fitted(saliency, len(ratings))).mean(-1)
        best = saliency.argmax() if len(saliency) else len(ratings)
        for name, ap, marks in zip(LEAST_RATINGS, aps, positive, strict=True):
            figures[f"HL-min-{name}-mAP"] = float(ap) if len(saliency) else 0.0
            figures[f"HL-min-{name}-Hit1"] = float(marks[:, best : best + 1].any())
    if windows is not None and len(truth := case.spans()):
        figures |= _retrieval(windows[:MOST_WINDOWS], truth)
    return figures


def qvhighlights_quality(case: Case, curves: np.ndarray, scoring: Scoring) -> np.ndarray | None:
    if (ratings := case.item.ratings) is None:
        return None
    saliency = _fitted(_clip_sums(curves, case.prediction.times), len(ratings))
    return interpolated_ap(LEAST_RATINGS["VeryGood"] <= ratings.T, saliency[:, None]).mean(-1)


def submission(case: Case, scoring: Scoring) -> dict[str, Any]:
    """A line for the official scorer, which needs a window and a score even where there is no prediction."""
    saliency, windows = _answers(case, scoring)
    return {
        "qid": case.item.id,
        "query": case.item.query,
        "vid": case.item.extra.get("vid", case.item.video),
        "pred_relevant_windows": windows.tolist() if windows is not None and len(windows) else [[0.0] * 3],
        "pred_saliency_scores": saliency.tolist() if saliency is not None and len(saliency) else [0.0],
    }


def _answers(case: Case, scoring: Scoring) -> tuple[np.ndarray | None, np.ndarray | None]:
    """A score for each clip, and windows as start, end and score."""
    prediction = case.prediction
    if case.missed:
        return np.zeros(0), np.zeros((0, 3))
    if not prediction.scores:
        return prediction.saliency, prediction.windows
    saliency = _clip_sums(highlights(prediction.scores, scoring), prediction.times)
    scaled = _scaled(saliency)
    runs = np.flatnonzero(np.diff(scaled >= scoring.span_threshold, prepend=False, append=False))
    windows = [
        (CLIP_SECONDS * start, CLIP_SECONDS * stop, scaled[start:stop].sum()) for start, stop in runs.reshape(-1, 2)
    ]
    windows.sort(key=lambda window: -window[2])
    return saliency, np.array(windows[:MOST_WINDOWS], float).reshape(-1, 3)


def _clip_sums(curves: np.ndarray, times: np.ndarray) -> np.ndarray:
    # Times are stored rounded, so one may fall just short of its clip's start.
    times = times + 1e-3
    return np.add.reduceat(curves, times.searchsorted(np.arange(0, times[-1], CLIP_SECONDS)), axis=-1)


def _fitted(saliency: np.ndarray, clips: int) -> np.ndarray:
    """Cut, or padded with 0, as the official scorer does."""
    fitted = np.zeros((*saliency.shape[:-1], clips))
    fitted[..., : saliency.shape[-1]] = saliency[..., :clips]
    return fitted


def _retrieval(windows: np.ndarray, truth: np.ndarray) -> Figures:
    ious = span_iou(windows, truth)
    first = ious[:1].max(initial=0)
    ious = ious[np.argsort(-windows[:, 2], kind="stable")]
    aps = _detection_aps(ious)
    figures = {
        "MR-full-R1@0.5": float(first >= 0.5),
        "MR-full-R1@0.7": float(first >= 0.7),
        "MR-full-mAP": sum(aps) / len(aps),
        "MR-full-mAP@0.5": aps[IOUS.index(0.5)],
        "MR-full-mAP@0.75": aps[IOUS.index(0.75)],
    }
    lengths = truth[:, 1] - truth[:, 0]
    for name, (shortest, longest) in LENGTHS.items():
        if (within := (shortest < lengths) & (lengths <= longest)).any():
            figures[f"MR-{name}-mAP"] = sum(aps if within.all() else _detection_aps(ious[:, within])) / len(aps)
    return figures


def _detection_aps(ious: np.ndarray) -> list[float]:
    """For each IoU. Each window, the best first, takes the nearest true one that is still free."""
    close = [
        (rank, sorted(((iou, true) for true, iou in enumerate(row)), reverse=True))
        for rank, row in enumerate(ious.tolist(), 1)
        if max(row) >= IOUS[0]
    ]
    aps = []
    for least in IOUS:
        taken: set[int] = set()
        precisions = []
        for rank, candidates in close:
            if free := [true for iou, true in candidates if iou >= least and true not in taken]:
                taken.add(free[0])
                precisions.append(len(taken) / rank)
        aps.append(sum(max(precisions[hit:]) for hit in range(len(precisions))) / ious.shape[1])
    return aps
