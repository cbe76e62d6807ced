"""What was seen of one video for one query, with its moments, its plot and its highlight reel."""

import base64
import html
from array import array
from os import PathLike
from pathlib import Path

import cv2
import numpy as np

from jaxstream.config import Usage
from jaxstream.data.example import Message
from jaxstream.data.video.reel import is_reel, write_reel
from jaxstream.data.video.transforms import letterbox
from jaxstream.errors import counted
from jaxstream.files import is_plot, replacing, writable
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.moments import Moment, best_spans, find_moments, smooth
from jaxstream.inference.settings import check_reel

_THUMBNAIL_HEIGHT = 96
_MOST_THUMBNAILS = 256
_MOMENTS_SHOWN = 10


def thumbnail(rgb: np.ndarray) -> np.ndarray:
    width = max(1, _THUMBNAIL_HEIGHT * rgb.shape[1] // rgb.shape[0])
    # Averaging a whole large frame would cost a fifth as much as decoding it.
    rough = cv2.resize(rgb, (3 * width, 3 * _THUMBNAIL_HEIGHT)) if rgb.shape[0] > 3 * _THUMBNAIL_HEIGHT else rgb
    return cv2.resize(rough, (width, _THUMBNAIL_HEIGHT), interpolation=cv2.INTER_AREA)


class Thumbnails:
    """Evenly spaced small pictures of a stream of any length, in bounded memory."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, np.ndarray]] = []
        self._offered, self._stride = 0, 1

    def add(self, time: float, rgb: np.ndarray) -> None:
        if self._offered % self._stride == 0:
            small = thumbnail(rgb)
            # All have the first one's size, even if the stream changes its shape.
            width = (self._kept[0][1] if self._kept else small).shape[1]
            self._kept.append((time, letterbox(small, (width, _THUMBNAIL_HEIGHT))))
            if len(self._kept) == _MOST_THUMBNAILS:
                self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._offered += 1

    def nearest(self, time: float) -> np.ndarray:
        return min(self._kept, key=lambda kept: abs(kept[0] - time))[1]


class WatchResult:
    """The scores and replies for one query. `video` is None for a live source, which is not recorded."""

    def __init__(self, query: str, usage: Usage, video: Path | None = None, thumbnails: Thumbnails | None = None):
        self.query, self.video = query, video
        self.replies: list[Message] = []
        """Each has its `time` and its `text`."""
        self._usage, self._thumbnails = usage, thumbnails
        self._times = array("d")
        self._scores: dict[str, array] = {}

    def __len__(self) -> int:
        return len(self._times)

    def add(self, frame: FrameResult) -> None:
        for name, value in frame.scores.items():
            self._scores.setdefault(name, array("d")).append(value)
        self._times.append(frame.time)
        if frame.reply:
            self.replies.append(Message("assistant", frame.reply.text, frame.time))

    @property
    def times(self) -> np.ndarray:
        """The time of each frame, in seconds."""
        return np.array(self._times)

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """Each trained head's score at each frame, and the highlight `score`, as `watch` writes them."""
        return {name: np.array(values[: len(self)]) for name, values in self._scores.items()}

    @property
    def smoothed(self) -> dict[str, np.ndarray]:
        return {name: smooth(values, self._usage.smoothing) for name, values in self.scores.items()}

    @property
    def moments(self) -> list[Moment]:
        """The stretches that match the query, best first. A model without relevance gives its informative ones."""
        curves = self.smoothed
        head = next((head for head in ("relevance", "informative") if head in curves), None)
        return find_moments(self.times, curves[head], self._usage.fps) if head else []

    def png(self) -> bytes:
        from jaxstream.inference import plots  # Matplotlib takes a second to import.

        assert self._thumbnails
        # Thumbnails are spread by time and not by frame, since a live stream has gaps.
        even = np.linspace(self._times[0], self._times[-1], len(self))[plots.thumbnail_places(len(self))]
        strip = [self._thumbnails.nearest(time) for time in even]
        return plots.score_picture(self.query, self.times, self.smoothed, strip, replies=self.replies)

    def plot(self, path: str | PathLike, *, overwrite: bool = False) -> Path:
        """Draws the scores over thumbnails, as a PNG. Without `overwrite`, it replaces only an earlier plot."""
        path = writable(path, "plot", is_plot, overwrite, ".png", self.video)
        with replacing(path) as file:
            file.write(self.png())
        return path

    def reel(self, path: str | PathLike, seconds: float = 30, *, overwrite: bool = False) -> float:
        """Cuts the best `seconds` into an MP4, and gives its length. Without `overwrite`, it replaces only a reel."""
        check_reel(self._usage, seconds, is_live=self.video is None)
        assert self.video
        path = writable(path, "reel", is_reel, overwrite, ".mp4", self.video)
        return write_reel(self.video, best_spans(self.smoothed["score"], self._usage.fps, seconds), path)

    def __repr__(self) -> str:
        counts = (
            f"{counted(len(self), 'frame')}, {counted(len(self.moments), 'moment')}, replies: {len(self.replies):,}"
        )
        return f"<WatchResult for {self.query!r}: {counts}>"

    def _repr_html_(self) -> str:
        best = self.moments[:_MOMENTS_SHOWN]
        rows = "".join("<tr><td>{:.1f}</td><td>{:.1f}</td><td>{:.2f}</td></tr>".format(*moment) for moment in best)
        table = f"<table><tr><th>start (s)</th><th>end (s)</th><th>score</th></tr>{rows}</table>" if rows else ""
        picture = f'<img src="data:image/png;base64,{base64.b64encode(self.png()).decode()}">' if self else ""
        return f"<p>{html.escape(repr(self)[1:-1])}</p>{picture}{table}"
