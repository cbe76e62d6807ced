"""Chooses the frame for each time, and decodes as little as gives exactly those frames.

Frame `i` is the first one shown at or after `i / fps`, counted from the video's first, if it comes within `REACH`.
Otherwise it is the one on screen at that time. The published rule takes the later frame however late it comes.
"""

import bisect
import functools
import math
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import av
import numpy as np

from jaxstream.data.video.container import Container, ImageFolder, VideoError, VideoSource, time_of
from jaxstream.data.video.display import Picture, Renderer, StreamDisplay, contradicts_ycgco

T = TypeVar("T")

REACH = Fraction(1, 10)
"""A frame may come this many seconds after the time that it stands for."""
REORDER = 17
"""This is more packets than H.264 or HEVC can hold back for reordering."""
_MAX_QUEUE_PACKETS = 1024
_MAX_QUEUE_BYTES = 16 << 20
_SEEK_SECONDS = 5  # A shorter gap is cheaper to read through than to seek over.
_YCGCO_SAMPLES = 32  # A file's YCgCo tag is checked on this many frames, spread over its length.


class FrameGrid:
    """Applies the rule to the times `index / fps`, in a source's ticks. A `reach` of None sets no limit."""

    def __init__(self, source: VideoSource, fps: Fraction, reach: Fraction | None = REACH) -> None:
        self._source = source
        self._step = 1 / (fps * source.tick)
        self._reach = None if reach is None else reach / source.tick

    def time(self, index: int) -> Fraction:
        return self._source.origin + index * self._step

    def choose(
        self, index: int, neighbours: Callable[[int, float], tuple[T | None, T | None]], time_of: Callable[[T], int]
    ) -> T | None:
        """Returns the frame that stands for `index`, or None after the video's end.

        `neighbours(target, limit)` gives the last frame before `target` and the first one from `target` on. It need
        not find the earlier frame if the later one comes by `limit`.
        """
        time = self.time(index)
        limit = math.inf if self._reach is None else math.floor(time + self._reach)
        before, after = neighbours(math.ceil(time), limit)
        if after is not None:
            return after if time_of(after) <= limit or before is None else before
        if time >= self._source.end:
            return None
        if before is None:
            raise self._source.broken(math.ceil(time), "no frame can be decoded")
        return before

    def last_index(self, time: int) -> int:
        """Returns the last index at or before `time`. Like `is_held`, it runs for each packet, so it uses integers."""
        return (time - self._source.origin) * self._step.denominator // self._step.numerator

    def is_held(self, time: int, following: int) -> bool:
        """Whether the frame at `time` is chosen for a later time, because the `following` frame is out of reach."""
        if self._reach is None:
            return False
        ticks, scale = self._step.as_integer_ratio()
        delay = (following - self._source.origin) * scale - (self.last_index(time) + 1) * ticks
        return delay * self._reach.denominator > self._reach.numerator * scale


class FolderSampler:
    def __init__(self, source: ImageFolder, grid: FrameGrid) -> None:
        self._source, self._grid = source, grid

    def sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        size = self._source.read(0).shape[1::-1]
        return size, size

    def frame(self, index: int) -> np.ndarray | None:
        number = self._grid.choose(index, self._neighbours, int)
        return None if number is None else self._source.read(number)

    def _neighbours(self, target: int, limit: float) -> tuple[int, int | None]:
        return target - 1, target if target < self._source.end else None


class _FalseKeyframe(Exception):
    """Decoding cannot start at a packet marked as a keyframe, as with intra refresh."""


