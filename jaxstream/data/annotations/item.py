"""An item is what annotations say about one whole video. Training, prediction and scoring all start from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.data.annotations.labels import Scores, Spans
from jaxstream.data.example import Degradation, Message
from jaxstream.data.prompts import INSTRUCTIONS


@dataclass(slots=True, eq=False)
class Item:
    video: str | None
    """The video's name under `root`. It is None for an item of text alone."""
    query: str | None = None
    labels: Mapping[str, Spans | Scores] = field(default_factory=dict)
    """The labels of each head."""
    messages: Sequence[Message] = ()
    id: str | int = ""
    """Names the item in training and as its prediction's `question_id`. If a reader gives none, it is `rng_key`."""
    duration: float | None = None
    """The annotated duration. Training goes by the video itself."""
    source_fps: Fraction | None = None
    """The frame rate of a video that is a folder of images."""
    ratings: np.ndarray | None = None
    """QVHighlights gives 0 to 4 for each clip of 2 s and each rater."""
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
    """The frame at which the benchmark stops watching."""
    instruction: str | None = None
    """How to ask for narration, in place of the first built-in way."""
    places: Mapping[object, str] = field(default_factory=dict)
    """In the plain format, this maps each span, message and scored head to its row, and None to the first row."""
    rng_key: str = ""
    """`VIDEO#N` numbers the item within its video, so that edits to one video's rows move no other's random draws."""
    as_hours: Sequence[str] = ()
    """The rows with times such as 01:05:00, which is how a spreadsheet saves 1:05."""

    @property
    def path(self) -> Path | None:
        return None if self.video is None else self.root / self.video

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message.role == "assistant"]

    def prompt(self) -> list[Message]:
        """Returns what a model is told when it predicts. With a video, that is the user's timed messages."""
        opening = [Message("user", self.query, 0.0)] if self.query else []
        if self.video is None:
            return opening + list(self.messages[:-1] if self._ends_in_reply() else self.messages)
        asked = opening + [message for message in self.messages if message.role == "user"]
        if not asked and not self.labels:
            return [Message("user", self.instruction or INSTRUCTIONS[0], 0.0)]
        return sorted(asked, key=lambda message: message.time or 0)

    def label(self) -> Any:
        """Returns the right answer as JSON holds it, or None if it is not known."""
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
