"""The one chat template, which turns a training example and a live stream alike into token ids, piece by piece.

Tokenising a whole text first splits it at the markers and the frame placeholders. So the ids here equal those of the
whole text as long as a role's header and its body are tokenised in one piece. The families' tokenizers split at the
other joints anyway: after the newline between two turns, and before a timestamp.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from jaxstream.config import SYSTEM_TEXT
from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.data.geometry import FrameGeometry, Size
from jaxstream.data.tokenizer import Tokenizer

PLACEHOLDER = "<image>"

After = Literal["start", "turn", "stream_header", "frame"]
"""What the tokens so far end with. It alone decides what must come before the next piece."""

_JINJA = r"""
{%- for message in messages %}
    {%- if not loop.first %}{{ between }}{% endif %}
    {{- start + header.replace('{role}', message['role']) }}
    {%- if message['content'] is string %}{{ message['content'] }}
    {%- else %}
        {%- for part in message['content'] %}
            {{- part['text'] if part['type'] == 'text' else '<' + part['type'] + '>' }}
        {%- endfor %}
    {%- endif %}
    {{- end }}
{%- endfor %}
{%- if add_generation_prompt %}{{ between + start + header.replace('{role}', 'assistant') }}{% endif %}"""

_SYSTEM_FIRST = """
{%- if messages[0]['role'] != 'system' %}
    {%- set messages = [{'role': 'system', 'content': [{'type': 'text', 'text': system}]}] + messages %}
{%- endif -%}
"""


class Encoded(NamedTuple):
    """An example as the model reads it. All three arrays are int32."""

    tokens: np.ndarray
    frame_ends: np.ndarray
    """The index of each frame's last token, which is its closing marker if it has one."""
    text_positions: np.ndarray
    """The indices whose next token is learned."""


