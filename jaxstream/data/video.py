"""Reads videos. A video is a local file, or a folder of images with a frame rate.

Frame `i` is the first one shown at or after `i / fps`, counted from the video's first, if it comes within 0.1 s.
Otherwise it is the one on screen at that time. The `published` rule is the reference's: it takes the later frame
however late that comes, and neither maps colours nor corrects the aspect ratio.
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
from jaxstream.data.display import Renderer
from jaxstream.data.frames import REACH, degrade, letterbox
from jaxstream.data.images import ImageFolder, is_folder


@dataclass(frozen=True)
class VideoInfo:
    duration: Fraction
    """Seconds from the first frame to the end of the last, whatever the header claims."""
    width: int
    height: int
    """The size is that of the upright picture, in stored pixels."""


def probe(path: str | Path, source_fps: Fraction | None = None, *, published: bool = False) -> VideoInfo:
    """Decodes the first frame and reads the last packets. Damage in between shows only when it is read.

    Colours that cannot be decoded are refused, unless the frames are to be read as `published`.
    """
    with closing(_open(path, Fraction(1), source_fps, published)) as video:
        return VideoInfo(video.duration(), *video.size())


def read_clip(clip: Clip, size: int, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Degraded, letterboxed uint8 RGB frames [size, size, 3], for ascending `indices` on the clip's grid."""
    indices = clip.indices if indices is None else indices
    if any(later < earlier for earlier, later in itertools.pairwise(itertools.chain([0], indices))):
        raise ValueError("frame indices must ascend from 0 or more")
    fit = None if clip.degradations else size  # Degradations act at the source's size.
    with closing(_open(clip.path, clip.fps, clip.source_fps, fit=fit)) as video:
        for index in map(int, indices):
            rgb = video.frame(index)
            if rgb is None:
                raise VideoError(
                    f"{clip.path}: ends at {float(video.duration()):.1f} s, "
                    f"before frame {index} at {float(index / clip.fps):.1f} s"
                )
            yield letterbox(degrade(rgb, clip.degradations, index, clip.fps), size)


def read_frames(
    path: str | Path,
    fps: Fraction,
    indices: Iterable[int] | None = None,
    source_fps: Fraction | None = None,
    *,
    published: bool = False,
    fit: int | None = None,
) -> Iterator[np.ndarray]:
    """Read-only RGB frames as a player shows them: all `ceil(duration × fps)`, or ascending `indices`.

    They have the source's size. With `fit`, those whose colours are mapped first shrink to that long side.
    """
    with closing(_open(path, fps, source_fps, published, fit)) as video:
        for index in itertools.count() if indices is None else indices:
            rgb = video.frame(index)
            if rgb is None:
                return
            yield rgb


def _open(
    path: str | Path, fps: Fraction, source_fps: Fraction | None, published: bool = False, fit: int | None = None
) -> Decoder | ImageFolder:
    path, reach = Path(path), None if published else REACH
    if is_folder(path):
        return ImageFolder(path, source_fps, fps, reach)
    return Decoder(path, fps, Renderer(published, fit), reach)
