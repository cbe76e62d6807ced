"""Makes the labels: spans, scores and replies become a label for each frame here."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxstream.config import exact
from jaxstream.data.example import Message, StreamTurn
from jaxstream.data.prompts import Wordings

INFORMATIVE = "informative"
RELEVANCE = "relevance"

Turns = tuple[Message | StreamTurn, ...]


class Unusable(Exception):
    """Leaves an example out. The message is the cause, worded alike for all such examples."""

    def __init__(self, cause: str, places: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.places = places
        """The rows that caused it, if those are not all of the example's rows."""


class Spans(NamedTuple):
    """A label of 0 everywhere but in the spans, each `(start, end)` for 1 or `(start, end, score)`."""

    spans: Sequence[Sequence[float]]

    @property
    def end(self) -> float:
        return max((span[1] for span in self.spans), default=0)

    @property
    def is_all_zero(self) -> bool:
        return not any(len(span) < 3 or span[2] for span in self.spans)

    def frames(self, count: int, fps: Fraction) -> list[slice]:
        """Returns the frames that each span labels, in a video of `count` frames."""
        return [slice(*(min(math.floor(exact(time) * fps), count) for time in span[:2])) for span in self.spans]

    def on_frames(self, count: int, fps: Fraction, duration: Fraction) -> np.ndarray:
        labels = np.zeros(count, np.float32)
        for span, frames in zip(self.spans, self.frames(count, fps), strict=True):
            labels[frames] = np.maximum(labels[frames], span[2] if len(span) > 2 else 1)
        return labels

    def as_json(self) -> dict[str, Any]:
        return {"spans": [list(span) for span in self.spans]}


class Marks(Spans):
    """A user's own spans. None may vanish, so one that would label no frame inside it labels its nearest frame."""

    __slots__ = ()

    def frames(self, count: int, fps: Fraction) -> list[slice]:
        found = []
        for span in self.spans:
            start, end = exact(span[0]) * fps, exact(span[1]) * fps
            if math.ceil(start) < min(math.floor(end), count):
                found.append(slice(math.floor(start), min(math.floor(end), count)))
            else:
                found.append(_nearest_frame(start, end, count))
        return found


def _nearest_frame(start: Fraction, end: Fraction, count: int) -> slice:
    """Finds the frame nearest to a mark between two positions. The last frame stands for the rest of the video."""
    if start > count + 1 or not count:
        return slice(count, count)
    frame = min(math.floor((start + end + 1) / 2), count - 1)
    return slice(frame, frame + 1)


