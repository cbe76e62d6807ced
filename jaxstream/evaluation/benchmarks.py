"""Says for every benchmark which metrics a case gets, which settings bear on them, and what calibration searches."""

import itertools
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxstream.config import AHA_SCORE
from jaxstream.evaluation import calibration
from jaxstream.evaluation.calibration import SPAN_THRESHOLDS, WEIGHTS, Grid, HighlightSearch, TriggerSearch
from jaxstream.evaluation.cases import Case, ScoringSettings
from jaxstream.evaluation.metrics import frames, spans, text

HIGHLIGHT_SETTINGS = (*WEIGHTS, "smoothing")
TRIGGER_SETTINGS = ("trigger", "trigger_heads", "threshold", "reply_gap")

Metrics = dict[str, float]


class Benchmark(NamedTuple):
    metrics: Callable[[Case, ScoringSettings], Metrics]
    has_labels: Callable[[Case], bool]
    searches: list[HighlightSearch | TriggerSearch]
    settings: tuple[str, ...]
    """These are the settings that bear on its metrics."""
    defaults: Mapping[str, Any] = {}
    """These follow the papers. Those of the score and the trigger give way to what `predict` recorded."""


def _tvsum(case: Case, settings: ScoringSettings) -> Metrics:
    if case.missed:
        return dict.fromkeys(("top5_mAP", "mAP@50", "mAP@15", "F1@15", "spearman", "kendall"), 0.0)
    return frames.tvsum_metrics(*frames.labelled_frames(case.labels(), case.highlights(settings)))


def _tvsum_target(case: Case, curves: np.ndarray, *_: object) -> np.ndarray:
    truth, curves = frames.labelled_frames(case.labels(), curves)
    return frames.top5_ap(frames.top_fraction(truth, 0.5), curves)


def _mrhisum(case: Case, settings: ScoringSettings) -> Metrics:
    if case.missed:
        return dict.fromkeys(("mAP@50", "mAP@15", "F1"), 0.0)
    truth, scores = frames.labelled_frames(case.labels(), case.highlights(settings))
    return frames.mrhisum_metrics(truth, scores, _shot_frames(case, settings))


def _mrhisum_target(case: Case, curves: np.ndarray, settings: ScoringSettings, _: Grid) -> np.ndarray:
    return frames.shot_ap(*frames.labelled_frames(case.labels(), curves), _shot_frames(case, settings), 0.5)


def _shot_frames(case: Case, settings: ScoringSettings) -> int:
    return max(1, round(settings.shot_seconds * case.prediction.fps))


def _qvhighlights(case: Case, settings: ScoringSettings) -> Metrics:
    saliency, windows = _saliency_and_windows(case, settings)
    metrics: Metrics = {}
    if saliency is not None and case.item.ratings is not None:
        metrics |= spans.highlight_metrics(saliency, case.item.ratings)
    if windows is not None and len(truth := case.relevant_spans()):
        metrics |= spans.retrieval_metrics(windows, truth)
    return metrics


def _qvhighlights_target(case: Case, curves: np.ndarray, *_: object) -> np.ndarray:
    positive = spans.MIN_RATINGS["VeryGood"] <= np.asarray(case.item.ratings).T
    return spans.saliency_ap(positive, spans.clip_saliency(curves, case.prediction.times))


def qvhighlights_submission(case: Case, settings: ScoringSettings) -> dict[str, Any]:
    """Returns a line for the official scorer, which needs a window and a score even where there is no prediction."""
    saliency, windows = _saliency_and_windows(case, settings)
    return {
        "qid": case.item.id,
        "query": case.item.query,
        "vid": case.item.extra.get("vid", case.item.video),
        "pred_relevant_windows": windows.tolist() if windows is not None and len(windows) else [[0.0] * 3],
        "pred_saliency_scores": saliency.tolist() if saliency is not None and len(saliency) else [0.0],
    }


