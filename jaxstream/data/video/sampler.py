"""Samples a video file on a frame grid, decoding as little as gives the exact frames.

Reading packets costs almost nothing beside decoding them. So they are read ahead, and their times tell
which can be dropped (all before the last keyframe that will do) and which frames nobody will look at.
"""

import bisect
import functools
import math
from collections import deque
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from jaxstream.data.video import colour
from jaxstream.data.video.container import Container, VideoError, time_of
from jaxstream.data.video.display import Geometry, Picture, Renderer, UnknownColours
from jaxstream.data.video.transforms import REACH

REORDER = 17
"""More packets than H.264 or HEVC can hold back for reordering."""
MAX_QUEUE_PACKETS = 1024
MAX_QUEUE_BYTES = 16 << 20
SEEK_SECONDS = 5
"""A shorter gap is cheaper to read through than to seek over."""
_JUDGED_FRAMES = 32
"""How many frames, spread over a file, are asked whether its YCgCo tag is true."""


class _FalseKeyframe(Exception):
    """Decoding cannot start at a packet marked as a keyframe, as with intra refresh."""


class FrameSampler:
    """RGB frames of a video file, for ascending indices at `fps`."""

    def __init__(
        self, path: Path, fps: Fraction = Fraction(1), renderer: Renderer | None = None, reach: Fraction | None = REACH
    ) -> None:
        """`reach` is how many seconds after its time a frame may come. None sets no limit."""
        self._source = source = Container(path)
        self._step = 1 / (fps * source.tick)
        self._reach = None if reach is None else reach / source.tick
        self._geometry = self._geometry_of(source)
        self.first_picture = self._geometry.picture(source.first_frame)
        self._renderer = renderer or Renderer()
        try:
            self._renderer.check(self.first_picture)
        except UnknownColours as error:
            source.close()
            raise VideoError(f"{path}: {error}") from None
        self._may_jump = source.timed
        self._may_skip = source.timed and _has_disposable_frames(source)
        self._started = False
        self._converted: tuple[Picture, np.ndarray] | None = None
        self._restart()

    def close(self) -> None:
        self._source.close()

    def size(self) -> tuple[int, int]:
        """Upright width and height, in stored pixels."""
        return self.first_picture.stored_size()

    def duration(self) -> Fraction:
        """From the first frame to the end of the last. No frame can be read after this."""
        return self._source.seconds(self._source.end if self._read_all else self._source.find_end())

    def frame(self, index: int) -> np.ndarray | None:
        """The first frame within reach at or after `index / fps`, else the one on screen; None after the end."""
        picture = self.picture(index)
        return None if picture is None else self._to_rgb(picture)

    def picture(self, index: int) -> Picture | None:
        """That frame before it is made RGB."""
        offset = index * self._step
        target = self._source.origin + math.ceil(offset)
        limit = math.inf if self._reach is None else self._source.origin + math.floor(offset + self._reach)
        try:
            picture = self._find(target, limit)
        except _FalseKeyframe:
            self._may_jump = False
            self._source.rewind()
            self._restart()
            picture = self._find(target, limit)
        if picture is None and self._source.origin + offset >= self._source.end:
            return None
        if picture is None or picture.pts > limit:
            picture = self._passed or picture
        if picture is None:
            raise self._source.broken(target, "no frame can be decoded")
        return picture

    def _geometry_of(self, source: Container) -> Geometry:
        return geometry_of(source)

    def _restart(self) -> None:
        """Forgets all that was read, after the container has moved."""
        self._queue: deque[av.Packet] = deque()
        self._queue_bytes = 0
        self._keyframes: deque[av.Packet] = deque()
        self._times: list[int] = []
        self._read_all = False
        self._failure: Exception | None = None
        self._reset_codec(None)

    def _reset_codec(self, keyframe: av.Packet | None) -> None:
        self._source.codec.flush_buffers()
        self._entry = None if keyframe is None else time_of(keyframe)
        self._entered = keyframe is None
        self._ready: deque[Picture] = deque()
        self._fed_times: deque[int] = deque()
        self._passed: Picture | None = None
        self._drained = False

    def _find(self, target: int, limit: float) -> Picture | None:
        """The first frame at or after `target`. If that is later than `limit`, `_passed` is the one before it."""
        self._seek_if_far(int(min(target, limit)))
        while True:
            while self._ready and self._ready[0].pts < target:
                self._passed = self._ready.popleft()
            if self._ready:
                return self._ready[0]
            if self._drained:
                if self._failure:
                    raise self._failure
                return None
            self._read_ahead(target)
            self._drop_to_keyframe(target, limit)
            self._decode_next(target)

    def _seek_if_far(self, target: int) -> None:
        source = self._source
        reached = self._times[-1] if self._times else source.origin
        far = (
            self._may_jump
            and source.seekable
            and not self._read_all
            and (target - reached) * source.tick > SEEK_SECONDS
        )
        # With no index a seek may land behind what is decoded, which costs nothing only at the start.
        if far and (not self._started or source.has_keyframe(reached, target)):
            source.seek(target)
            self._restart()
            self._read_ahead(target)
            if self._queue and time_of(self._queue[0]) > source.origin:
                self._reset_codec(self._queue[0])
        self._started = True

    def _read_ahead(self, target: int) -> None:
        queue = self._queue
        while not self._read_all:
            if len(queue) > REORDER:
                full = len(queue) >= MAX_QUEUE_PACKETS or self._queue_bytes >= MAX_QUEUE_BYTES
                if full or time_of(queue[-REORDER]) >= target:
                    return
            try:
                packet = next(self._source.packets, None)
            except VideoError as error:
                # Held back until the sound frames before it have been served.
                packet, self._failure = None, error
            if packet is None:
                self._read_all = True
                return
            queue.append(packet)
            self._queue_bytes += packet.size
            if not packet.is_discard:
                bisect.insort(self._times, time_of(packet))
                del self._times[: -2 * MAX_QUEUE_PACKETS]
                if packet.is_keyframe and self._may_jump:
                    self._keyframes.append(packet)

    def _take(self) -> av.Packet:
        packet = self._queue.popleft()
        self._queue_bytes -= packet.size
        if self._keyframes and self._keyframes[0] is packet:
            self._keyframes.popleft()
        return packet

    def _time_before(self, time: int) -> int:
        """When the frame before the one at `time` is shown, as far as the packets read so far tell."""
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
                self._take()
            self._reset_codec(best)

    def _is_wanted(self, time: int, target: int) -> bool:
        """Whether the frame at `time` stands for a point of the grid from `target` on, or may be the last."""
        if not self._times or time >= self._times[-1]:
            return True
        origin, (ticks, per_step) = self._source.origin, self._step.as_integer_ratio()
        reached, before = ((one - origin) * per_step // ticks for one in (time, self._time_before(time)))
        if time >= target and reached > before:
            return True
        following = self._times[bisect.bisect_right(self._times, time)]
        return (
            self._reach is not None
            and following >= target
            and is_held(time - origin, following - origin, self._step, self._reach)
        )

    def _decode_next(self, target: int) -> None:
        source = self._source
        packet = self._take() if self._queue else None
        time = source.end if packet is None else time_of(packet)
        if packet is None:
            self._drained = True
        elif self._entry is not None and time < self._entry:
            return  # In an open group of pictures it refers to frames before the keyframe.
        elif self._may_skip:
            source.codec.skip_frame = "DEFAULT" if self._is_wanted(time, target) else "NONREF"
        elif not source.timed:
            self._fed_times.append(time)
        try:
            frames = source.codec.decode(packet)
        except av.FFmpegError as error:
            if not self._entered:
                raise _FalseKeyframe from None
            if time < source.origin:
                return  # A recording may begin between keyframes.
            raise source.broken(time, error.strerror) from None
        if packet is not None:
            self._geometry.note(packet)
        for frame in frames:
            if self._fed_times:
                frame.pts = self._fed_times.popleft()
            if not self._entered and (frame.pts != self._entry or frame.is_corrupt):
                raise _FalseKeyframe
            self._entered = True
            if frame.is_corrupt:
                raise source.broken(time_of(frame), "a frame is damaged")
            self._ready.append(self._geometry.picture(frame))
        if self._drained and not self._entered:
            raise _FalseKeyframe
        if self._drained and self._failure:
            # Frames shown before these may lie in the part that is lost.
            self._ready.clear()

    def _to_rgb(self, picture: Picture) -> np.ndarray:
        if self._converted is None or self._converted[0] is not picture:
            try:
                rgb = self._renderer.rgb(picture)
            except av.FFmpegError as error:
                raise self._source.broken(picture.pts, f"no RGB form: {error.strerror}") from None
            except UnknownColours as error:
                raise self._source.broken(picture.pts, error) from None
            rgb.flags.writeable = False  # It may serve again.
            self._converted = picture, rgb
        return self._converted[1]


class _TrustingDecoder(FrameSampler):
    """Takes every tag at its word, so that it can fetch the frames by which a tag is judged."""

    def _geometry_of(self, source: Container) -> Geometry:
        return Geometry(source.stream, source.first_frame, lambda _: False)


def geometry_of(source: Container) -> Geometry:
    """A YCgCo tag is judged once for the whole file, so that a frame does not depend on which others are read."""
    return Geometry(source.stream, source.first_frame, lambda _: _is_mistagged(source.path.absolute(), source.version))


@functools.lru_cache(maxsize=4096)
def _is_mistagged(path: Path, version: tuple[int, int]) -> bool:
    """Whether any of the judged frames belies its YCgCo tag. A file that breaks is judged by its sound part."""
    with closing(Container(path)) as source:
        with suppress(VideoError):
            source.find_end()
        fps = _JUDGED_FRAMES / max(source.seconds(source.end), source.tick)
    with closing(_TrustingDecoder(path, fps, Renderer(published=True))) as video, suppress(VideoError):
        frames = (picture.frame for picture in map(video.picture, range(_JUDGED_FRAMES)) if picture)
        return any(colour.claims_ycgco(frame) and colour.belies_ycgco(frame) for frame in frames)
    return False


def is_held(time: int, following: int, step: Fraction, reach: Fraction) -> bool:
    """Whether a point of the grid falls after a frame, and out of reach of the one that follows. All are in ticks."""
    # In integers, since it is asked of every packet.
    (steps, per_step), (reaches, per_reach) = step.as_integer_ratio(), reach.as_integer_ratio()
    point = (time * per_step // steps + 1) * steps
    return (following * per_step - point) * per_reach > reaches * per_step


def _has_disposable_frames(source: Container) -> bool:
    """Whether leaving out the frames that the codec calls non-reference changes no other frame."""
    if source.first_frame.interlaced_frame:
        return False  # The two fields of a frame may come as two packets.
    if source.codec.name == "hevc":
        # With several temporal layers, a higher one may refer to such a frame.
        header = source.codec.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return source.codec.name in ("h264", "mpeg2video")
