"""A training example: what a reader's item becomes once it is laid out along its video."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

DegradationKind = Literal["quality", "block_noise", "color_banding", "blackout"]


@dataclass(frozen=True, slots=True)
class Degradation:
    """Spoils the frames from `start` to `end` seconds, both included."""

    start: float
    end: float
    kind: DegradationKind


@dataclass(frozen=True, slots=True)
class Clip:
    """Frames `first` to `first + count - 1` of a video sampled at `fps`."""

    path: str
    name: str
    """The video as its annotations call it, which stays the same when the folder moves."""
    fps: Fraction
    first: int
    count: int
    degradations: tuple[Degradation, ...] = ()
    source_fps: Fraction | None = None
    """The frame rate of a video that is a folder of images."""
    aspect: float = 1.0
    """The picture's width over its height, as a player shows it."""

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.count)


class Message(NamedTuple):
    """One turn of text, in an annotation, a training example, a live stream, a rollout or a prediction."""

    role: Literal["user", "assistant"]
    text: str
    time: float | None = None
    """When it is said, in the video's seconds. In a training example its place among the turns tells that instead."""
    span: tuple[float, float] | None = None
    """The seconds of the video that a reply tells of."""
    learn: bool = True
    """Whether an assistant's text counts in the loss."""

    @property
    def start(self) -> float:
        return self.span[0] if self.span else self.time or 0

    @property
    def end(self) -> float:
        return self.span[1] if self.span else self.time or 0


@dataclass(frozen=True, slots=True)
class StreamTurn:
    """The clip's next frames: one stream turn, or with `per_frame` a turn for each."""

    frames: int
    per_frame: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    id: str
    """The id of its item within the data set. A window of a long video adds `@` and its first frame."""
    dataset: str
    clip: Clip | None
    turns: tuple[Message | StreamTurn, ...]
    """What follows the system turn. The streams' frames add up to the clip's count."""
    labels: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each head has a float32 label for each frame, which is NaN where the frame has none."""
    query: str | None = None
    """What relevance is measured against, as annotated: without the wording that its message may add."""
    rng_key: str = ""
    """Stands for the example in random draws and fingerprints, which thus ignore its id. It is never shown."""
