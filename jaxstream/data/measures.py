"""What validation can measure on an example, and what training can learn from it."""

from collections.abc import Sequence

import numpy as np

from jaxstream.data.conversation import Conversation, Message

REPLIES = "replies"
"""A target beside the heads, which go by their names."""


def targets(examples: Sequence[Conversation]) -> list[str]:
    """The heads that have labels, and `REPLIES` if there are any."""
    heads = sorted({head for example in examples for head in example.labels})
    return heads + [REPLIES] * any(teaches(example, REPLIES) for example in examples)


def teaches(example: Conversation, target: str) -> bool:
    """Whether the example has a positive: a label above 0, or a reply to learn."""
    if target == REPLIES:
        return any(isinstance(turn, Message) and turn.role == "assistant" and turn.learn for turn in example.turns)
    return target in example.labels and bool((example.labels[target] > 0).any())


def measures(example: Conversation, target: str) -> bool:
    """Average precision is taken within an example, so a head needs positive and negative frames in one."""
    if not teaches(example, target):
        return False
    return target == REPLIES or bool(np.nanmin(example.labels[target]) < np.nanmax(example.labels[target]))


def unmeasured(examples: Sequence[Conversation], wanted: Sequence[str]) -> list[str]:
    return [target for target in wanted if not any(measures(example, target) for example in examples)]
