"""One live stream that the caller feeds: push frames and messages, and get scores and replies."""

import numpy as np

from jaxstream.data.example import Message
from jaxstream.errors import UserError
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.scheduler import Request, Scheduler


class Session:
    """Watches for each of `queries`, with one pass of the tower. With no query it only watches."""

    def __init__(self, model: LoadedModel, *queries: str) -> None:
        self.model, self._geometry = model, model.geometry
        self._request = Request([model.dialogue([(0, query)]) for query in queries] or [model.dialogue([])])
        self.scheduler = Scheduler(Engine(model, len(self._request.dialogues), chunk=1), frames_at_once=1)
        self.scheduler.admit(self._request)
        self._next_frame = 0

    def set_query(self, query: str, row: int = 0) -> None:
        """Starts that row's context again. The stream's clock goes on."""
        self._request.dialogues[row] = self.model.dialogue([(0, query)])

    def say(self, text: str, time: float = 0, row: int = 0) -> None:
        """Adds a user's message, which enters before the next frame at or after `time`."""
        self._request.dialogues[row].say(Message("user", text, time))

    def compile(self) -> None:
        """Spares the first frame and the first reply their wait."""
        self.scheduler.compile()

    def push(self, rgb: np.ndarray, time: float | None = None) -> list[FrameResult]:
        """Watches a frame of any size, by default one step after the last. Gives a result for each query."""
        if not isinstance(rgb, np.ndarray) or rgb.dtype != np.uint8 or rgb.shape[2:] != (3,) or not rgb.size:
            found = f"{rgb.dtype} {list(rgb.shape)}" if isinstance(rgb, np.ndarray) else type(rgb).__name__
            raise UserError(f"a frame must be a uint8 RGB array [height, width, 3], not {found}")
        fps = self.model.usage.frame_rate
        time = float(self._next_frame / fps) if time is None else time
        self._next_frame = round(time * fps) + 1
        self._request.pushed.append((time, self._geometry.preprocess(rgb)))
        return [output.result for output in sorted(self.scheduler.drain(), key=lambda output: output.dialogue)]
