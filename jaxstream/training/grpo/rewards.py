"""What a rollout earns. A reward is a function from a `Rollout` to a number."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxstream.config import GrpoSettings, load_function
from jaxstream.data.example import Message
from jaxstream.demo import countdown
from jaxstream.errors import UserError, suggestion


@dataclass(frozen=True)
class Rollout:
    dataset: str
    id: str
    prompt: str
    """The user's messages, one to a line."""
    replies: tuple[Message, ...]
    """The time of each is that of the frame before it."""
    answers: tuple[Message, ...]
    """These are the replies in the data. Each is wanted from its `start` to its `end`."""

    @property
    def text(self) -> str:
        return "\n".join(reply.text for reply in self.replies)


def _covers(answer: Message, reply: Message) -> bool:
    return answer.start <= reply.start <= answer.end


def _word_f1(first: str, second: str) -> float:
    a, b = (Counter(re.findall(r"\w+", text.lower())) for text in (first, second))
    return 2 * (a & b).total() / max(1, a.total() + b.total())


def timely(rollout: Rollout) -> float:
    """Each answer pays for its best reply: more for being right, and half as much at its span's end as at its start."""

    def worth(reply: Message, answer: Message) -> float:
        lateness = (reply.start - answer.start) / (answer.end - answer.start or 1)
        return max(0, 2 * _word_f1(reply.text, answer.text) - 1) * (1 - lateness / 2)

    best = (
        max((worth(r, answer) for r in rollout.replies if _covers(answer, r)), default=0) for answer in rollout.answers
    )
    return sum(best) / max(1, len(rollout.answers))


def stray(rollout: Rollout) -> float:
    """Each reply outside every span costs 1, divided by the number of answers."""
    outside = [reply for reply in rollout.replies if not any(_covers(answer, reply) for answer in rollout.answers)]
    return -len(outside) / max(1, len(rollout.answers))


def repeats(rollout: Rollout) -> float:
    """A reply costs as a stray one does if it repeats the one before, or comes in spans that are all answered."""
    answered: set[Message] = set()
    count, last = 0, None
    for reply in rollout.replies:
        spans = [answer for answer in rollout.answers if _covers(answer, reply)]
        fresh = [answer for answer in spans if answer not in answered]
        count += reply.text == last or bool(spans and not fresh)
        answered.update(fresh[:1])
        last = reply.text
    return -count / max(1, len(rollout.answers))


_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_FORM = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)


def form(rollout: Rollout) -> float:
    """`<think>…</think><answer>…</answer>` earns 1. Each tag used once earns ⅛, to give a weak model a start."""
    once = sum(rollout.text.count(tag) == 1 for tag in _TAGS)
    return 1.0 if once == len(_TAGS) and _FORM.fullmatch(rollout.text) else once / 8


def equation(rollout: Rollout) -> float:
    """The last `<answer>` earns 1 if it has the numbers and the value of the data's solution."""
    _, opened, rest = rollout.text.rpartition("<answer>")
    given, closed, _ = rest.partition("</answer>")
    found = countdown.parse(given) if opened and closed else None
    return float(found is not None and any(found == countdown.parse(answer.text) for answer in rollout.answers))


def reply_f1(rollout: Rollout) -> float:
    """A hit is a reply in an answer's span with a word F1 of 0.8 or more. Each reply and answer has one at most."""
    waiting = list(rollout.answers)
    for reply in rollout.replies:
        if hit := next((a for a in waiting if _covers(a, reply) and _word_f1(reply.text, a.text) >= 0.8), None):
            waiting.remove(hit)
    both = len(rollout.replies) + len(rollout.answers)
    return 2 * (len(rollout.answers) - len(waiting)) / both if both else 1.0


REWARDS: dict[str, Callable[[Rollout], float]] = {
    reward.__name__: reward for reward in (timely, stray, repeats, form, equation)
}


class Rewards:
    def __init__(self, settings: GrpoSettings) -> None:
        own = {name: load_function(path, f"grpo.functions.{name}") for name, path in settings.functions.items()}
        self._functions = REWARDS | own
        weights = dict.fromkeys(own, 1.0) | settings.rewards
        for name in weights:
            if name not in self._functions:
                raise UserError(f"grpo.rewards.{name}: there is no such reward; {suggestion(name, self._functions)}")
        self.weights = {name: weight for name, weight in weights.items() if weight}
        if not self.weights:
            raise UserError(f"grpo.rewards gives no reward a weight; choose from {', '.join(self._functions)}")

    def __call__(self, rollout: Rollout) -> dict[str, float]:
        """Gives each reward unweighted, as `reward_NAME`, and their weighted sum as `reward`."""
        earned = {name: self._one(name, rollout) for name in self.weights}
        total = sum(self.weights[name] * value for name, value in earned.items())
        return {"reward": total} | {f"reward_{name}": value for name, value in earned.items()}

    def _one(self, name: str, rollout: Rollout) -> float:
        try:
            value = float(self._functions[name](rollout))
            if math.isfinite(value):
                return value
            problem = f"returned {value}"
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
        shown = reprlib.Repr()
        shown.maxstring = 500
        replies = [(reply.time, reply.text) for reply in rollout.replies]
        raise UserError(
            f"reward {name} {problem}\n  example: {rollout.dataset} {rollout.id}\n"
            f"  prompt: {shown.repr(rollout.prompt)}\n  replies: {shown.repr(replies)}"
        )


def advantages(rewards: Sequence[float]) -> np.ndarray:
    """Standardises a group's rewards by their mean and their spread. Equal rewards give exactly 0."""
    values = np.array(rewards, float)
    return (values - values.mean()) / (values.std(ddof=1) + 1e-4) if np.ptp(values) else np.zeros(len(values))
