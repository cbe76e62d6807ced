"""A conversation as text and as token ids.

Tokenising a whole text first splits it at the markers and the frame placeholders. So the ids here equal
those of the whole text as long as all that lies between two of them, a role with its newline and its
body, is tokenised in one piece.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxstream.data.example import Example, Message, StreamTurn
from jaxstream.data.tokenizer import END, START, Tokenizer

FRAME = -1
"""The id at each frame token's place."""

PLACEHOLDER = "<image>"


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray
    """int32[L]"""
    frame_ends: np.ndarray
    """int32[F]: the index of each frame's last token."""
    text_positions: np.ndarray
    """int32[T]: the positions whose next token is learned."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, system: str, tokens_per_frame: int) -> None:
        self.tokenizer = tokenizer
        self.system = system
        self.tokens_per_frame = tokens_per_frame
        self._lead = [*tokenizer.encode("\n"), tokenizer.start]
        self._system = [tokenizer.start, *tokenizer.encode(_content("system", system)), tokenizer.end]
        self._openings = {
            role: self._lead + tokenizer.encode(_content(role)) for role in ("user", "assistant", "stream")
        }

    def system_turn(self) -> list[int]:
        return list(self._system)

    def open_turn(self, role: str) -> list[int]:
        """What comes before a body of frames or of generated text."""
        return list(self._openings[role])

    def close_turn(self) -> list[int]:
        return [self.tokenizer.end]

    def frames(self, count: int) -> list[int]:
        return [FRAME] * (count * self.tokens_per_frame)

    def message(self, role: str, text: str) -> list[int]:
        """A whole turn. A newline that starts the text merges with the one after the role."""
        return self._lead + self.tokenizer.encode(_content(role, text)) + self.close_turn()

    def encode(self, conversation: Example) -> Encoded:
        ids = self.system_turn()
        learned: list[int] = []
        for turn in conversation.turns:
            if isinstance(turn, StreamTurn):
                repeats, frames = _stream_turns(turn)
                ids += (self.open_turn("stream") + self.frames(frames) + self.close_turn()) * repeats
                continue
            body = len(ids) + len(self._openings[turn.role])
            ids += self.message(turn.role, turn.text)
            if _is_learned(turn):
                learned += range(body - 1, len(ids) - 1)
        tokens = np.array(ids, np.int32)
        ends = np.flatnonzero(tokens == FRAME)[self.tokens_per_frame - 1 :: self.tokens_per_frame]
        return Encoded(tokens, ends.astype(np.int32), np.array(learned, np.int32))

    def sizes(self, conversations: Sequence[Example]) -> np.ndarray:
        """int[n, 3]: the tokens, frames and learned tokens that `encode` gives for each conversation."""
        contents = list(
            {
                _content(turn.role, turn.text)
                for conversation in conversations
                for turn in conversation.turns
                if isinstance(turn, Message)
            }
        )
        counts = dict(zip(contents, self.tokenizer.count(contents), strict=True))
        rows = [self._size(conversation.turns, counts) for conversation in conversations]
        return np.array(rows, np.int64).reshape(-1, 3)

    def _size(self, turns: Iterable[Message | StreamTurn], counts: dict[str, int]) -> tuple[int, int, int]:
        tokens, frames, learned = len(self._system), 0, 0
        for turn in turns:
            if isinstance(turn, StreamTurn):
                frames += turn.frames
                tokens += _stream_turns(turn)[0] * (len(self._openings["stream"]) + 1)
                continue
            length = len(self._lead) + counts[_content(turn.role, turn.text)] + 1
            tokens += length
            if _is_learned(turn):
                learned += length - len(self._openings[turn.role])
        return tokens + frames * self.tokens_per_frame, frames, learned

    def render(self, conversation: Example) -> str:
        """The text, with a placeholder for each frame token. For people to read: never tokenise it."""
        text = f"{START}{_content('system', self.system)}{END}"
        for turn in conversation.turns:
            if isinstance(turn, StreamTurn):
                repeats, frames = _stream_turns(turn)
                body = PLACEHOLDER * (frames * self.tokens_per_frame)
                text += f"\n{START}{_content('stream', body)}{END}" * repeats
            else:
                text += f"\n{START}{_content(turn.role, turn.text)}{END}"
        return text


def _content(role: str, body: str = "") -> str:
    return f"{role}\n{body}"


def _is_learned(message: Message) -> bool:
    return message.role == "assistant" and message.learn


def _stream_turns(stream: StreamTurn) -> tuple[int, int]:
    """How many turns a stream becomes, and the frames in each."""
    return (stream.frames, 1) if stream.per_frame else (min(stream.frames, 1), stream.frames)
