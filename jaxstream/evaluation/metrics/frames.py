"""How well one example's frame scores follow its labels. Validation and the plain format share this."""

from collections.abc import Iterable, Mapping

import numpy as np

from jaxstream.evaluation.metrics.ranking import average_precision, spearman, top_share

UNCERTAINTY_FIGURE = "uncertainty_error_spearman"


def frame_metric_names(heads: Iterable[str]) -> list[str]:
    """Every name that `frame_metrics` may give for these heads."""
    heads = list(heads)
    names = [f"{head}_{kind}" for head in heads if head != "uncertainty" for kind in ("ap", "spearman")]
    return [*names, UNCERTAINTY_FIGURE] if {"relevance", "uncertainty"} <= set(heads) else names


def frame_metrics(scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Both arguments hold a value for each frame, by head. A frame with no label has NaN.

    A figure that the labels leave undefined is left out. One of scores that are not finite is NaN.
    """
    figures = {}
    for head in (head for head in labels if head in scores):
        known = ~np.isnan(labels[head])
        truth, predicted = labels[head][known], np.asarray(scores[head], np.float64)[known]
        if (positive := positives(truth)).any():
            figures[f"{head}_ap"] = float(average_precision(positive, predicted))
            if not np.isin(truth, (0, 1)).all():
                figures[f"{head}_spearman"] = float(spearman(truth, predicted))
    return figures | uncertainty_metrics(scores, labels)


def positives(labels: np.ndarray) -> np.ndarray:
    """The top half, but never the lowest label, which may fill more than the other half."""
    return top_share(labels, 0.5) & (labels > labels.min()) if len(labels) else np.zeros(0, bool)


def uncertainty_metrics(scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Whether the model is less sure on the frames where its relevance is further off."""
    if not ("relevance" in labels and "relevance" in scores and "uncertainty" in scores):
        return {}
    known = ~np.isnan(labels["relevance"])
    errors = np.abs(np.asarray(scores["relevance"], np.float64) - labels["relevance"])[known]
    if len(errors) < 2 or errors.min() == errors.max():
        return {}
    return {UNCERTAINTY_FIGURE: float(spearman(errors, np.asarray(scores["uncertainty"])[known]))}