class ChatTemplate:
    """A backbone subclasses this with its own markup. A marker is one special token, and the rest is plain text."""

    start_of_text: ClassVar[tuple[str, ...]] = ()
    start_of_turn: ClassVar[tuple[str, ...]] = ()
    end_of_turn: ClassVar[str]
    before_pixels: ClassVar[tuple[str, ...]] = ()
    after_pixels: ClassVar[tuple[str, ...]] = ()
    """Those five are markers. The last two wrap each frame's tokens."""
    header: ClassVar[str]
    """It has `{role}`, or `{Role}` for a capital letter. A space at its end is tokenised with the body."""
    between_turns: ClassVar[str] = "\n"
    timestamp: ClassVar[str] = ""
    """This comes before each frame, formatted with its `time` and its whole `minutes` and `seconds`."""
    stream_role: ClassVar[str] = "stream"
    """Frames go in turns of this role."""
    default_system: ClassVar[str] = SYSTEM_TEXT
    empty_system: ClassVar[str | None] = ""
    """This takes the place of an empty system text. With None, there is then no system turn."""

    def __init__(self, tokenizer: Tokenizer, system: str, geometry: FrameGeometry) -> None:
        self.tokenizer, self.system, self.geometry = tokenizer, system, geometry
        self.end = tokenizer.marker_id(self.end_of_turn)
        self.stops = tuple(dict.fromkeys([self.end, *tokenizer.stops]))
        """Any of these tokens ends a reply."""
        self._start, self._between = self._marker_ids(self.start_of_turn), tokenizer.encode(self.between_turns)
        self.frame_markers = self._marker_ids(self.before_pixels), self._marker_ids(self.after_pixels)
        shown = system or self.empty_system
        self.system_turn = self._marker_ids(self.start_of_text) + ([] if shown is None else self._turn("system", shown))
        """A conversation opens with these tokens."""
        self.after_system: After = "start" if shown is None else "turn"
        self._stream_header = self._start + tokenizer.encode(self.headed(self.stream_role))
        self._reply_header = self._start + tokenizer.encode(self.headed("assistant").removesuffix(" "))

    @classmethod
    def markers(cls) -> list[str]:
        wrapping = (*cls.before_pixels, *cls.after_pixels)
        return list(dict.fromkeys([*cls.start_of_text, *cls.start_of_turn, cls.end_of_turn, *wrapping]))

    def _marker_ids(self, markers: Sequence[str]) -> list[int]:
        return list(map(self.tokenizer.marker_id, markers))

    def headed(self, role: str, body: str = "") -> str:
        return self.header.format(role=role, Role=role.capitalize()) + body

    def _turn(self, role: str, body: str) -> list[int]:
        return [*self._start, *self.tokenizer.encode(self.headed(role, body)), self.end]

    # The pieces of a conversation. A live stream asks for them as it goes.

    def separator(self, after: After) -> list[int]:
        """Gives what comes before a new turn, which closes any open stream turn."""
        return [] if after == "start" else self._between[:] if after == "turn" else [self.end, *self._between]

    def message(self, message: Message, after: After = "turn") -> list[int]:
        return self.separator(after) + self._turn(message.role, message.text)

    def before_frame(self, after: After, per_frame: bool) -> list[int]:
        """Frames share a stream turn until a message comes, unless each is to have its own."""
        if after == "stream_header" or (after == "frame" and not per_frame):
            return []
        return self.separator(after) + self._stream_header

    def stamp(self, time: float) -> list[int]:
        return self.tokenizer.encode(self._stamp_text(time)) if self.timestamp else []

    def _stamp_text(self, time: float) -> str:
        return self.timestamp.format(time=time, minutes=int(time // 60), seconds=int(time % 60))

    def frame(self, size: Size) -> list[int]:
        """Gives a frame's tokens with their markers. Its `stamp` goes before them."""
        return self.frame_markers[0] + self.geometry.ids(size) + self.frame_markers[1]

    def frame_length(self, time: float = 0) -> int:
        """Counts the most tokens that a frame takes at this time, with its markers and its stamp."""
        return len(self.stamp(time)) + max(len(self.frame(size)) for size in self.geometry.sizes)

    def before_reply(self, after: After) -> list[int]:
        return self.separator(after) + self._reply_header

    def reply_text(self, ids: Sequence[int]) -> str:
        text = self.tokenizer.decode(ids)
        return text.removeprefix(" ") if self.header.endswith(" ") else text

    @property
    def tokens_around_reply(self) -> int:
        """How many tokens a reply between two frames adds to its own."""
        return len(self.before_reply("frame")) + 1 + len(self.before_frame("turn", per_frame=False))

    # Whole examples, made of those pieces.

    def size_of(self, clip: Clip | None) -> Size:
        return self.geometry.size_for(clip.aspect if clip else 1)

    def encode(self, example: Example) -> Encoded:
        ids, after, learned, frame_ends = list(self.system_turn), self.after_system, list[int](), list[int]()
        clip, frame = example.clip, self.frame(self.size_of(example.clip))
        for turn in example.turns:
            if isinstance(turn, StreamTurn):
                for _ in range(turn.frames):
                    ids += self.before_frame(after, turn.per_frame)
                    if self.timestamp and clip:
                        ids += self.stamp(float((clip.first + len(frame_ends)) / clip.fps))
                    ids += frame
                    frame_ends.append(len(ids) - 1)
                    after = "frame"
                ids += [self.end] * bool(turn.frames)
                after = "turn" if turn.frames else after
                continue
            body = len(ids) + len(self.before_reply(after))
            ids += self.message(turn, after)
            after = "turn"
            if turn.role == "assistant" and turn.learn:
                learned += range(body - 1, len(ids) - 1)
        return Encoded._make(np.array(values, np.int32) for values in (ids, frame_ends, learned))

    def sizes(self, examples: Sequence[Example]) -> np.ndarray:
        """Gives int[examples, 3], the lengths of what `encode` gives. It tokenises each text once, on all cores."""
        said = list({turn[:2] for example in examples for turn in example.turns if isinstance(turn, Message)})
        counts = dict(zip(said, self.tokenizer.count([self.headed(*one) for one in said]), strict=True))
        frame_lengths = {size: len(self.frame(size)) for size in self.geometry.sizes}
        stamps = self._stamp_counter([example.clip for example in examples if example.clip])
        around_turn, sizes = len(self._between) + 1, []
        for example in examples:
            tokens, frames, learned = 0, 0, 0
            for turn in example.turns:
                if isinstance(turn, StreamTurn):
                    turns = turn.frames if turn.per_frame else min(1, turn.frames)
                    tokens += turns * (around_turn + len(self._stream_header))
                    frames += turn.frames
                    continue
                length = len(self._start) + counts[turn[:2]]
                tokens += around_turn + length
                if turn.role == "assistant" and turn.learn:
                    learned += length + 1 - len(self._reply_header)
            if tokens and self.after_system == "start":
                tokens -= len(self._between)
            tokens += len(self.system_turn) + frames * frame_lengths[self.size_of(example.clip)]
            sizes.append((tokens + (stamps(example.clip) if example.clip else 0), frames, learned))
        return np.array(sizes, np.int64).reshape(-1, 3)

    def _stamp_counter(self, clips: Sequence[Clip]) -> Callable[[Clip], int]:
        """Gives a function that counts the tokens in all the timestamps of any of these clips."""
        if not self.timestamp:
            return lambda _: 0
        ends: dict[Fraction, int] = defaultdict(int)
        for clip in clips:
            ends[clip.fps] = max(ends[clip.fps], clip.indices.stop)
        totals = {
            fps: np.cumsum([0, *self.tokenizer.count([self._stamp_text(float(index / fps)) for index in range(end)])])
            for fps, end in ends.items()
        }
        return lambda clip: int(totals[clip.fps][clip.indices.stop] - totals[clip.fps][clip.first])

    def render(self, example: Example) -> str:
        """Gives the text with a placeholder for each frame token. It is for people to read, and never to tokenise."""
        runs = itertools.groupby(self.encode(example).tokens.tolist(), lambda token: token < 0)
        return "".join(PLACEHOLDER * len([*ids]) if is_frame else self.tokenizer.decode(ids) for is_frame, ids in runs)

    def jinja(self, stock: str | None) -> str | None:
        """Gives the same markup for transformers. It opens with our system text if the messages have none.

        Where frames go in the user's turns, the conversation is one that the base's `stock` template renders.
        """
        values, body, has_system = {"system": self.system}, _SYSTEM_FIRST + (stock or ""), self.after_system == "turn"
        if self.stream_role != "user":
            values |= {"start": "".join(self.start_of_turn), "header": self.header, "end": self.end_of_turn}
            values, body = values | {"between": self.between_turns}, _SYSTEM_FIRST * has_system + _JINJA
        elif not stock or self.system in ("", self.empty_system):
            return stock
        lines = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in values.items()]
        return "\n".join(lines) + body


class ChatML(ChatTemplate):
    start_of_turn = ("<|im_start|>",)
    header = "{role}\n"
    end_of_turn = "<|im_end|>"
