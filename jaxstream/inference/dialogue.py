"""One conversation with a stream, on the host: what it reads next, in which layout, and when it speaks."""

import bisect
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxstream.config import DEFAULT_WINDOW, Usage
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.errors import UserError
from jaxstream.inference.moments import has_highlight_score
from jaxstream.inference.policy import TIME_ROUNDING, Trigger, highlight_score
from jaxstream.inference.settings import WatchSettings

TimedText = tuple[float, str] | tuple[float, str, str]
"""A message's seconds and text, and its role if that is not the user's."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: tuple[int, ...]
    """With the token that stopped it, unless the reply was cut at its longest."""
    log_probabilities: tuple[float, ...]


@dataclass
class FrameResult:
    """What one dialogue made of one frame. The answer to a text-only prompt has no scores."""

    time: float
    scores: dict[str, float] = field(default_factory=dict)
    """Each trained head's, and the highlight `score`."""
    reply: Reply | None = None

    def record(self) -> dict[str, Any]:
        return {"time": self.time, **self.scores} | ({"reply": self.reply.text} if self.reply else {})


class Offer(NamedTuple):
    """The tokens that a dialogue would read in one step."""

    ids: Sequence[int] = ()
    features: Sequence[Any] = ()
    frame_ends: Sequence[int] = ()


