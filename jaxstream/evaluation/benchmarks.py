"""Every benchmark: how it is scored, with which settings, and what calibration searches."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxstream.config import AHA_SCORE
from jaxstream.evaluation.calibration import Search, curve_search, trigger_search
from jaxstream.evaluation.case import Case, Figures, Scoring
from jaxstream.evaluation.metrics import captions, moments, plain, replies, summaries

# The first of equally good settings wins, so each axis begins with its plainest value.
FINE = {
    "alpha": (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.4, 2, 3, 5, 10),
    "epsilon": (0, 0.25, -0.25, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 5, -5),
    "tau": (0.3, 0, 0.05, 0.1, 0.15, 0.2, 0.5, 1),
    "smoothing": (0, 1, 2, 3, 4, 6, 8, 12),
}
COARSE = {
    "alpha": (0, 0.3, 0.7, 1.4, 5),
    "epsilon": (0, 1, -1, 3, -3),
    "tau": (0.3, 0.15),
    "smoothing": (0, 1, 2, 4, 8),
}
GROUNDING = {"alpha": (0, 0.3, 0.7), "smoothing": tuple(range(15))}
RELEVANCE_ALONE = {"alpha": 0, "epsilon": 0}

HIGHLIGHT_SETTINGS = ("alpha", "beta", "epsilon", "tau", "smoothing")
TRIGGER_SETTINGS = ("trigger", "trigger_heads", "threshold", "reply_gap")


class Benchmark(NamedTuple):
    score: Callable[[Case, Scoring], Figures]
    suits: Callable[[Case], bool]
    """Whether an item has the labels that it needs."""
    searches: tuple[Search, ...]
    settings: tuple[str, ...]
    """Those that bear on its figures."""
    defaults: Mapping[str, Any] = {}
    """As in the papers. Those of the score and the trigger give way to what `predict` recorded."""
    note: str | None = None


def _has_relevance(kind: str, case: Case) -> bool:
    return len(getattr(case.item.labels.get("relevance"), kind, ())) > 0


def _has_replies(case: Case) -> bool:
    return bool(case.item.replies and case.item.video)


_has_scores = functools.partial(_has_relevance, "values")
_has_spans = functools.partial(_has_relevance, "spans")

BENCHMARKS = {
    "tvsum": Benchmark(
        summaries.tvsum,
        _has_scores,
        (curve_search("top5_mAP", FINE, summaries.tvsum_quality),),
        HIGHLIGHT_SETTINGS,
        AHA_SCORE,
    ),
    "mrhisum": Benchmark(
        summaries.mrhisum,
        _has_scores,
        (curve_search("mAP@50", COARSE, summaries.mrhisum_quality),),
        (*HIGHLIGHT_SETTINGS, "shot_seconds"),
        AHA_SCORE,
    ),
    "qvhighlights": Benchmark(
        moments.qvhighlights,
        lambda case: case.item.ratings is not None,
        (curve_search("HL-min-VeryGood-mAP", GROUNDING, moments.qvhighlights_quality),),
        (*HIGHLIGHT_SETTINGS, "span_threshold"),
        RELEVANCE_ALONE | {"smoothing": 2},
    ),
    "charades": Benchmark(
        moments.charades,
        _has_spans,
        (curve_search("mIoU", GROUNDING | {"span_threshold": moments.SPAN_THRESHOLDS}, moments.frame_ious),),
        (*HIGHLIGHT_SETTINGS, "span_threshold"),
        RELEVANCE_ALONE | {"smoothing": 6},
    ),
    "youcook2": Benchmark(
        captions.youcook2,
        _has_replies,
        (trigger_search(captions.segment_f1),),
        TRIGGER_SETTINGS,
        {"trigger": "total", "threshold": 2},
        "SODA_c uses METEOR without synonyms or paraphrases, so it differs from the Java tool's",
    ),
    "magqa": Benchmark(
        replies.magqa,
        _has_replies,
        (trigger_search(replies.timing_f1),),
        TRIGGER_SETTINGS,
        {"trigger_heads": ("informative", "relevance")},
    ),
    "plain": Benchmark(
        plain.plain,
        lambda case: case.item.label() is not None,
        (curve_search("highlight_ap", COARSE, plain.plain_quality), trigger_search(replies.timing_f1)),
        HIGHLIGHT_SETTINGS + TRIGGER_SETTINGS,
    ),
}
