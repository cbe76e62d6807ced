"""Tells whether the `published` rule for reading frames makes any difference to a video."""

import itertools
import math
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av

from jaxstream.data.container import Container, VideoError, time_of
from jaxstream.data.decoder import REORDER, geometry_of, is_held
from jaxstream.data.display import Geometry
from jaxstream.data.frames import REACH
from jaxstream.data.images import ImageFolder, is_folder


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
