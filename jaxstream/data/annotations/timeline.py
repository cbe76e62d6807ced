"""The one place where times become frames, turns and labels, and where the frame limit falls."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.data.prompts import Wordings, draw

INFORMATIVE = "informative"
RELEVANCE = "relevance"


class Unusable(Exception):
    """Leaves an example out. The message is the cause, worded alike for all such examples."""

    def __init__(self, cause: str, places: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.places = places
        """The rows at fault, where those are not all of the example's."""


class Cut(NamedTuple):
    """What the frame limit took from an example."""

    frames: int
    labels: int
    """Labels above 0."""
    replies: int


class Timeline:
    """An example being laid out along its video. A position counts the frames that lie before it."""

    def __init__(self, dataset: str, id: str, duration: Fraction, fps: Fraction, seed: int, wordings: Wordings) -> None:
        self.fps = fps
        self.end = duration * fps
        """The exact position of the video's end."""
        self.frames = math.floor(self.end)
        if not self.frames:
            raise Unusable("the video is shorter than one frame at this frame_fps")
        self.now = 0
        self.skipped: list[str] = []
        """A plural phrase for each annotation that a rule passed over."""
        self.lost: list[tuple[str, str]] = []
        """The cause and the row of each of a user's own annotations that the example goes without."""
        self._dataset, self._id, self._seed, self._wordings = dataset, id, seed, wordings
        self._first = 0
        self._query: str | None = None
        self._asked_for: Message | None = None
        self._turns: list[Message | StreamTurn] = []
        self._labels: dict[str, np.ndarray] = {}

    def position(self, seconds: float) -> Fraction:
        top, bottom = Decimal(str(seconds)).as_integer_ratio()
        return Fraction(top * self.fps.numerator, bottom * self.fps.denominator)

    def on_grid(self, position: Fraction | int) -> int:
        """Rounds up to a whole frame that the video has."""
        return min(math.ceil(position), self.frames)

    def draw(self, purpose: str) -> int:
        return draw(self._seed, self._dataset, self._id, purpose)

    def start_at(self, position: int) -> None:
        self._first = self.now = position

    def label(self, head: str, start: int, stop: int, values: float | np.ndarray) -> None:
        """Labels frames `start` to `stop - 1` of the video."""
        if head not in self._labels:
            self._labels[head] = np.full(self.frames, np.nan, np.float32)
        self._labels[head][start:stop] = values

    def label_video(self, head: str, values: np.ndarray) -> None:
        """Labels every frame, but keeps those that lead up to a reply informative."""
        if head in self._labels:
            values = np.where(self._labels[head] > 0, self._labels[head], values)
        self.label(head, 0, self.frames, values)

    def watch(self, until: int, per_frame: bool = False) -> None:
        if until > self.now:
            self._turns.append(StreamTurn(until - self.now, per_frame))
            self.now = until

    def watch_quietly(self, until: int) -> None:
        """Frames that call for no reply."""
        self.label(INFORMATIVE, self.now, until, 0)
        self.watch(until)

    def ask(self, text: str) -> None:
        self._turns.append(Message("user", text))

    def ask_for_narration(self) -> None:
        self.ask(self._wordings.instruction(self.draw("instruction")))

    def ask_for(self, query: str, worded: bool = True) -> None:
        self._query = query
        self._asked_for = Message("user", self._wordings.query(query, self.draw("wording")) if worded else query)
        self._turns.append(self._asked_for)

    def reply(self, text: str, learn: bool, due: Fraction | int, span: Sequence[float] | None, fewest: int = 0) -> None:
        """Frames up to position `due`, informative from the middle of `span` on, and then the reply.

        At least the last `fewest` frames are informative, however early in its span the reply comes.
        """
        until = self.on_grid(due)
        informative = 1
        if span:
            middle = self.on_grid((self.position(span[0]) + self.position(span[1])) / 2)
            informative = min(max(math.trunc(due - middle) + 1, fewest), until - self.now)
        self.watch_quietly(until)
        self.label(INFORMATIVE, until - informative, until, 1)
        self._turns.append(Message("assistant", text, None, (span[0], span[1]) if span else None, learn))

    def cut(self, limit: int) -> Cut | None:
        """Ends the example in the stream turn that reaches `limit` frames. None if that loses nothing."""
        stop = self._first + limit
        start = self._first
        for index, turn in enumerate(self._turns):
            if isinstance(turn, StreamTurn):
                if start + turn.frames >= stop:
                    dropped = self._turns[index + 1 :]
                    self._turns[index:] = [StreamTurn(stop - start, turn.per_frame)]
                    break
                start += turn.frames
        else:
            return None
        before = self._positives()
        frames, self.now = self.now - stop, stop
        if INFORMATIVE in self._labels:
            # The reply that these frames led up to is gone.
            self.label(INFORMATIVE, start, stop, 0)
        replies = sum(isinstance(turn, Message) and turn.role == "assistant" for turn in dropped)
        return Cut(frames, before - self._positives(), replies) if frames or dropped else None

    def _positives(self) -> int:
        return sum(int(np.count_nonzero(row[self._first : self.now] > 0)) for row in self._labels.values())

    def conversations(self, video: Clip, limit: int) -> list[Example]:
        """The fewest consecutive windows, of like length, that keep within `limit` frames."""
        frames = self.now - self._first
        if not frames:
            raise Unusable("no frame comes before the last message")
        count = math.ceil(frames / limit)
        edges = [self._first + frames * number // count for number in range(count + 1)]
        return [
            Example(
                self._id if count == 1 else f"{self._id}@{start}",
                self._dataset,
                replace(video, first=start, count=stop - start),
                tuple(self._turns) if count == 1 else self._turns_within(start, stop),
                {head: row[start:stop].copy() for head, row in self._labels.items()},
                self._query,
            )
            for start, stop in itertools.pairwise(edges)
        ]

    def _turns_within(self, start: int, stop: int) -> tuple[Message | StreamTurn, ...]:
        """A window opens with its labels' query and the user's latest words. A reply stays with the frame before it."""
        opening: list[Message] = []
        turns: list[Message | StreamTurn] = []
        position, asked_at = self._first, None
        for turn in self._turns:
            if isinstance(turn, StreamTurn):
                if (frames := min(position + turn.frames, stop) - max(position, start)) > 0:
                    turns.append(StreamTurn(frames, turn.per_frame))
                position += turn.frames
            elif turn.role == "user" and position <= start:
                opening = [*opening, turn] if position == asked_at else [turn]
                asked_at = position
            elif start < position < stop or (position == stop and (turn.role == "assistant" or stop == self.now)):
                turns.append(turn)
        if self._asked_for and opening[0] is not self._asked_for:
            opening.insert(0, self._asked_for)
        return (*opening, *turns)
