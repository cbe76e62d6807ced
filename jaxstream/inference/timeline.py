"""What was seen of one stream for one query, kept to draw its plot and cut its reel."""

from array import array
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from jaxstream.config import Usage
from jaxstream.data.video.reel import write_reel
from jaxstream.data.video.transforms import letterbox
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.moments import best_spans
from jaxstream.inference.policy import smooth

_THUMBNAIL_HEIGHT = 96
_MOST_THUMBNAILS = 256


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


class Timeline:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._times = array("d")
        self._scores: dict[str, array] = defaultdict(lambda: array("d"))
        self.replies: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self._times)

    def add(self, moment: FrameResult) -> None:
        for name, value in moment.scores.items():
            self._scores[name].append(value)
        self._times.append(moment.time)
        if moment.reply:
            self.replies.append((moment.time, moment.reply.text))

    def times(self) -> np.ndarray:
        return np.array(self._times)

    def curves(self) -> dict[str, np.ndarray]:
        """Each score, smoothed."""
        reach = self._usage.smoothing
        return {name: smooth(np.array(values[: len(self)]), reach) for name, values in self._scores.items()}

    def picture(self, title: str, thumbnails: Thumbnails) -> bytes:
        from jaxstream.inference import plots

        times = self.times()
        # By time and not by frame, since a live stream has gaps.
        even = np.linspace(times[0], times[-1], len(times))[plots.thumbnail_places(len(times))]
        strip = [thumbnails.nearest(time) for time in even]
        return plots.score_picture(title, times, self.curves(), strip, replies=self.replies)

    def write_reel(self, video: Path, seconds: float, path: Path) -> float:
        return write_reel(video, best_spans(self.curves()["score"], self._usage.fps, seconds), path)
