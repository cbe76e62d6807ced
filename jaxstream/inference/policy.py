"""When a reply is triggered, and how the heads make the highlight score. Watching and evaluation share these."""

from collections.abc import Mapping

import numpy as np

from jaxstream.config import Usage

Values = float | np.ndarray

TIME_ROUNDING = 1e-9


def highlight_score(
    scores: Mapping[str, Values], alpha: Values, beta: Values, epsilon: Values, tau: Values
) -> np.ndarray:
    """A head that gives no score adds nothing. Weights of shape [settings, 1] give a row for each setting."""
    total = np.multiply(alpha, scores.get("informative", 0.0)) + beta * scores.get("relevance", 0.0)
    if "uncertainty" in scores:
        total = total - epsilon * np.maximum(scores["uncertainty"] - tau, 0)
    return np.asarray(total)


def smooth(values: np.ndarray, width: int) -> np.ndarray:
    """Takes the mean of frames `i - width` to `i + width` along the last axis, cut at the ends."""
    frames = values.shape[-1]
    if not width or not frames:
        return values
    # This adds shifted copies, because the rounding of a running total would break ties between equal frames.
    total, count = np.zeros(values.shape), np.zeros(frames)
    reach = min(width, frames - 1)
    for shift in range(-reach, reach + 1):
        start, stop = max(-shift, 0), frames - max(shift, 0)
        total[..., start:stop] += values[..., start + shift : stop + shift]
        count[start:stop] += 1
    return total / count


def highlights(scores: Mapping[str, np.ndarray], usage: Usage) -> np.ndarray:
    """Gives the smoothed highlight score of each frame."""
    return smooth(highlight_score(scores, usage.alpha, usage.beta, usage.epsilon, usage.tau), usage.smoothing)


class Trigger:
    """Decides, once for each frame and in order, whether to reply. With `thresholds`, it decides for each."""

    def __init__(self, usage: Usage, thresholds: np.ndarray | None = None) -> None:
        self._usage = usage
        self._threshold = usage.threshold if thresholds is None else thresholds
        self._total: Values = 0.0
        self._last: Values = -np.inf

    def __call__(self, time: float, scores: Mapping[str, float]) -> np.ndarray:
        usage = self._usage
        level = sum(scores[head] for head in usage.trigger_heads) + self._total
        # Within the gap nothing fires, and a running total goes on growing.
        may_speak = bool(usage.trigger_heads) & (time - self._last >= usage.reply_gap - TIME_ROUNDING)
        fires = np.logical_and(may_speak, level > self._threshold)
        if usage.trigger == "total":
            self._total = np.where(fires, 0.0, level)
        if usage.reply_gap:
            self._last = np.where(fires, time, self._last)
        return fires


def has_highlight_score(usage: Usage) -> bool:
    return "informative" in usage.heads or "relevance" in usage.heads
