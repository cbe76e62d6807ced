"""Reads videos. A video is a local file, or a folder of images with a frame rate.

Frame `i` is the first one shown at or after `i / fps`, counted from the video's first, if it comes within 0.1 s.
Otherwise it is the one on screen at that time. The `published` rule is the reference's: it takes the later frame
however late that comes, and neither maps colours nor corrects the aspect ratio.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from jaxstream.data.example import Clip
from jaxstream.data.video.container import Container, VideoError, time_of
from jaxstream.data.video.display import Geometry, Renderer
from jaxstream.data.video.images import ImageFolder, is_folder
from jaxstream.data.video.sampler import REORDER, FrameSampler, geometry_of, is_held
from jaxstream.data.video.transforms import REACH, degrade, letterbox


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


def read_clip(
    clip: Clip, size: int | tuple[int, int], indices: Sequence[int] | None = None, resize: Callable = letterbox
) -> Iterator[np.ndarray]:
    """Degraded and resized uint8 RGB frames, for ascending `indices` on the clip's grid."""
    indices = clip.indices if indices is None else indices
    if any(later < earlier for earlier, later in itertools.pairwise(itertools.chain([0], indices))):
        raise ValueError("frame indices must ascend from 0 or more")
    fit = None if clip.degradations else int(np.max(size))  # Degradations act at the source's size.
    with closing(_open(clip.path, clip.fps, clip.source_fps, fit=fit)) as video:
        for index in map(int, indices):
            rgb = video.frame(index)
            if rgb is None:
                raise VideoError(
                    f"{clip.path}: ends at {float(video.duration()):.1f} s, "
                    f"before frame {index} at {float(index / clip.fps):.1f} s"
                )
            yield resize(degrade(rgb, clip.degradations, index, clip.fps), size)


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
) -> FrameSampler | ImageFolder:
    path, reach = Path(path), None if published else REACH
    if is_folder(path):
        return ImageFolder(path, source_fps, fps, reach)
    return FrameSampler(path, fps, Renderer(published, fit), reach)


def frames_differ(
    path: str | Path, fps: Fraction, source_fps: Fraction | None = None, count: int | None = None
) -> bool:
    """Whether `read_frames` gives other frames with `published` than without, among the first `count` or all.

    It reads the packets' times and decodes only keyframes, unless a YCgCo tag must be judged. A file that breaks is
    judged by its sound part, and one that cannot be opened raises `VideoError`.
    """
    path, until = Path(path), math.inf if count is None else (count - 1) / fps
    if is_folder(path):
        duration = ImageFolder(path, source_fps, fps).duration()
        assert source_fps
        return _holds_a_frame(list(range(int(duration * source_fps))), 1 / source_fps, fps, until)
    with closing(Container(path)) as source:
        times = _times_if_plain(source, fps, until)
        return times is None or _holds_a_frame(times, source.tick, fps, until)


def _holds_a_frame(times: list[int], tick: Fraction, fps: Fraction, until: Fraction | float) -> bool:
    step, reach, last = 1 / (fps * tick), REACH / tick, until / tick
    return any(is_held(time, following, step, reach) and time < last for time, following in itertools.pairwise(times))


def _times_if_plain(source: Container, fps: Fraction, until: Fraction | float) -> list[int] | None:
    """The frames' ascending times in ticks from the first, or None if a picture is not shown as it is stored."""
    geometry = geometry_of(source)
    if not geometry.picture(source.first_frame).is_plain:
        return None
    times, checked, beyond, last = [], 0, 0, source.origin + (until + REACH) / source.tick
    try:
        for packet in source.packets:
            beyond += time_of(packet) > last
            if beyond > REORDER:
                break
            if packet.is_discard or time_of(packet) < source.origin:
                continue
            times.append(time_of(packet) - source.origin)
            # Colours and aspect ratios change only at keyframes. One between two sampled frames is enough.
            if packet.is_keyframe and not beyond and (index := math.ceil(times[-1] * source.tick * fps)) > checked:
                checked = index
                if not _is_plain(source, geometry, packet):
                    return None
    except VideoError:
        pass  # Neither rule gives a frame after the break.
    return sorted(times)


def _is_plain(source: Container, geometry: Geometry, keyframe: av.Packet) -> bool:
    try:
        frames = source.codec.decode(keyframe) + source.codec.decode(None)
    except av.FFmpegError:
        frames = []
    source.codec.flush_buffers()
    geometry.note(keyframe)
    return all(geometry.picture(frame).is_plain for frame in frames)