class Scores(NamedTuple):
    values: np.ndarray
    rate: Fraction | None = Fraction(1)
    """The number of scores a second. It is None if there is one for each frame of the file, whatever its rate."""

    @property
    def end(self) -> float | None:
        """This is None if the scores end with the video."""
        return float(len(self.values) / self.rate) if self.rate else None

    @property
    def is_all_zero(self) -> bool:
        return not (self.values > 0).any()

    def on_frames(self, count: int, fps: Fraction, duration: Fraction) -> np.ndarray:
        """The frames after the last score get NaN."""
        step = (self.rate or len(self.values) / duration) / fps
        # A rate written with many digits would overflow 64-bit products.
        top = np.arange(count, dtype=np.int64 if max(step.as_integer_ratio()) < 2**31 else object) * step.numerator
        if self.rate is None:
            # This is the frame that sampling takes: the first one at or after the time, or else the last.
            return self.values[np.minimum(-(-top // step.denominator), len(self.values) - 1).astype(int)]
        indices = np.minimum(top // step.denominator, len(self.values)).astype(int)
        return np.append(self.values, np.float32("nan"))[indices]

    def as_json(self) -> dict[str, Any]:
        values = [None if math.isnan(value) else round(value, 6) for value in self.values.tolist()]
        return {"scores": values, "scores_fps": self.rate and float(self.rate)}


class MarkedScores(Scores):
    """A user's own scores. A run of scores above 0 that falls between two frames labels the nearer one."""

    __slots__ = ()

    def on_frames(self, count: int, fps: Fraction, duration: Fraction) -> np.ndarray:
        labels = super().on_frames(count, fps, duration)
        if self.rate and self.rate > fps:
            edges = np.flatnonzero(np.diff(self.values > 0, prepend=False, append=False))
            for first, stop in edges.reshape(-1, 2).tolist():
                start, end = first * fps / self.rate, stop * fps / self.rate
                if math.ceil(start) >= min(math.ceil(end), count):
                    frame = _nearest_frame(start, end, count)
                    labels[frame] = np.fmax(labels[frame], self.values[first:stop].max())
        return labels


class ExampleBuilder:
    """Collects the turns and the labels of an example along its video. A position counts the frames before it."""

    def __init__(self, duration: Fraction, fps: Fraction, draw: Callable[[str], int], wordings: Wordings) -> None:
        """`draw` gives this example's random number for each named purpose."""
        self.duration = duration
        self.fps = fps
        self.draw = draw
        self.end = duration * fps
        """The exact position of the video's end."""
        self.frames = math.floor(self.end)
        self.first = self.now = 0
        """The turns so far cover the frames between these two positions."""
        self.query: str | None = None
        self.skipped: list[str] = []
        """A plural phrase for each annotation that a rule skipped."""
        self.lost: list[tuple[str, str]] = []
        """The cause and the row of each of a user's own annotations that the example goes without."""
        self._wordings = wordings
        self._query_turn: Message | None = None
        self._turns: list[Message | StreamTurn] = []
        self._labels: dict[str, np.ndarray] = {}

    def position(self, seconds: float | None) -> Fraction:
        top, bottom = Decimal(str(seconds or 0)).as_integer_ratio()
        return Fraction(top * self.fps.numerator, bottom * self.fps.denominator)

    def round_up(self, position: Fraction | int) -> int:
        """Rounds up to a whole frame that the video has."""
        return min(math.ceil(position), self.frames)

    def frame_of(self, message: Message) -> int:
        return self.round_up(self.position(message.time))

    def watch(self, until: int, per_frame: bool = False) -> None:
        if until > self.now:
            self._turns.append(StreamTurn(until - self.now, per_frame))
            self.now = until

    def watch_quietly(self, until: int) -> None:
        """Adds frames that call for no reply."""
        self._label(INFORMATIVE, self.now, until, 0)
        self.watch(until)

    def ask(self, text: str) -> None:
        self._turns.append(Message("user", text))

    def ask_for_narration(self) -> None:
        self.ask(self._wordings.instruction(self.draw("instruction")))

    def ask_query(self, query: str, worded: bool) -> None:
        """Adds the query that the relevance labels answer."""
        self.query = query
        self._query_turn = Message("user", self._wordings.query(query, self.draw("wording")) if worded else query)
        self._turns.append(self._query_turn)

    def reply(self, message: Message, due: Fraction | int, min_informative: int = 0) -> None:
        """Adds the frames up to position `due`, and then the reply.

        The frames are informative from the middle of the reply's span on, and at least the last `min_informative` are.
        """
        until = self.round_up(due)
        informative = 1
        if span := message.span:
            middle = self.round_up((self.position(span[0]) + self.position(span[1])) / 2)
            informative = min(max(math.trunc(due - middle) + 1, min_informative), until - self.now)
        self.watch_quietly(until)
        self._label(INFORMATIVE, until - informative, until, 1)
        self._turns.append(Message("assistant", message.text, None, span, message.learn))

    def label_video(self, tracks: Mapping[str, Spans | Scores]) -> None:
        """Labels each head's frames, and watches up to the last label. Scores get a stream turn for each frame."""
        until = 0
        for head, track in tracks.items():
            if isinstance(track, Scores) and not len(track.values):
                raise Unusable("there are no scores")
            labels = track.on_frames(self.frames, self.fps, self.duration)
            until = max(until, np.flatnonzero(~np.isnan(labels)).max(initial=-1) + 1)
            if head in self._labels:  # The frames that lead up to a reply stay informative.
                labels = np.where(self._labels[head] > 0, self._labels[head], labels)
            self._label(head, 0, self.frames, labels)
        self.watch(int(until), per_frame=any(isinstance(track, Scores) for track in tracks.values()))

    def _label(self, head: str, start: int, stop: int, values: float | np.ndarray) -> None:
        if head not in self._labels:
            self._labels[head] = np.full(self.frames, np.nan, np.float32)
        self._labels[head][start:stop] = values

    def truncate(self, limit: int) -> tuple[int, int, int] | None:
        """Ends the example in the stream turn that reaches `limit` frames.

        Returns how many frames, labels above 0 and replies that lost, or None if it lost nothing.
        """
        start, stop = self.first, self.first + limit
        for index, turn in enumerate(self._turns):
            if isinstance(turn, StreamTurn):
                if start + turn.frames >= stop:
                    dropped = self._turns[index + 1 :]
                    self._turns[index:] = [StreamTurn(stop - start, turn.per_frame)]
                    break
                start += turn.frames
        else:
            return None
        positives = self._count_positives()
        frames = self.now - stop
        self.now = stop
        if INFORMATIVE in self._labels:  # The reply that these frames led up to is gone.
            self._label(INFORMATIVE, start, stop, 0)
        replies = sum(isinstance(turn, Message) and turn.role == "assistant" for turn in dropped)
        return (frames, positives - self._count_positives(), replies) if frames or dropped else None

    def _count_positives(self) -> int:
        return sum(int(np.count_nonzero(row[self.first : self.now] > 0)) for row in self._labels.values())

    def windows(self, limit: int) -> Iterator[tuple[range, Turns, dict[str, np.ndarray]]]:
        """Yields the frames, turns and labels of the fewest windows, of like length, that keep within `limit`."""
        frames = self.now - self.first
        if not frames:
            raise Unusable("no frame comes before the last message")
        count = math.ceil(frames / limit)
        for start, stop in itertools.pairwise(self.first + frames * number // count for number in range(count + 1)):
            turns = tuple(self._turns) if count == 1 else self._turns_within(start, stop)
            yield range(start, stop), turns, {head: row[start:stop].copy() for head, row in self._labels.items()}

    def _turns_within(self, start: int, stop: int) -> Turns:
        """A window opens with its labels' query and the user's latest words. A reply stays with the frame before it."""
        opening: list[Message] = []
        turns: list[Message | StreamTurn] = []
        position, asked_at = self.first, None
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
        if self._query_turn and opening[0] is not self._query_turn:
            opening.insert(0, self._query_turn)
        return (*opening, *turns)
