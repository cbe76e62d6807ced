"""The highlight score, and the stretches that scores pick: moments that match, a reel's cuts, and peaks."""

from collections.abc import Mapping
from typing import NamedTuple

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


def has_highlight_score(usage: Usage) -> bool:
    return "informative" in usage.heads or "relevance" in usage.heads


SHOT_SECONDS = 2
"""Only the stretch that fills a reel up may be shorter than this, since briefer cuts cannot be followed."""


class Moment(NamedTuple):
    """A stretch of a video, in seconds, with the mean score of its frames."""

    start: float
    end: float
    score: float


def find_moments(times: np.ndarray, probabilities: np.ndarray, fps: float) -> list[Moment]:
    """Gives each run of frames that are more likely to match than not, best first. A frame lasts 1 / fps."""
    runs = np.flatnonzero(np.diff(probabilities > 0.5, prepend=False, append=False)).reshape(-1, 2)
    moments = [
        Moment(float(times[first]), float(times[stop - 1] + 1 / fps), float(probabilities[first:stop].mean()))
        for first, stop in runs
    ]
    return sorted(moments, key=lambda moment: -moment.score)


def best_spans(scores: np.ndarray, fps: float, seconds: float) -> list[tuple[float, float]]:
    """Gives the best stretches in order of time, which make `seconds` in all or else the whole video."""
    left = min(seconds * fps, len(scores))
    shot = max(1, min(round(SHOT_SECONDS * fps), int(left)))
    taken = np.zeros(len(scores))
    for first in np.argsort(-np.convolve(scores, np.ones(shot), "valid"), kind="stable"):
        # A shot that overlaps a chosen one adds only its other frames, and so lengthens that stretch.
        for frame in np.flatnonzero(taken[first : first + shot] == 0) + first:
            taken[frame] = min(1, left)
            left -= taken[frame]
        if left <= 0:
            break
    spans: list[tuple[float, float]] = []
    for frame in np.flatnonzero(taken).tolist():
        fraction = float(taken[frame])
        start = frame + 1 - fraction if taken[frame + 1 : frame + 2].any() else frame
        spans.append((spans.pop()[0] if spans and spans[-1][1] >= start - 1e-9 else start, start + fraction))
    return [(start / fps, end / fps) for start, end in spans]


def peaks(times: np.ndarray, scores: np.ndarray, count: int) -> list[int]:
    """Gives the best frames, best first. Each is the highest within a shot's length on both sides."""
    found: list[int] = []
    outshone = np.zeros(len(times), bool)
    for frame in np.argsort(-scores, kind="stable").tolist():
        if not outshone[frame]:
            found.append(frame)
        if len(found) == count:
            break
        first, stop = np.searchsorted(times, [times[frame] - SHOT_SECONDS, times[frame] + SHOT_SECONDS])
        outshone[first : stop + 1] = True
    return found