class FileSampler:
    """Gives the RGB frames of a video file, for ascending indices on a grid.

    Reading packets costs almost nothing beside decoding them, so they are read ahead. Their times tell which packets
    can be dropped (all before the last keyframe that will do) and which frames the codec may skip.
    """

    def __init__(self, source: Container, grid: FrameGrid, renderer: Renderer) -> None:
        self._source, self._grid, self._renderer = source, grid, renderer
        self._display = display_of(source, renderer.published)
        self.first_picture = self._display.picture(source.first_frame)
        if self.first_picture.refusal and not renderer.published:
            raise VideoError(f"{source.path}: {self.first_picture.refusal}")
        self._may_jump = source.has_timestamps
        self._may_skip = source.has_timestamps and source.has_disposable_frames()
        self._started = False
        self._rendered: tuple[Picture, np.ndarray] | None = None
        self._clear_queue()

    def sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the upright width and height as they are stored, and as they are shown."""
        return self.first_picture.size(square_pixels=False), self.first_picture.size()

    def frame(self, index: int) -> np.ndarray | None:
        picture = self.picture(index)
        if picture is None:
            return None
        if self._rendered is None or self._rendered[0] is not picture:
            try:
                rgb = self._renderer.rgb(picture)
            except VideoError as error:
                raise self._source.broken(picture.pts, error) from None
            rgb.flags.writeable = False  # It may stand for the next index too.
            self._rendered = picture, rgb
        return self._rendered[1]

    def picture(self, index: int) -> Picture | None:
        try:
            return self._grid.choose(index, self._neighbours, lambda picture: picture.pts)
        except _FalseKeyframe:
            self._may_jump = False
            self._source.rewind()
            self._clear_queue()
            return self.picture(index)

    def _clear_queue(self) -> None:
        """Forgets all that was read, after the container has moved."""
        self._queue: deque[av.Packet] = deque()
        self._queue_bytes = 0
        self._keyframes: deque[av.Packet] = deque()
        self._times: list[int] = []
        self._read_all = False
        self._error: VideoError | None = None
        self._reset_codec(None)

    def _reset_codec(self, keyframe_time: int | None) -> None:
        """Prepares to decode from the keyframe at this time, or else from the file's start."""
        self._source.codec.flush_buffers()
        self._keyframe_time = keyframe_time
        self._awaits_keyframe = keyframe_time is not None
        self._decoded: deque[Picture] = deque()
        self._fed_times: deque[int] = deque()
        self._previous: Picture | None = None
        self._drained = False

    def _neighbours(self, target: int, limit: float) -> tuple[Picture | None, Picture | None]:
        self._seek_if_far(int(min(target, limit)))
        while True:
            while self._decoded and self._decoded[0].pts < target:
                self._previous = self._decoded.popleft()
            if self._decoded:
                return self._previous, self._decoded[0]
            if self._drained:
                if self._error:
                    raise self._error
                return self._previous, None
            self._read_ahead(target)
            self._drop_to_keyframe(target, limit)
            self._decode_next(target)

    def _seek_if_far(self, target: int) -> None:
        source = self._source
        reached = self._times[-1] if self._times else source.origin
        may_seek = self._may_jump and source.seekable and not self._read_all
        is_far = may_seek and (target - reached) * source.tick > _SEEK_SECONDS
        # With no index a seek may land behind what is decoded, which costs nothing only at the start.
        if is_far and (not self._started or source.has_keyframe(reached, target)):
            source.seek(target)
            self._clear_queue()
            self._read_ahead(target)
            if self._queue and time_of(self._queue[0]) > source.origin:
                self._reset_codec(time_of(self._queue[0]))
        self._started = True

    def _read_ahead(self, target: int) -> None:
        queue = self._queue
        while not self._read_all:
            if len(queue) > REORDER:
                is_full = len(queue) >= _MAX_QUEUE_PACKETS or self._queue_bytes >= _MAX_QUEUE_BYTES
                if is_full or time_of(queue[-REORDER]) >= target:
                    return
            try:
                packet = next(self._source.packets, None)
            except VideoError as error:
                packet, self._error = None, error  # It is raised once the good frames before it have been served.
            if packet is None:
                self._read_all = True
                return
            queue.append(packet)
            self._queue_bytes += packet.size
            if not packet.is_discard:
                bisect.insort(self._times, time_of(packet))
                del self._times[: -2 * _MAX_QUEUE_PACKETS]
                if packet.is_keyframe and self._may_jump:
                    self._keyframes.append(packet)

    def _pop_packet(self) -> av.Packet:
        packet = self._queue.popleft()
        self._queue_bytes -= packet.size
        if self._keyframes and self._keyframes[0] is packet:
            self._keyframes.popleft()
        return packet

    def _time_before(self, time: int) -> int:
        """Returns when the frame before the one at `time` is shown, as far as the packets read so far tell."""
        position = bisect.bisect_left(self._times, time)
        return self._times[position - 1] if position else self._source.origin - 1

    def _drop_to_keyframe(self, target: int, limit: float) -> None:
        best = None
        for keyframe in self._keyframes:
            time = time_of(keyframe)
            # A later keyframe may be the very frame, once the packets shown before it have all been read.
            if time > limit or (time > target and not (self._time_before(time) < target and self._times[-1] > time)):
                break
            best = keyframe
        if best is not None and best is not self._queue[0] and time_of(best) > self._source.origin:
            while self._queue[0] is not best:
                self._pop_packet()
            self._reset_codec(time_of(best))

    def _is_wanted(self, time: int, target: int) -> bool:
        """Whether the frame at `time` is chosen for a time from `target` on, or may be the last."""
        if not self._times or time >= self._times[-1]:
            return True
        if time >= target and self._grid.last_index(time) > self._grid.last_index(self._time_before(time)):
            return True
        following = self._times[bisect.bisect_right(self._times, time)]
        return following >= target and self._grid.is_held(time, following)

    def _decode_next(self, target: int) -> None:
        source = self._source
        packet = self._pop_packet() if self._queue else None
        time = source.end if packet is None else time_of(packet)
        if packet is None:
            self._drained = True
        elif self._keyframe_time is not None and time < self._keyframe_time:
            return  # In an open group of pictures, this packet refers to frames before the keyframe.
        elif self._may_skip:
            source.codec.skip_frame = "DEFAULT" if self._is_wanted(time, target) else "NONREF"
        elif not source.has_timestamps:
            self._fed_times.append(time)
        try:
            frames = source.codec.decode(packet)
        except av.FFmpegError as error:
            if self._awaits_keyframe:
                raise _FalseKeyframe from None
            if time < source.origin:
                return  # A recording may begin between keyframes.
            raise source.broken(time, error.strerror) from None
        self._display.update(packet)
        for frame in frames:
            if self._fed_times:
                frame.pts = self._fed_times.popleft()
            if self._awaits_keyframe and (frame.pts != self._keyframe_time or frame.is_corrupt):
                raise _FalseKeyframe
            self._awaits_keyframe = False
            if frame.is_corrupt:
                raise source.broken(time_of(frame), "a frame is damaged")
            self._decoded.append(self._display.picture(frame))
        if self._drained and self._awaits_keyframe:
            raise _FalseKeyframe
        if self._drained and self._error:
            self._decoded.clear()  # Frames shown before these may lie in the part that is lost.


