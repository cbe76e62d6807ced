"""Reads videos. A video is a local file, or a folder of images with a frame rate.

Frame `i` is the first one shown at or after `i / fps`, counted from the video's first, or else the last.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from jaxstream.data.container import VideoError
from jaxstream.data.conversation import Clip
from jaxstream.data.decoder import Decoder
from jaxstream.data.frames import degrade, letterbox
from jaxstream.data.images import ImageFolder


@dataclass(frozen=True)
class VideoInfo:
    duration: Fraction
    """Seconds from the first frame to the end of the last, whatever the header claims."""
    width: int
    height: int
    """The size is that of the upright picture."""


def probe(path: str | Path, source_fps: Fraction | None = None) -> VideoInfo:
    """Decodes the first frame and reads the last packets. Damage in between shows only when it is read."""
    with closing(_open(path, Fraction(1), source_fps)) as video:
        return VideoInfo(video.duration(), *video.size())


def read_clip(clip: Clip, size: int, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Degraded, letterboxed uint8 RGB frames [size, size, 3], for ascending `indices` on the clip's grid."""
    indices = clip.indices if indices is None else indices
    if any(later < earlier for earlier, later in itertools.pairwise(itertools.chain([0], indices))):
        raise ValueError("frame indices must ascend from 0 or more")
    with closing(_open(clip.path, clip.fps, clip.source_fps)) as video:
        for index in map(int, indices):
            rgb = video.frame(index)
            if rgb is None:
                raise VideoError(
                    f"{clip.path}: ends at {float(video.duration()):.1f} s, "
                    f"before frame {index} at {float(index / clip.fps):.1f} s"
                )
            yield letterbox(degrade(rgb, clip.degradations, index, clip.fps), size)


def read_frames(
    path: str | Path, fps: Fraction, indices: Iterable[int] | None = None, source_fps: Fraction | None = None
) -> Iterator[np.ndarray]:
    """Upright, read-only RGB frames at the source's size: all `ceil(duration × fps)`, or ascending `indices`."""
    with closing(_open(path, fps, source_fps)) as video:
        for index in itertools.count() if indices is None else indices:
            rgb = video.frame(index)
            if rgb is None:
                return
            yield rgb


def _open(path: str | Path, fps: Fraction, source_fps: Fraction | None) -> Decoder | ImageFolder:
    path = Path(path)
    try:
        is_folder = path.is_dir()
    except OSError as error:
        raise VideoError(f"{path}: cannot be read: {error.strerror}") from None
    return ImageFolder(path, source_fps, fps) if is_folder else Decoder(path, fps)
