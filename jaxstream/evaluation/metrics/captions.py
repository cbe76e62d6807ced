"""YouCook2: captions for a video's steps, and how well they are timed."""

import itertools

import numpy as np

from jaxstream.evaluation.case import Case, Figures, Scoring
from jaxstream.evaluation.metrics.ranking import f1, span_iou
from jaxstream.evaluation.metrics.replies import answer_spans, trigger_times
from jaxstream.evaluation.metrics.text import Words, cider, meteor, words

IOUS = (0.3, 0.5, 0.7, 0.9)


def youcook2(case: Case, scoring: Scoring) -> Figures:
    runs = [[*run][-1] for _, run in itertools.groupby(case.prediction.replies, lambda reply: reply.text)]
    ious = _ious(case, np.array([reply.time or 0 for reply in runs]))
    captions = [words(reply.text) for reply in runs]
    references = [words(reply.text) for reply in case.item.replies]
    figures = {
        "SODA_c": _soda(ious, captions, references),
        "CIDEr": float(np.mean([cider(_pairs(ious >= least, captions, references)) for least in IOUS])),
        "F1": _detection_f1(ious),
        "captions": len(runs),
    }
    if (times := trigger_times(case, scoring, [scoring.threshold])) is not None:
        figures["trigger_F1"] = segment_f1(case, times[0])
    return figures


def segment_f1(case: Case, times: np.ndarray) -> float:
    """The F1 of replies at these times, if no two in a row were the same."""
    return _detection_f1(_ious(case, times))


def _ious(case: Case, ends: np.ndarray) -> np.ndarray:
    """A caption spans from the one before, or from 0. The published tool pads the union, so a tie fails."""
    spans = np.column_stack([np.append(0, ends)[:-1], ends])
    return span_iou(spans, answer_spans(case)) * (1 - 1e-10)


def _detection_f1(ious: np.ndarray) -> float:
    over = ious > np.array(IOUS)[:, None, None]
    if not over.any():
        return 0.0
    precision, recall = over.any(2).mean(), over.any(1).mean()
    return float(2 * precision * recall / (precision + recall))


def _pairs(matched: np.ndarray, captions: list[Words], references: list[Words]) -> list[tuple[Words, Words | None]]:
    pairs: list[tuple[Words, Words | None]] = []
    for caption, row in zip(captions, matched, strict=True):
        pairs += [(caption, reference) for reference in itertools.compress(references, row)]
        if not row.any():
            pairs.append((caption, None))
    return pairs


def _soda(ious: np.ndarray, captions: list[Words], references: list[Words]) -> float:
    """The F-measure of the best matching that keeps both orders."""
    gains = np.zeros(ious.shape)
    for ours, theirs in np.argwhere(ious):
        # The published tool gives METEOR the true caption as its hypothesis.
        gains[ours, theirs] = ious[ours, theirs] * meteor(references[theirs], captions[ours])
    best = np.zeros(len(references) + 1)
    for row in gains:
        best[1:] = np.maximum.accumulate(np.maximum(best[1:], best[:-1] + row))
    return float(f1(best[-1], len(captions), len(references)))