def make_sampler(source: Container | ImageFolder, fps: Fraction, renderer: Renderer) -> FileSampler | FolderSampler:
    grid = FrameGrid(source, fps, None if renderer.published else REACH)
    return FolderSampler(source, grid) if isinstance(source, ImageFolder) else FileSampler(source, grid, renderer)


def display_of(source: Container, published: bool = False) -> StreamDisplay:
    """A YCgCo tag is checked once for the whole file, so that a frame does not depend on which others are read.

    The published rule never undoes YCgCo, so it needs no check.
    """
    path = source.path.absolute()
    return StreamDisplay(source.stream, source.first_frame, lambda _: published or _is_mistagged(path, source.version))


@functools.lru_cache(maxsize=4096)
def _is_mistagged(path: Path, version: tuple[int, int]) -> bool:
    """Whether any sampled frame contradicts the YCgCo tag. A damaged file is checked up to the damage."""
    with closing(Container(path)) as source, suppress(VideoError):
        with suppress(VideoError):
            source.duration()
        grid = FrameGrid(source, _YCGCO_SAMPLES / max(source.seconds(source.end), source.tick))
        source.rewind()
        pictures = map(FileSampler(source, grid, Renderer(published=True)).picture, range(_YCGCO_SAMPLES))
        return any(contradicts_ycgco(picture.frame) for picture in pictures if picture)
    return False
