"""Decides when a reply is triggered. Watching, scoring and calibration all go by this."""

from collections.abc import Mapping

import numpy as np

from jaxstream.config import Usage
from jaxstream.inference.moments import Values

TIME_ROUNDING = 1e-9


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
