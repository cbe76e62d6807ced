"""From the heads' scores to highlights and replies. Watching, scoring and calibration share these."""

from collections.abc import Mapping

import numpy as np

from jaxstream.config import Usage

Values = float | np.ndarray


def highlight_score(
    scores: Mapping[str, Values], alpha: Values, beta: Values, epsilon: Values, tau: Values
) -> np.ndarray:
    """A head that gives no score adds nothing. Weights of shape [settings, 1] give a row for each setting."""
    total = np.multiply(alpha, scores.get("informative", 0.0)) + beta * scores.get("relevance", 0.0)
    if "uncertainty" in scores:
        total = total - epsilon * np.maximum(scores["uncertainty"] - tau, 0)
    return np.asarray(total)


def smooth(values: np.ndarray, width: int) -> np.ndarray:
    """The mean of frames `i - width` to `i + width` along the last axis, cut at the ends."""
    frames = values.shape[-1]
    if not width or not frames:
        return values
    # Shifted sums, not a running total: its rounding would break ties between equal frames.
    total, count = np.zeros(values.shape), np.zeros(frames)
    reach = min(width, frames - 1)
    for shift in range(-reach, reach + 1):
        start, stop = max(-shift, 0), frames - max(shift, 0)
        total[..., start:stop] += values[..., start + shift : stop + shift]
        count[start:stop] += 1
    return total / count


def highlights(scores: Mapping[str, np.ndarray], usage: Usage) -> np.ndarray:
    """The smoothed highlight score of each frame."""
    return smooth(highlight_score(scores, usage.alpha, usage.beta, usage.epsilon, usage.tau), usage.smoothing)


def trigger_step(total: Values, signal: Values, trigger: str, threshold: Values) -> tuple[np.ndarray, np.ndarray]:
    """Whether a frame calls for a reply, and the running total after it. `signal` is the heads' sum."""
    level = np.add(total, signal) if trigger == "total" else np.asarray(signal)
    fires = level > threshold
    return fires, np.where(fires, 0.0, level)


def reply_frames(signal: np.ndarray, trigger: str, threshold: Values) -> np.ndarray:
    """Marks the frames that call for a reply. Thresholds of shape [settings] give a row for each."""
    fires = np.zeros((*np.shape(threshold), len(signal)), bool)
    total = np.zeros(np.shape(threshold))
    for frame, value in enumerate(signal):
        fires[..., frame], total = trigger_step(total, value, trigger, threshold)
    return fires
