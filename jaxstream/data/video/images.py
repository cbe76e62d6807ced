"""A folder of images with a frame rate, read as a video."""

import math
import re
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from jaxstream.data.video.container import VideoError
from jaxstream.data.video.transforms import REACH

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class ImageFolder:
    """The same calls as `Decoder`. Image `n`, in natural order of names, is shown at `n / source_fps`."""

    def __init__(self, path: Path, source_fps: Fraction | None, fps: Fraction, reach: Fraction | None = REACH) -> None:
        if source_fps is None or source_fps <= 0:
            raise VideoError(f"{path}: a folder of images needs a positive frame rate to be a video")
        self._source_fps, self._fps, self._reach = source_fps, fps, reach
        try:
            files = [file for file in path.iterdir() if not file.name.startswith(".")]
        except OSError as error:
            raise VideoError(f"{path}: cannot be read: {error.strerror}") from None
        self._files = sorted((file for file in files if file.suffix.lower() in SUFFIXES), key=_natural_order)
        if not self._files:
            raise VideoError(f"{path}: empty: the folder has no images")

    def close(self) -> None:
        """No file stays open."""

    def size(self) -> tuple[int, int]:
        height, width = self._read(0).shape[:2]
        return width, height

    def duration(self) -> Fraction:
        return len(self._files) / self._source_fps

    def frame(self, index: int) -> np.ndarray | None:
        position = index / self._fps * self._source_fps
        if position >= len(self._files):
            return None
        number = math.ceil(position)
        if self._reach is not None and (number - position) / self._source_fps > self._reach:
            number -= 1
        return self._read(min(number, len(self._files) - 1))

    def _read(self, number: int) -> np.ndarray:
        file = self._files[number]
        place = f"{file.parent}: breaks at {float(number / self._source_fps):.1f} s: {file.name}"
        try:
            data = np.fromfile(file, np.uint8)
        except OSError as error:
            raise VideoError(f"{place}: {error.strerror}") from None
        bgr = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
        if bgr is None:
            raise VideoError(f"{place} is not an image")
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError as error:
        raise VideoError(f"{path}: cannot be read: {error.strerror}") from None


def _natural_order(file: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.stem.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], file.name
