"""What only format 1 needs, which is the format of release 0.1.0.

It has no window, and gives Aha's score weights to every model. It has an older fingerprint, and no checksums.
"""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.config import AHA_SCORE, DEFAULT_WINDOW, Usage
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.spec import ModelSpec
from jaxstream.weights.formats import STATE, Damaged
from jaxstream.weights.tensors import LazyTensor, Tensors

PROBES = "videos.json"

_FRAMES_WITHOUT_LOG = 16
"""Too short a window loses some context, where too long a one gives wrong scores."""
_LARGE_GROUP = 32
_TURN_TOKENS = 4
"""The fewest that any tokenizer needs to close one turn and open the next."""


def published_usage(usage: Usage) -> Usage:
    """Upgrades weights that were not trained here. Of the published adapters, only Aha's has an uncertainty head."""
    return usage if "uncertainty" in usage.heads else _without_ahas_score(usage)


def trained_usage(usage: Usage, spec: ModelSpec, folder: Path, group: int | None = None) -> Usage:
    """Estimates the window from the files in `folder`, on the short side. `group` is GRPO's, if it is known."""
    if not (spec.tower and usage.heads):
        return _without_ahas_score(usage)
    state = _optional(folder / STATE)
    steps = [entry for entry in state.get("log_history", ()) if entry.get("frames")]
    frames, spoken = _FRAMES_WITHOUT_LOG, 0.0
    if steps:
        counts, shortest = [int(step["frames"]) for step in steps], _frames_of_shortest_data_set(folder, usage.fps)
        rollouts = (group or _likely_group(counts)) if "reward" in steps[0] else 1
        means = np.array(counts) / (rollouts * state.get("train_batch_size", math.inf))
        # One head may have learned from shorter examples than another. An export knows no data sets, but the steps
        # with the fewest frames hold mostly those examples.
        estimate = min(np.quantile(means, 0.9), shortest) if shortest else np.quantile(means, 0.05)
        frames = math.ceil(estimate) or frames
        replies = [(step.get("replies") or 0) * ((step.get("reply_tokens") or 0) + 2 * _TURN_TOKENS) for step in steps]
        spoken = float(np.quantile(replies, 0.9))
    between_frames = _TURN_TOKENS if usage.layout == "per-frame" else 0
    silent = frames * spec.geometry.tokens + (frames - 1) * between_frames
    rewarded = usage.keep_replies and "relevance" in usage.heads  # No supervised run stored both.
    update = {
        "window": min(silent + int(spoken), DEFAULT_WINDOW),
        "silent_heads": tuple(head for head in usage.heads if rewarded and head != "informative"),
        "silent_window": min(silent, DEFAULT_WINDOW),
    }
    return _without_ahas_score(usage.replace(**update))


def _optional(path: Path) -> dict[str, Any]:
    """The weights are of use without a file that is gone or damaged."""
    try:
        return read_object(path)
    except UserError:
        return {}


def _frames_of_shortest_data_set(folder: Path, fps: float) -> int | None:
    """Gives the 90th percentile of its videos' frames. A probe starts with its duration as a fraction."""
    sets = _optional(folder / PROBES).get("train", {}).values()
    seconds = [[x[0] / x[1] for x in probes.values() if isinstance(x, list)] for probes in sets]
    return min((math.ceil(np.quantile(some, 0.9) * fps) for some in seconds if some), default=None)


def _likely_group(counts: Sequence[int]) -> int:
    """Every rollout of an example has all its frames, so the group divides each step's count."""
    return math.gcd(*counts) if len(set(counts)) > 1 else _LARGE_GROUP


def _without_ahas_score(usage: Usage) -> Usage:
    """Any other weights came from a calibration, and stay."""
    return usage.with_plain_score() if usage.model_dump(include=set(AHA_SCORE)) == AHA_SCORE else usage


def fingerprint(tensors: Tensors) -> str:
    """Has no prefix, and reads the first values of each tensor's first layer, under our names of that time."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        corner = tensor.read((0,) * (len(tensor.shape) - 1) + (slice(256),))
        digest.update(f"{name}{tensor.shape}".encode() + corner.astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def checked_finite(tensor: LazyTensor, name: str, folder: Path) -> LazyTensor:
    """Without checksums, values that are not finite are the only damage that a read can notice."""

    def check(array: np.ndarray) -> np.ndarray:
        if not np.isfinite(array).all():
            raise Damaged(f"{folder} is damaged: {name} holds values that are not finite")
        return array

    return tensor.map(check)
