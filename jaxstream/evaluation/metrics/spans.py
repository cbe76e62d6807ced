"""Metrics of spans in time: the moments that match a query, and the timing of replies.

A span is a row that holds a start and an end in seconds. A window is a span with a score after them.
"""

from collections.abc import Sequence

import numpy as np

from jaxstream.evaluation.metrics.frames import f1, interpolated_ap

CLIP_SECONDS = 2
MAX_WINDOWS = 10
MIN_RATINGS = {"VeryGood": 4, "Good": 3, "Fair": 2}
WINDOW_LENGTHS = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}
WINDOW_IOUS = tuple(percent / 100 for percent in range(50, 100, 5))
CAPTION_IOUS = (0.3, 0.5, 0.7, 0.9)


def span_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns a row for each of the first spans, and a column for each of the second."""
    starts, ends = first[:, :1], first[:, 1:2]
    shared = np.maximum(np.minimum(ends, second[:, 1]) - np.maximum(starts, second[:, 0]), 0)
    return shared / np.maximum(ends - starts + (second[:, 1] - second[:, 0]) - shared, 1e-12)


def frame_ious(curves: np.ndarray, times: np.ndarray, spans: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """Returns, for each curve and threshold, the IoU of the frames that reach it and the frames within a span."""
    truth = ((spans[:, :1] <= times) & (times <= spans[:, 1:])).any(0)
    kept = _min_max_scale(curves)[..., None, :] >= np.array(thresholds)[:, None]
    return (kept & truth).sum(-1) / np.maximum((kept | truth).sum(-1), 1)


def iou_metrics(iou: float) -> dict[str, float]:
    return {"mIoU": float(iou)} | {f"R@{least}": float(iou >= least) for least in (0.3, 0.5, 0.7)}


def clip_saliency(curves: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Sums the frames' scores within each of QVHighlights' clips."""
    # Times are stored rounded, so one may fall just short of its clip's start.
    times = times + 1e-3
    return np.add.reduceat(curves, times.searchsorted(np.arange(0, times[-1], CLIP_SECONDS)), axis=-1)


def saliency_windows(saliency: np.ndarray, threshold: float) -> np.ndarray:
    """Returns the runs of clips whose scaled saliency reaches the threshold, the best first."""
    scaled = _min_max_scale(saliency)
    runs = np.flatnonzero(np.diff(scaled >= threshold, prepend=False, append=False)).reshape(-1, 2)
    windows = [(CLIP_SECONDS * start, CLIP_SECONDS * stop, scaled[start:stop].sum()) for start, stop in runs]
    windows.sort(key=lambda window: -window[2])
    return np.array(windows[:MAX_WINDOWS], float).reshape(-1, 3)


def saliency_ap(positive: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """Averages over the raters in `positive`. The saliency is cut or padded with 0, as in the official scorer."""
    clips = positive.shape[-1]
    padded = np.zeros((*saliency.shape[:-1], clips))
    padded[..., : saliency.shape[-1]] = saliency[..., :clips]
    return interpolated_ap(positive, padded[..., None, :]).mean(-1)


def highlight_metrics(saliency: np.ndarray, ratings: np.ndarray) -> dict[str, float]:
    """`ratings` has a row for each clip and a column for each rater."""
    positive = np.array([*MIN_RATINGS.values()])[:, None, None] <= ratings.T
    best = saliency.argmax() if len(saliency) else len(ratings)
    metrics = {}
    for name, ap, marks in zip(MIN_RATINGS, saliency_ap(positive, saliency), positive, strict=True):
        metrics[f"HL-min-{name}-mAP"] = float(ap) if len(saliency) else 0.0
        metrics[f"HL-min-{name}-Hit1"] = float(marks[:, best : best + 1].any())
    return metrics


def retrieval_metrics(windows: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    windows = windows[:MAX_WINDOWS]
    ious = span_iou(windows, truth)
    first = ious[:1].max(initial=0)
    ious = ious[np.argsort(-windows[:, 2], kind="stable")]
    aps = _detection_aps(ious)
    metrics = {
        "MR-full-R1@0.5": float(first >= 0.5),
        "MR-full-R1@0.7": float(first >= 0.7),
        "MR-full-mAP": sum(aps) / len(aps),
        "MR-full-mAP@0.5": aps[WINDOW_IOUS.index(0.5)],
        "MR-full-mAP@0.75": aps[WINDOW_IOUS.index(0.75)],
    }
    lengths = truth[:, 1] - truth[:, 0]
    for name, (shortest, longest) in WINDOW_LENGTHS.items():
        if (within := (shortest < lengths) & (lengths <= longest)).any():
            metrics[f"MR-{name}-mAP"] = sum(aps if within.all() else _detection_aps(ious[:, within])) / len(aps)
    return metrics


def reply_f1(times: np.ndarray, spans: np.ndarray) -> float:
    """A hit is a span with a reply of its own. Any further reply is a false alarm."""
    free = sorted(times)
    for start, end in spans[np.argsort(spans[:, 1])]:
        if within := [time for time in free if start <= time <= end]:
            free.remove(within[0])
    return f1(len(times) - len(free), len(times), len(spans))


def caption_ious(times: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """A caption spans from the one before, or from 0. The published tool pads the union, so a tie fails."""
    return span_iou(np.column_stack([np.append(0, times)[:-1], times]), spans) * (1 - 1e-10)


def caption_f1(times: np.ndarray, spans: np.ndarray) -> float:
    """Precision and recall are each averaged over the IoU thresholds first."""
    matched = caption_ious(times, spans) > np.array(CAPTION_IOUS)[:, None, None]
    if not matched.any():
        return 0.0
    precision, recall = matched.any(2).mean(), matched.any(1).mean()
    return float(2 * precision * recall / (precision + recall))


def _min_max_scale(curves: np.ndarray) -> np.ndarray:
    """Scales each curve to run from 0 to 1. A flat curve becomes all 0."""
    width = np.ptp(curves, axis=-1, keepdims=True)
    return (curves - curves.min(-1, keepdims=True)) / np.where(width > 1e-12, width, np.inf)


def _detection_aps(ious: np.ndarray) -> list[float]:
    """Returns the AP at each IoU threshold. Each window in turn takes the nearest true span that is still free."""
    close = [
        (rank, sorted(((iou, true) for true, iou in enumerate(row)), reverse=True))
        for rank, row in enumerate(ious.tolist(), 1)
        if max(row) >= WINDOW_IOUS[0]
    ]
    aps = []
    for least in WINDOW_IOUS:
        taken: set[int] = set()
        precisions = []
        for rank, candidates in close:
            if free := [true for iou, true in candidates if iou >= least and true not in taken]:
                taken.add(free[0])
                precisions.append(len(taken) / rank)
        aps.append(sum(max(precisions[hit:]) for hit in range(len(precisions))) / ious.shape[1])
    return aps
