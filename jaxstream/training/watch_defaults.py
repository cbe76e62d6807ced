"""How a run's model is to watch a stream by default: as it was trained to."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxstream.config import DEFAULT_WINDOW, Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.example import Example, StreamTurn
from jaxstream.training.job import Job

_MEASURED_EXAMPLES = 500
_COVERED_FRACTION = 0.9
"""The window holds this fraction of a head's examples whole. A few longer ones do not train it for their length."""


def usage_of(job: Job, trained_heads: set[str]) -> Usage:
    """The model watches as most of its training frames were laid out, and speaks no more often than its data."""
    start, rates, layouts, gaps = job.source.usage, Counter[float](), Counter[str](), []
    for example in job.corpus.train:
        fps, frame, replies = float(example.clip.fps) if example.clip else 0, 0, []
        for turn in example.turns if fps else ():
            if isinstance(turn, StreamTurn):
                frame += turn.frames
                rates[fps] += turn.frames
                layouts["per-frame" if turn.per_frame else "shared"] += turn.frames
            elif turn.role == "assistant":
                replies.append(frame / fps)
        gaps += [later - earlier for earlier, later in itertools.pairwise(replies)]
    heads = tuple(name for name, _ in job.source.spec.heads if name in {*trained_heads, *start.heads})
    rewarded = job.config.objective == "grpo"
    update: dict[str, Any] = {
        "system": job.template.system,
        "heads": heads,
        "trigger_heads": tuple(name for name in start.trigger_heads or ["informative"] if name in heads),
        # Relevance is never labelled after a reply, so a kept reply can be taken for a new query.
        "keep_replies": rewarded or "relevance" not in heads,
    }
    if instructions := job.config.prompts.instructions:
        update["instruction"] = instructions[0]
    if rates:
        update |= {"fps": rates.most_common(1)[0][0], "layout": layouts.most_common(1)[0][0]}
    if update["keep_replies"]:
        update["reply_gap"] = 0
    elif gaps:
        update["reply_gap"] = round(float(np.quantile(gaps, 0.05, method="lower")), 3)
    if rewarded:
        update |= {"trigger": "threshold", "trigger_heads": ("informative",) if rates else ()}
    has_silent_heads = rewarded and "relevance" in heads
    update["silent_heads"] = tuple(name for name in heads if has_silent_heads and name != "informative")

    # A head that this run does not train keeps the window that it had.
    windows = {name: start.silent_window if name in start.silent_heads else start.window for name in start.heads}
    windows |= _trained_windows(job, trained_heads)
    for key, is_silent in (("window", False), ("silent_window", True)):
        own = (tokens for name, tokens in windows.items() if (name in update["silent_heads"]) == is_silent)
        update[key] = min([DEFAULT_WINDOW, *own])
    return start.model_copy(update=update).uncalibrated()


def _trained_windows(job: Job, heads: Collection[str]) -> dict[str, int]:
    """A head with no labels of its own, such as uncertainty, learns from the examples of the others."""
    watched = [example for example in job.corpus.train if example.clip]
    labelled = {head: [example for example in watched if head in example.labels] for head in heads}
    windows = {head: _context_tokens(job.template, examples) for head, examples in labelled.items() if examples}
    return dict.fromkeys(heads, min(windows.values()) if windows else _context_tokens(job.template, watched)) | windows


def _context_tokens(template: ChatTemplate, examples: Sequence[Example]) -> int:
    """Counts the tokens from the first frame to the last. What comes before them is the sink."""
    some = examples[:: max(1, len(examples) // _MEASURED_EXAMPLES)]
    ends = (template.encode(example).frame_ends for example in some)
    lengths = [int(end[-1] - end[0]) + len(template.frame) for end in ends if len(end)]
    return int(np.quantile(lengths, _COVERED_FRACTION, method="higher")) if lengths else DEFAULT_WINDOW
