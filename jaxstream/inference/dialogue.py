"""One conversation with a stream, on the host: what it reads next, and the reply that it owes."""

import bisect
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxstream.config import DEFAULT_WINDOW, Usage
from jaxstream.data.chat_template import After, ChatTemplate
from jaxstream.data.example import Message
from jaxstream.data.geometry import Size
from jaxstream.errors import UserError, option
from jaxstream.inference.clock import Clock
from jaxstream.inference.moments import has_highlight_score, highlight_score
from jaxstream.inference.settings import WatchSettings
from jaxstream.inference.trigger import TIME_ROUNDING, Trigger


class Completion(NamedTuple):
    """A reply as it was decoded."""

    text: str
    tokens: tuple[int, ...]
    """These end with a stop token, unless the reply was cut at its longest."""
    log_probabilities: tuple[float, ...]


@dataclass
class FrameResult:
    """What one dialogue made of one frame. The answer to a text-only prompt has no scores."""

    time: float
    scores: dict[str, float] = field(default_factory=dict)
    """This holds the score of each trained head, and the highlight `score`."""
    reply: Completion | None = None

    def record(self) -> dict[str, Any]:
        """Gives the line that `watch` writes."""
        return {"time": self.time, **self.scores} | ({"reply": self.reply.text} if self.reply else {})


class EncodedFrame(NamedTuple):
    time: float
    features: Any
    size: Size
    """The tower saw the frame at this size."""


class Chunk(NamedTuple):
    """The tokens that a dialogue would read in one prefill."""

    ids: Sequence[int] = ()
    features: Sequence[Any] = ()
    frame_ends: Sequence[int] = ()


