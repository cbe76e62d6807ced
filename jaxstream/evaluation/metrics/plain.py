"""The plain format: each item is scored on whatever it has labels for."""

from fractions import Fraction

import numpy as np

from jaxstream.evaluation.case import Case, Figures, Scoring
from jaxstream.evaluation.metrics.frames import frame_metrics, positives
from jaxstream.evaluation.metrics.ranking import average_precision
from jaxstream.evaluation.metrics.replies import text_reply, timed_replies
from jaxstream.inference.policy import highlights


def plain(case: Case, scoring: Scoring) -> Figures:
    if case.item.video is None:
        return text_reply(case)
    if case.missed:
        labels = _labels_unseen(case)
        figures = dict.fromkeys(frame_metrics(labels, labels), 0.0)
    else:
        scores = case.prediction.scores
        labels = _with_highlight({head: case.labels(head) for head in case.item.labels if head in scores})
        highlight = {"highlight": highlights(scores, scoring)} if "highlight" in labels else {}
        figures = frame_metrics(scores | highlight, labels)
        if "relevance" in labels and case.is_negative:
            figures["negative_peak"] = float(scores["relevance"].max())
    return figures | (timed_replies(case, scoring) if case.item.replies else {})


def plain_quality(case: Case, curves: np.ndarray, scoring: Scoring) -> np.ndarray | None:
    if "relevance" not in case.item.labels:
        return None
    truth = case.labels("relevance")
    known = ~np.isnan(truth)
    positive = positives(truth[known])
    return average_precision(positive, curves[..., known]) if positive.any() else None


def _with_highlight(labels: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"highlight": labels["relevance"]} | labels if "relevance" in labels else labels


def _labels_unseen(case: Case) -> dict[str, np.ndarray]:
    """With no predicted frames, a grid just past the labels' end shows which figures a miss lowers."""
    fps = Fraction(2)
    ends = {head: track.end or case.item.duration or 1 for head, track in case.item.labels.items()}
    return _with_highlight(
        {
            head: track.on_frames(int(ends[head] * fps) + 2, fps, Fraction(ends[head]))
            for head, track in case.item.labels.items()
        }
    )