def _saliency_and_windows(case: Case, settings: ScoringSettings) -> tuple[np.ndarray | None, np.ndarray | None]:
    if case.missed:
        return np.zeros(0), np.zeros((0, 3))
    if not case.prediction.scores:
        return case.prediction.saliency, case.prediction.windows
    saliency = spans.clip_saliency(case.highlights(settings), case.prediction.times)
    return saliency, spans.saliency_windows(saliency, settings.span_threshold)


def _charades(case: Case, settings: ScoringSettings) -> Metrics:
    thresholds = [settings.span_threshold, *(SPAN_THRESHOLDS if settings.threshold_per_query else ())]
    ious = np.zeros(len(thresholds))
    if not case.missed:
        ious = spans.frame_ious(case.highlights(settings), case.prediction.times, case.relevant_spans(), thresholds)
    metrics = spans.iou_metrics(ious[0])
    if settings.threshold_per_query:
        metrics |= {f"{name} (best threshold per query)": x for name, x in spans.iou_metrics(ious[1:].max()).items()}
    return metrics


def _charades_target(case: Case, curves: np.ndarray, _: ScoringSettings, grid: Grid) -> np.ndarray:
    return spans.frame_ious(curves, case.prediction.times, case.relevant_spans(), grid["span_threshold"])


def _youcook2(case: Case, settings: ScoringSettings) -> Metrics:
    # A run of equal replies is one caption, which ends with the last of them.
    replies = [[*run][-1] for _, run in itertools.groupby(case.prediction.replies, lambda reply: reply.text)]
    times, truth = np.array([reply.time or 0 for reply in replies]), case.answer_spans()
    captions, references = [reply.text for reply in replies], [answer.text for answer in case.item.replies]
    ious = spans.caption_ious(times, truth)
    metrics = {
        "SODA_c": text.soda_c(ious, captions, references),
        "CIDEr": float(np.mean([text.dense_cider(ious >= x, captions, references) for x in spans.CAPTION_IOUS])),
        "F1": spans.caption_f1(times, truth),
        "captions": len(captions),
    }
    return metrics | _trigger_f1(case, settings, spans.caption_f1)


def _magqa(case: Case, settings: ScoringSettings) -> Metrics:
    metrics = {}
    if case.verdicts is not None:
        ratings = [np.mean([case.verdicts[pair] for pair in pairs] or [1]) for pairs in case.pairs_in_span()]
        metrics["in_span_score"] = float(np.mean(ratings))
    texts = [reply.text for reply in case.prediction.replies]
    return metrics | {"replies": len(texts), "distinct_replies": len(set(texts))} | _reply_timing(case, settings)


def _reply_timing(case: Case, settings: ScoringSettings) -> Metrics:
    replied = spans.reply_f1(case.prediction.reply_times, case.answer_spans())
    return {"reply_F1": replied} | _trigger_f1(case, settings, spans.reply_f1)


def _trigger_f1(case: Case, settings: ScoringSettings, f1: Callable[[np.ndarray, np.ndarray], float]) -> Metrics:
    times = case.trigger_times(settings, [settings.threshold])
    return {} if times is None else {"trigger_F1": f1(times[0], case.answer_spans())}


def _plain(case: Case, settings: ScoringSettings) -> Metrics:
    """Scores an item on whatever it has labels for."""
    if case.item.video is None:
        replies, answer = case.prediction.replies, case.item.replies[-1].text
        if not replies:
            return {"text_match": 0.0, "text_meteor": 0.0}
        reply = replies[-1].text
        return {"text_match": float(text.same_words(reply, answer)), "text_meteor": text.meteor(reply, answer)}
    metrics = _missed_frame_metrics(case) if case.missed else _frame_metrics(case, settings)
    if case.item.replies:
        meteors = [[text.meteor(reply, answer) for _, answer, reply in pairs] for pairs in case.pairs_in_span()]
        metrics |= _reply_timing(case, settings)
        metrics["reply_meteor"] = float(np.mean([np.mean(values or [0]) for values in meteors]))
    return metrics