class Dialogue:
    """A message enters before the first frame at or after its time."""

    def __init__(self, template: ChatTemplate, usage: Usage, settings: WatchSettings, messages: Iterable[Message]):
        self._template, self._usage, self._settings = template, usage, settings
        self.trigger: Callable[[float, Mapping[str, float]], object] = Trigger(usage)
        self.frames: deque[EncodedFrame] = deque()
        """These are still to be read."""
        self.sink, self.clock = 0, Clock.start(0, usage.window)
        """The clock counts the tokens in the KV cache, of which the first `sink` stay for good."""
        self.spoken: set[int] = set()
        self.temperature, self.key = 0.0, np.zeros(2, np.uint32)
        """An engine that samples draws the next reply with these."""
        self.error: UserError | None = None
        """With an error, the dialogue has stopped for good."""
        self._text = [] if usage.layout == "published" else list(template.system_turn)
        self._after: After = "turn" if usage.layout == "published" else template.after_system
        self._messages: list[tuple[float, list[int]]] = []
        self._started = False
        self._replying: FrameResult | None = None
        self.twin = Dialogue(template, usage.silent(), settings, ()) if usage.silent_heads else None
        """For heads that need a context without replies, it reads the same frames and messages, and never speaks."""
        self.twin_scores: deque[dict[str, float]] = deque()
        """The twin's scores for the first of `frames`."""
        for message in messages:
            self.say(message)
        self._check_fits(self.opening_length(), is_opening=True)

    @property
    def length(self) -> int:
        return self.clock.length

    def opening_length(self) -> int:
        """Counts the most tokens that come before a first frame at time 0."""
        template = self._template
        markup = template.system_turn + template.before_frame("turn", per_frame=False)
        return len(markup) + sum(len(template.separator("turn") + ids) for time, ids in self._messages if time <= 0)

    def say(self, message: Message) -> None:
        try:
            message.text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"character {error.start} of the query is not valid text") from None
        time, ids = message.time or 0, self._template.message(message, "start")
        self._check_fits(len(self._template.separator("turn") + ids), is_opening=time <= 0 and not self._started)
        if self.twin:
            self.twin.say(message)
        bisect.insort(self._messages, (time, ids), key=lambda waiting: waiting[0])

    def ask(self) -> None:
        """Has all messages answered now, with no frame, as a text-only prompt."""
        self._admit_messages(math.inf)
        self._start()
        self._replying = FrameResult(0.0)

    def _check_fits(self, tokens: int, is_opening: bool) -> None:
        """What comes before the first frame goes into the sink, which a short window does not limit."""
        memory, window = self._settings.memory, self._usage.window
        room = max(window, DEFAULT_WINDOW) if is_opening and memory == "sink" else window
        if memory != "unbounded" and tokens > room:
            raise UserError(
                f"the {'query' if is_opening else 'message'} takes {tokens:,} tokens, and the KV cache holds {room:,}; "
                f"shorten it or raise {option('window')}"
            )

    def _is_message_due(self, time: float) -> bool:
        return bool(self._messages) and self._messages[0][0] <= time + TIME_ROUNDING

    def _admit_messages(self, time: float) -> None:
        while self._is_message_due(time):
            self._text += self._template.separator(self._after) + self._messages.pop(0)[1]
            self._after = "turn"

    def _start(self) -> None:
        if not self._started and self._settings.memory == "sink":
            self.sink = len(self._text)
            self.clock = Clock.start(self.sink, self._usage.window)
        self._started = True

    @property
    def is_busy(self) -> bool:
        return bool(self.frames or self._replying) and not self.error

    def next_chunk(self, room: int, most_frames: int) -> Chunk:
        """Offers the waiting text, and then whole frames up to the next message. Only `accept` uses them up."""
        if self._replying or not self.is_busy:
            return Chunk(self._text[:room] if self._replying else ())
        template, per_frame = self._template, self._usage.layout == "per-frame"
        self._admit_messages(self.frames[0].time)
        if self._after != "stream_header":
            self._text += template.before_frame(self._after, per_frame)
            if not self._started and self._usage.layout == "published" and self._usage.system:
                self._text += template.system_turn  # The papers' evaluation puts it inside the first stream turn.
            self._start()
            self._text += template.stamp(self.frames[0].time)
            self._after = "stream_header"
        ids, features, ends = self._text[:room], [], []
        for number in range(min(most_frames, len(self.frames))):
            time, feature, size = self.frames[number]
            frame = (
                template.before_frame("frame", per_frame) + template.stamp(time) if number else []
            ) + template.frame(size)
            if self._is_message_due(time) or len(ids) + len(frame) > room:
                break
            ids += frame
            features.append(feature)
            ends.append(len(ids) - 1)
        return Chunk(ids, features, ends)

    def accept(self, chunk: Chunk, head_scores: Iterable[dict[str, float]]) -> list[FrameResult]:
        """Keeps what was read up to the first frame that triggers a reply. `finish` gives that frame's result."""
        usage, results, kept = self._usage, [], len(chunk.ids)
        for end, scores in zip(chunk.frame_ends, head_scores, strict=False):
            time = self.frames.popleft().time
            if self.twin:
                twins = self.twin_scores.popleft()
                scores |= {head: twins[head] for head in usage.silent_heads}
            if not all(map(math.isfinite, scores.values())):
                self.error = UserError(f"the model's scores at {time:.1f} s are not finite: {scores}")
                break
            if has_highlight_score(usage):
                scores["score"] = float(highlight_score(scores, usage.alpha, usage.beta, usage.epsilon, usage.tau))
            self._after = "frame"
            if self.trigger(time, scores):
                self._replying, kept = FrameResult(time, scores), end + 1
                break
            results.append(FrameResult(time, scores))
        self.clock = self.clock.after(chunk.ids[:kept], self._template.geometry)
        del self._text[:kept]
        return results

    def prompt(self, room: int) -> list[int]:
        """Gives the tokens that open the reply. There are none if no reply is due, or if other text must come first."""
        if not self._replying:
            return []
        ids = self._text + self._template.before_reply(self._after)
        return ids if len(ids) <= room else []

    def finish(self, prompt: Sequence[int], tokens: list[int], log_probabilities: list[float]) -> FrameResult:
        result, self._replying = self._replying, None
        assert result is not None
        body = tokens[:-1] if tokens[-1] in self._template.stops else tokens
        result.reply = Completion(self._template.reply_text(body), tuple(tokens), tuple(log_probabilities))
        self.spoken.update(body)
        if self._usage.keep_replies:
            self.clock = self.clock.after([*prompt, *tokens[:-1]], self._template.geometry)
            self._text = [*body, self._template.end][len(tokens) - 1 :]
            self._after = "turn"
        return result
