"""The one chat template, which turns a training example and a live stream alike into token ids, piece by piece.

Tokenising a whole text first splits it at the markers and the frame placeholders. So the ids here equal those of the
whole text as long as all that lies between two markers, a role's header and its body, is tokenised in one piece.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.data.tokenizer import Tokenizer

FRAME = -1
"""This id stands at the place of each frame token."""
PLACEHOLDER = "<image>"

After = Literal["turn", "stream_header", "frame"]
"""What the tokens so far end with. It alone decides what must come before the next piece."""

_JINJA = r"""
{%- if messages[0]['role'] != 'system' %}{{ start + header.replace('{role}', 'system') + system + end }}{% endif %}
{%- for message in messages %}
    {%- if not loop.first or message['role'] != 'system' %}{{ between }}{% endif %}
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


class Encoded(NamedTuple):
    """An example as the model reads it. All three arrays are int32."""

    tokens: np.ndarray
    frame_ends: np.ndarray
    """The index of each frame's last token."""
    text_positions: np.ndarray
    """The indices whose next token is learned."""


class ChatTemplate:
    """A backbone subclasses this with its own markup. Frames go in turns of the role `stream`."""

    start_of_turn: ClassVar[str]
    header: ClassVar[str]
    """This is plain text, with `{role}` at the place of the role."""
    end_of_turn: ClassVar[str]
    between_turns: ClassVar[str]

    def __init__(self, tokenizer: Tokenizer, system: str, tokens_per_frame: int) -> None:
        self.tokenizer, self.system = tokenizer, system
        self.frame = [FRAME] * tokens_per_frame
        self.end = tokenizer.marker_id(self.end_of_turn)
        self.stops = tuple(dict.fromkeys([self.end, *tokenizer.stops]))
        """Any of these tokens ends a reply."""
        start = tokenizer.marker_id(self.start_of_turn)
        self.system_turn = [start, *tokenizer.encode(self._headed("system", system)), self.end]
        self._lead = [*tokenizer.encode(self.between_turns), start]
        self._openings = {
            role: self._lead + tokenizer.encode(self._headed(role)) for role in ("user", "assistant", "stream")
        }

    def _headed(self, role: str, body: str = "") -> str:
        return self.header.replace("{role}", role) + body

    # The pieces of a conversation. A live stream asks for them as it goes.

    def close_stream(self, after: After) -> list[int]:
        return [] if after == "turn" else [self.end]

    def message(self, message: Message, after: After = "turn") -> list[int]:
        body = self.tokenizer.encode(self._headed(message.role, message.text))
        return [*self.close_stream(after), *self._lead, *body, self.end]

    def before_frame(self, after: After, per_frame: bool) -> list[int]:
        """Frames share a stream turn until a message comes, unless each is to have its own."""
        if after == "stream_header" or (after == "frame" and not per_frame):
            return []
        return self.close_stream(after) + self._openings["stream"]

    def before_reply(self, after: After) -> list[int]:
        return self.close_stream(after) + self._openings["assistant"]

    @property
    def tokens_around_reply(self) -> int:
        """How many tokens a reply between two frames adds to its own."""
        return len(self.before_reply("frame")) + 1 + len(self.before_frame("turn", per_frame=False))

    # Whole examples, made of those pieces.

    def _stream_turn(self, frames: int, per_frame: bool) -> list[int]:
        if not frames:
            return []
        first = self.before_frame("turn", per_frame) + self.frame
        later = self.before_frame("frame", per_frame) + self.frame
        return first + later * (frames - 1) + self.close_stream("frame")

    def encode(self, example: Example) -> Encoded:
        ids, learned = list(self.system_turn), list[int]()
        for turn in example.turns:
            if isinstance(turn, StreamTurn):
                ids += self._stream_turn(turn.frames, turn.per_frame)
                continue
            body = len(ids) + len(self._openings[turn.role])
            ids += self.message(turn)
            if turn.role == "assistant" and turn.learn:
                learned += range(body - 1, len(ids) - 1)
        tokens, each = np.array(ids, np.int32), max(1, len(self.frame))
        frame_ends = np.flatnonzero(tokens == FRAME)[each - 1 :: each]
        return Encoded(tokens, frame_ends.astype(np.int32), np.array(learned, np.int32))

    def sizes(self, examples: Sequence[Example]) -> np.ndarray:
        """Gives int[examples, 3], the lengths of what `encode` gives. It tokenises each text once, on all cores."""
        said = list({turn[:2] for example in examples for turn in example.turns if isinstance(turn, Message)})
        counts = dict(zip(said, self.tokenizer.count([self._headed(*one) for one in said]), strict=True))
        stream_length = functools.cache(lambda *turn: len(self._stream_turn(*turn)))
        sizes = []
        for example in examples:
            tokens, frames, learned = len(self.system_turn), 0, 0
            for turn in example.turns:
                if isinstance(turn, StreamTurn):
                    tokens += stream_length(turn.frames, turn.per_frame)
                    frames += turn.frames
                    continue
                length = len(self._lead) + counts[turn[:2]] + 1
                tokens += length
                if turn.role == "assistant" and turn.learn:
                    learned += length - len(self._openings[turn.role])
            sizes.append((tokens, frames, learned))
        return np.array(sizes, np.int64).reshape(-1, 3)

    def render(self, example: Example) -> str:
        """Gives the text with a placeholder for each frame token. It is for people to read, and never to tokenise."""
        runs = itertools.groupby(self.encode(example).tokens.tolist(), lambda token: token == FRAME)
        return "".join(PLACEHOLDER * len([*ids]) if is_frame else self.tokenizer.decode(ids) for is_frame, ids in runs)

    def jinja(self) -> str:
        """Gives the same markup for transformers. It opens with our system text if the messages have none."""
        values = {"start": self.start_of_turn, "header": self.header, "end": self.end_of_turn}
        values |= {"between": self.between_turns, "system": self.system}
        lines = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in values.items()]
        return "\n".join(lines) + _JINJA
