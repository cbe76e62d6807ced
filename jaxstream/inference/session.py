"""One stream that the caller feeds: push frames and messages, get scores and replies."""

import numpy as np

from jaxstream.data.video.transforms import letterbox
from jaxstream.errors import UserError
from jaxstream.inference.dialogue import Dialogue, FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel


class Session:
    """Watches for each of `queries`, with one pass of the tower. With no query it only watches."""

    def __init__(self, model: LoadedModel, *queries: str) -> None:
        self.model = model
        self.engine = Engine(model, max(1, len(queries)), chunk=1)
        self.engine.rows[0] = self.engine.dialogue([])
        self._next_frame = 0
        for row, query in enumerate(queries):
            self.set_query(query, row)

    def set_query(self, query: str, row: int = 0) -> None:
        """Starts that row's memory again. The stream's clock goes on."""
        self.engine.rows[row] = self.engine.dialogue([(0, query)])

    def _dialogue(self, row: int) -> Dialogue:
        dialogue = self.engine.rows[row]
        assert dialogue is not None
        return dialogue

    def say(self, text: str, time: float = 0, row: int = 0) -> None:
        """A user's message, which enters before the next frame at or after `time`."""
        self._dialogue(row).say(text, time)

    def compile(self) -> None:
        """Spares the first frame and the first reply their wait."""
        size = self.model.image_size
        self.model.features([np.zeros((size, size, 3), np.uint8)], 1)
        self.engine.compile()

    def push(self, rgb: np.ndarray, time: float | None = None) -> list[FrameResult]:
        """Watches a frame of any size, by default one step after the last. Gives a moment for each query."""
        if not isinstance(rgb, np.ndarray) or rgb.dtype != np.uint8 or rgb.shape[2:] != (3,) or not rgb.size:
            found = f"{rgb.dtype} {list(rgb.shape)}" if isinstance(rgb, np.ndarray) else type(rgb).__name__
            raise UserError(f"a frame must be a uint8 RGB array [height, width, 3], not {found}")
        fps = self.model.usage.frame_rate
        time = float(self._next_frame / fps) if time is None else time
        self._next_frame = round(time * fps) + 1
        (feature,) = self.model.features([letterbox(rgb, self.model.image_size)], 1)
        for row in range(len(self.engine.rows)):
            self._dialogue(row).frames.append((time, feature))
        moments: dict[int, FrameResult] = {}
        while self.engine.is_busy:
            moments.update(self.engine.step())
        self.engine.check()
        return [moments[row] for row in sorted(moments)]
