"""Brings the usage in a run's `model.json` or a model's `jaxstream.json` from format 1 to the current one.

Format 1 has no window, and gives Aha's score weights to every model.
"""

import math
from pathlib import Path

import numpy as np

from jaxstream.config import AHA_SCORE, DEFAULT_WINDOW, Grpo, Usage
from jaxstream.files import read_object
from jaxstream.model.spec import ModelSpec

STATE = "trainer_state.json"

_FRAMES_WITHOUT_LOG = 16
"""Too short a window loses some context, where too long a one gives wrong scores."""
_TURN_TOKENS = 4
"""The fewest that any tokenizer needs to close one turn and open the next."""


def published_usage(usage: Usage) -> Usage:
    """For weights that were not trained here. Of the published adapters, only Aha's has an uncertainty head."""
    return usage if "uncertainty" in usage.heads else _without_ahas_score(usage)


def trained_usage(usage: Usage, spec: ModelSpec, folder: Path, group: int = Grpo().group) -> Usage:
    """Takes the window from the training log in `folder`. Under GRPO the log counts `group` rollouts an example."""
    if not (spec.tower and usage.heads):
        return _without_ahas_score(usage)
    state = read_object(folder / STATE) if (folder / STATE).exists() else {}
    steps = [entry for entry in state.get("log_history", ()) if entry.get("frames")]
    frames, spoken = _FRAMES_WITHOUT_LOG, 0.0
    if steps:
        # A step's mean is never more than its longest example, so the window errs on the short side.
        rows = state.get("train_batch_size", math.inf) * (group if "reward" in steps[0] else 1)
        frames = math.ceil(np.quantile([step["frames"] / rows for step in steps], 0.9)) or frames
        replies = [(step.get("replies") or 0) * ((step.get("reply_tokens") or 0) + 2 * _TURN_TOKENS) for step in steps]
        spoken = float(np.quantile(replies, 0.9))
    silent = frames * spec.tokens_per_frame + (frames - 1) * _TURN_TOKENS * (usage.layout == "per-frame")
    rewarded = usage.keep_replies and "relevance" in usage.heads  # no supervised run stored both
    update = {
        "window": min(silent + int(spoken), DEFAULT_WINDOW),
        "silent_heads": tuple(head for head in usage.heads if rewarded and head != "informative"),
        "silent_window": min(silent, DEFAULT_WINDOW),
    }
    return _without_ahas_score(usage.model_copy(update=update))


def _without_ahas_score(usage: Usage) -> Usage:
    """Any other weights came from a calibration, and stay."""
    return usage.with_plain_score() if usage.model_dump(include=set(AHA_SCORE)) == AHA_SCORE else usage
