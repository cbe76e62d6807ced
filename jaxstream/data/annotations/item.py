"""What annotations say of one whole video. Training, prediction and scoring share it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxstream.config import exact
from jaxstream.data.example import Degradation, Message
from jaxstream.data.prompts import INSTRUCTIONS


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
        return [slice(*(min(math.floor(exact(time) * fps), count) for time in span[:2])) for span in self.spans]

    def on_frames(self, count: int, fps: Fraction, duration: Fraction) -> np.ndarray:
        labels = np.zeros(count, np.float32)
        for span, frames in zip(self.spans, self.frames(count, fps), strict=True):
            labels[frames] = np.maximum(labels[frames], span[2] if len(span) > 2 else 1)
        return labels

    def as_json(self) -> dict[str, Any]:
        return {"spans": [list(span) for span in self.spans]}


class Marks(Spans):
    """A user's own spans, of which none may vanish: one that would label no frame inside it labels its nearest."""

    __slots__ = ()

    def frames(self, count: int, fps: Fraction) -> list[slice]:
        found = []
        for span in self.spans:
            start, end = exact(span[0]) * fps, exact(span[1]) * fps
            if math.ceil(start) < min(math.floor(end), count):
                found.append(slice(math.floor(start), min(math.floor(end), count)))
            else:
                found.append(_nearest(start, end, count))
        return found


def _nearest(start: Fraction, end: Fraction, count: int) -> slice:
    """The frame nearest to a mark between two positions. The last one stands for the rest of the video."""
    if start > count + 1 or not count:
        return slice(count, count)
    frame = min(math.floor((start + end + 1) / 2), count - 1)
    return slice(frame, frame + 1)


class Scores(NamedTuple):
    values: np.ndarray
    rate: Fraction | None = Fraction(1)
    """Scores a second. None if there is one for each frame of the file, whatever its rate."""

    @property
    def end(self) -> float | None:
        """None for the video's own."""
        return float(len(self.values) / self.rate) if self.rate else None

    @property
    def is_all_zero(self) -> bool:
        return not (self.values > 0).any()

    def on_frames(self, count: int, fps: Fraction, duration: Fraction) -> np.ndarray:
        """NaN after the scores end."""
        step = (self.rate or len(self.values) / duration) / fps
        # A rate written with many digits would overflow 64-bit products.
        top = np.arange(count, dtype=np.int64 if max(step.as_integer_ratio()) < 2**31 else object) * step.numerator
        if self.rate is None:
            # The frame that sampling takes: the first one at or after the time, or else the last.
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
                    frame = _nearest(start, end, count)
                    labels[frame] = np.fmax(labels[frame], self.values[first:stop].max())
        return labels


@dataclass(slots=True, eq=False)
class Item:
    video: str | None
    """Its name under `root`. None for text alone."""
    query: str | None = None
    labels: Mapping[str, Spans | Scores] = field(default_factory=dict)
    """By head."""
    messages: Sequence[Message] = ()
    id: str | int = ""
    """The `question_id` of its prediction. Where a reader gives none, it is numbered within its video."""
    duration: float | None = None
    """As annotated. Training goes by the video itself."""
    source_fps: Fraction | None = None
    """The frame rate of a video that is a folder of images."""
    ratings: np.ndarray | None = None
    """For QVHighlights, 0 to 4 for each clip of 2 s and each rater."""
    worded: bool = True
    """Whether training may put the query in a wording."""
    video_start: float | None = None
    degradations: tuple[Degradation, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    """More keys for its prediction, which the reference's scorers look for."""
    root: Path = Path()
    fps: Fraction | None = None
    """The rate to predict at. None leaves it to the model."""
    max_frames: int | None = None
    """Where the benchmark stops watching."""
    instruction: str | None = None
    """How to ask for narration, in place of the first built-in way."""
    places: Mapping[object, str] = field(default_factory=dict)
    """In the plain format, the row of each span, of each message, and of each head's scores. None gives the first."""
    as_hours: Sequence[str] = ()
    """The rows with times such as 01:05:00, which is how a spreadsheet saves 1:05."""

    @property
    def path(self) -> Path | None:
        return None if self.video is None else self.root / self.video

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message.role == "assistant"]

    @property
    def labelled(self) -> bool:
        return bool(self.labels or self.replies)

    def prompt(self) -> list[Message]:
        """What a model is told when it predicts. With a video: the user's messages, each with its time."""
        opening = [Message("user", self.query, 0.0)] if self.query else []
        if self.video is None:
            return opening + list(self.messages[:-1] if self._ends_in_reply() else self.messages)
        asked = opening + [message for message in self.messages if message.role == "user"]
        if not asked and not self.labels:
            return [Message("user", self.instruction or INSTRUCTIONS[0], 0.0)]
        return sorted(asked, key=lambda message: message.time or 0)

    def label(self) -> Any:
        """The right answer as JSON holds it, or None if it is not known."""
        if self.video is None:
            return self.messages[-1].text if self._ends_in_reply() else None
        label: dict[str, Any] = {head: track.as_json() for head, track in self.labels.items()}
        if self.replies:
            label["replies"] = [
                {"content": reply.text, "time": reply.time, "timespan": reply.span and [*reply.span]}
                for reply in self.replies
            ]
        return label or None

    def _ends_in_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1].role == "assistant"