def _frame_metrics(case: Case, settings: ScoringSettings) -> Metrics:
    scores = case.prediction.scores
    labels = {head: case.labels(head) for head in case.item.labels if head in scores}
    if "relevance" not in labels:
        return frames.frame_metrics(scores, labels)
    labels = {"highlight": labels["relevance"]} | labels
    metrics = frames.frame_metrics(scores | {"highlight": case.highlights(settings)}, labels)
    # The annotations decide this, as the predicted frames may miss a moment that they do have.
    if case.item.labels["relevance"].is_all_zero:
        metrics["negative_peak"] = float(scores["relevance"].max())
    return metrics


def _missed_frame_metrics(case: Case) -> Metrics:
    """With no predicted frames, a grid just past the labels' end shows which metrics the miss lowers."""
    labels = {}
    for head, track in case.item.labels.items():
        end = track.end or case.item.duration or 1
        labels[head] = track.on_frames(int(2 * end) + 2, Fraction(2), Fraction(end))
    if "relevance" in labels:
        labels.setdefault("highlight", labels["relevance"])
    return dict.fromkeys(frames.frame_metrics(labels, labels), 0.0)


def _plain_target(case: Case, curves: np.ndarray, *_: object) -> np.ndarray | None:
    if "relevance" not in case.item.labels:
        return None
    truth, curves = frames.labelled_frames(case.labels(), curves)
    positive = frames.positives(truth)
    return frames.average_precision(positive, curves) if positive.any() else None


def _has_scores(case: Case) -> bool:
    return len(getattr(case.item.labels.get("relevance"), "values", ())) > 0


def _has_answers(case: Case) -> bool:
    return bool(case.item.replies and case.item.video)


BENCHMARKS = {
    "tvsum": Benchmark(
        _tvsum,
        _has_scores,
        [HighlightSearch("top5_mAP", calibration.FINE_GRID, _tvsum_target)],
        HIGHLIGHT_SETTINGS,
        AHA_SCORE,
    ),
    "mrhisum": Benchmark(
        _mrhisum,
        _has_scores,
        [HighlightSearch("mAP@50", calibration.COARSE_GRID, _mrhisum_target)],
        (*HIGHLIGHT_SETTINGS, "shot_seconds"),
        AHA_SCORE,
    ),
    "qvhighlights": Benchmark(
        _qvhighlights,
        lambda case: case.item.ratings is not None,
        [HighlightSearch("HL-min-VeryGood-mAP", calibration.GROUNDING_GRID, _qvhighlights_target)],
        (*HIGHLIGHT_SETTINGS, "span_threshold"),
        {"alpha": 0, "epsilon": 0, "smoothing": 2},
    ),
    "charades": Benchmark(
        _charades,
        lambda case: len(case.relevant_spans()) > 0,
        [HighlightSearch("mIoU", {**calibration.GROUNDING_GRID, "span_threshold": SPAN_THRESHOLDS}, _charades_target)],
        (*HIGHLIGHT_SETTINGS, "span_threshold"),
        {"alpha": 0, "epsilon": 0, "smoothing": 6},
    ),
    "youcook2": Benchmark(
        _youcook2,
        _has_answers,
        [TriggerSearch(spans.caption_f1)],
        TRIGGER_SETTINGS,
        {"trigger": "total", "threshold": 2},
    ),
    "magqa": Benchmark(
        _magqa,
        _has_answers,
        [TriggerSearch(spans.reply_f1)],
        TRIGGER_SETTINGS,
        {"trigger_heads": ("informative", "relevance")},
    ),
    "plain": Benchmark(
        _plain,
        lambda case: case.item.label() is not None,
        [HighlightSearch("highlight_ap", calibration.COARSE_GRID, _plain_target), TriggerSearch(spans.reply_f1)],
        HIGHLIGHT_SETTINGS + TRIGGER_SETTINGS,
    ),
}