class Dialogue:
    """A user's message, (seconds, text), enters before the first frame at or after its time."""

    def __init__(
        self, encoder: ChatTemplate, usage: Usage, settings: WatchSettings, messages: Iterable[TimedText]
    ) -> None:
        self._encoder, self._usage, self._settings = encoder, usage, settings
        self.trigger: Callable[[float, Mapping[str, float]], object] = Trigger(usage)
        self.frames: deque[tuple[float, Any]] = deque()
        """The time and features of each frame that is still to be read."""
        self.length = self.sink = 0
        """Tokens in the cache, and how many of them stay there."""
        self.spoken: set[int] = set()
        self.error: UserError | None = None
        """Why it has stopped for good."""
        self._text = [] if usage.layout == "published" else encoder.system_turn()
        self._messages: list[tuple[float, list[int]]] = []
        self._started = self._in_stream = self._after_frame = False
        self._replying: FrameResult | None = None
        self.twin = Dialogue(encoder, usage.silent(), settings, ()) if usage.silent_heads else None
        """It reads the same frames and messages, and never speaks."""
        self.lent: deque[dict[str, float]] = deque()
        """The twin's scores for the first of `frames`."""
        for time, text, *role in messages:
            self.say(text, time, *role)
        self._check_fits(self.opening_length(), is_opening=True)

    def opening_length(self) -> int:
        """The tokens before a first frame at time 0."""
        opening = self._encoder.system_turn() + self._encoder.open_turn("stream")
        return len(opening) + sum(len(ids) for time, ids in self._messages if time <= 0)

    def say(self, text: str, time: float = -math.inf, role: str = "user") -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"character {error.start} of the query is not valid text") from None
        ids = self._encoder.message(role, text)
        self._check_fits(len(ids), is_opening=time <= 0 and not self._started)
        if self.twin:
            self.twin.say(text, time, role)
        bisect.insort(self._messages, (time, ids), key=lambda message: message[0])

    def ask(self) -> None:
        """Has all messages answered now, with no frame: a text-only prompt."""
        self._admit(math.inf)
        self._start()
        self._replying = FrameResult(0.0)

    def _check_fits(self, tokens: int, is_opening: bool) -> None:
        """What comes before the first frame goes into the sink, which a short window does not limit."""
        memory, window = self._settings.memory, self._usage.window
        room = max(window, DEFAULT_WINDOW) if is_opening and memory == "sink" else window
        if memory != "unbounded" and tokens > room:
            raise UserError(
                f"the {'query' if is_opening else 'message'} takes {tokens:,} tokens, and the cache holds {room:,}; "
                "shorten it or raise --window"
            )

    def _is_due(self, time: float) -> bool:
        return bool(self._messages) and self._messages[0][0] <= time + TIME_ROUNDING

    def _admit(self, time: float) -> None:
        while self._is_due(time):
            self._text += self._closing() + self._messages.pop(0)[1]
            self._in_stream = self._after_frame = False

    def _start(self) -> None:
        if not self._started and self._settings.memory == "sink":
            self.sink = len(self._text)
        self._started = True

    def _open_stream(self) -> None:
        if not self._in_stream:
            self._text += self._encoder.open_turn("stream")
            if not self._started and self._usage.layout == "published" and self._usage.system:
                self._text += self._encoder.system_turn()
        self._in_stream = True

    def _closing(self) -> list[int]:
        return self._encoder.close_turn() if self._in_stream else []

    @property
    def is_busy(self) -> bool:
        return bool(self.frames or self._replying) and not self.error

    def offer(self, room: int, most_frames: int) -> Offer:
        """Waiting text, then whole frames up to the next message. They are used up only by `accept`."""
        if self._replying or not self.is_busy:
            return Offer(self._text[:room] if self._replying else ())
        self._admit(self.frames[0][0])
        self._open_stream()
        self._start()
        ids, features, ends = self._text[:room], [], []
        between = between_frames(self._encoder, self._usage)
        for number in range(min(most_frames, len(self.frames))):
            time, feature = self.frames[number]
            frame = (between if number or self._after_frame else []) + self._encoder.frames(1)
            if self._is_due(time) or len(ids) + len(frame) > room:
                break
            ids += frame
            features.append(feature)
            ends.append(len(ids) - 1)
        return Offer(ids, features, ends)

    def accept(self, offer: Offer, head_scores: Iterable[dict[str, float]]) -> list[FrameResult]:
        """Keeps what was read up to the first frame that calls for a reply, whose moment `finish` gives."""
        usage, moments, kept = self._usage, [], len(offer.ids)
        for end, scores in zip(offer.frame_ends, head_scores, strict=False):
            time = self.frames.popleft()[0]
            if self.twin:
                lent = self.lent.popleft()
                scores |= {head: lent[head] for head in usage.silent_heads}
            if not all(map(math.isfinite, scores.values())):
                self.error = UserError(f"the model's scores at {time:.1f} s are not finite: {scores}")
                break
            if has_highlight_score(usage):
                scores["score"] = float(highlight_score(scores, usage.alpha, usage.beta, usage.epsilon, usage.tau))
            moment = FrameResult(time, scores)
            self._after_frame = True
            if self.trigger(time, scores):
                self._replying, kept = moment, end + 1
                break
            moments.append(moment)
        self.length += kept
        del self._text[:kept]
        return moments

    def prompt(self, room: int) -> list[int]:
        """What opens the reply that is due. Empty if none is, or if earlier text must be read first."""
        if not self._replying:
            return []
        ids = self._text + self._closing() + self._encoder.open_turn("assistant")
        return ids if len(ids) <= room else []

    def finish(self, prompt: Sequence[int], tokens: list[int], log_probabilities: list[float]) -> FrameResult:
        moment, self._replying = self._replying, None
        assert moment is not None
        closing = self._encoder.close_turn()
        body = tokens[:-1] if tokens[-1] in self._encoder.tokenizer.stops else tokens
        moment.reply = Reply(self._encoder.tokenizer.decode(body), tuple(tokens), tuple(log_probabilities))
        self.spoken.update(body)
        if self._usage.keep_replies:
            self.length += len(prompt) + len(tokens) - 1
            self._text = (body + closing)[len(tokens) - 1 :]
            self._in_stream = self._after_frame = False
        return moment


def between_frames(encoder: ChatTemplate, usage: Usage) -> list[int]:
    return encoder.close_turn() + encoder.open_turn("stream") if usage.layout == "per-frame" else []
