"""The one scheduler. It gives each request rows of an engine, and feeds all their frames through the tower together.

Sessions, recordings, data sets, the page and GRPO's rollouts differ only in the requests that they make.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxstream.data.geometry import COMMON_ASPECT
from jaxstream.errors import UserError
from jaxstream.inference.dialogue import Dialogue, EncodedFrame, FrameResult
from jaxstream.inference.engine import Engine

_MOST_CHUNKS_AHEAD = 4
"""One query may run this far ahead of another on the same video, whose features wait for it meanwhile."""

Frame = tuple[float, np.ndarray]
"""A frame's time, and its pixels as the tower takes them."""


@dataclass(eq=False)
class Request:
    """One stream, and the dialogues that share its pass of the tower."""

    dialogues: list[Dialogue]
    recording: Iterator[Frame] | None = None
    """The scheduler draws from this as the dialogues need frames, and sets it to None at its end."""
    pushed: deque[Frame] = field(default_factory=deque)
    """A live stream's frames are put here as they come."""
    error: UserError | None = None
    """The recording broke off with this error. The frames before it are still watched."""
    rows: list[int] = field(default_factory=list)

    @property
    def active(self) -> list[Dialogue]:
        return [dialogue for dialogue in self.dialogues if not dialogue.error]

    @property
    def is_busy(self) -> bool:
        has_frames = self.recording is not None or bool(self.pushed)
        return any(has_frames or dialogue.is_busy for dialogue in self.active)

    def next_frames(self, chunk: int) -> Iterator[Frame]:
        """A recording gives a chunk for each of its rows, so that the tower's blocks are full when the rows are."""
        while self.pushed:
            yield self.pushed.popleft()
        if self.recording is None:
            return
        held, batch = [len(dialogue.frames) for dialogue in self.active], chunk * len(self.rows)
        if min(held, default=chunk) >= chunk or max(held) >= _MOST_CHUNKS_AHEAD * batch:
            return
        try:
            for _ in range(batch):
                yield next(self.recording)
        except StopIteration:
            self.recording = None
        except UserError as error:
            self.recording, self.error = None, error


class Output(NamedTuple):
    request: Request
    dialogue: int
    result: FrameResult


class Scheduler:
    """Requests may be admitted and released between any two steps. A dialogue that fails does not stop the others."""

    def __init__(self, engine: Engine, frames_at_once: int | None = None) -> None:
        """The tower is compiled for `frames_at_once`, which by default is a chunk for every row."""
        self.engine, self.requests = engine, list[Request]()
        self._frames_at_once = frames_at_once or engine.chunk * engine.rows

    @property
    def free_rows(self) -> list[int]:
        taken = {row for request in self.requests for row in request.rows}
        return [row for row in range(self.engine.rows) if row not in taken]

    def admit(self, request: Request) -> None:
        """There must be a free row for each of its dialogues."""
        request.rows = self.free_rows[: len(request.dialogues)]
        self.requests.append(request)

    def release(self, request: Request) -> None:
        self.requests.remove(request)

    def _rows(self) -> list[Dialogue | None]:
        held = {row: one for request in self.requests for row, one in zip(request.rows, request.dialogues, strict=True)}
        return [held.get(row) for row in range(self.engine.rows)]

    def compile(self) -> None:
        """Spares the first frame and the first reply their wait. A tower with several sizes is compiled for 16:9."""
        model = self.engine.model
        if model.tower:
            width, height = model.geometry.size_for(COMMON_ASPECT)
            model.features([np.zeros((height, width, 3), np.uint8)], self._frames_at_once)
        self.engine.compile(self._rows())

    def step(self) -> list[Output]:
        """Encodes the frames that are due, and moves every row on. Each dialogue's results come in order."""
        due = [(request, *frame) for request in self.requests for frame in request.next_frames(self.engine.chunk)]
        if due:
            features = self.engine.model.features([pixels for *_, pixels in due], self._frames_at_once)
            for (request, time, pixels), feature in zip(due, features, strict=True):
                for dialogue in request.active:
                    dialogue.frames.append(EncodedFrame(time, feature, pixels.shape[1::-1]))
        owners = {row: (request, number) for request in self.requests for number, row in enumerate(request.rows)}
        return [Output(*owners[row], result) for row, result in self.engine.step(self._rows())]

    def drain(self, between_steps: Callable[[], None] = lambda: None) -> list[Output]:
        """Steps until no request has work left, and then raises the error of any dialogue that failed."""
        outputs = []
        while self.engine.on_any_host(any(request.is_busy for request in self.requests)):
            between_steps()
            outputs += self.step()
        for request in self.requests:
            for dialogue in request.dialogues:
                if dialogue.error:
                    raise dialogue.error
        return outputs
