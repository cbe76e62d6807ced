"""The stretches and the peaks of a video that its highlight scores pick."""

import numpy as np

from jaxstream.config import Usage

SHOT_SECONDS = 2
"""A reel's shortest stretch, but for the one that fills it up. Briefer cuts cannot be followed."""


def has_highlight_score(usage: Usage) -> bool:
    return "informative" in usage.heads or "relevance" in usage.heads


def best_spans(scores: np.ndarray, fps: float, seconds: float) -> list[tuple[float, float]]:
    """The best stretches in order of time, `seconds` in all or else the whole video."""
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
        share = float(taken[frame])
        start = frame + 1 - share if taken[frame + 1 : frame + 2].any() else frame
        spans.append((spans.pop()[0] if spans and spans[-1][1] >= start - 1e-9 else start, start + share))
    return [(start / fps, end / fps) for start, end in spans]


def peaks(times: np.ndarray, scores: np.ndarray, count: int) -> list[int]:
    """The best frames, best first, each the highest within a shot's length on both sides."""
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
