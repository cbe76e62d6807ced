"""A camera or a stream URL, read in a thread that keeps only the newest frame and reconnects."""

import math
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import numpy as np

from jaxstream.data.container import VideoError

_URL = re.compile(r"(?!gs:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_CAMERA = re.compile(r"(?:/dev/video|camera:)(.+)")
# Without `file`, so that a remote playlist cannot name this machine's files.
_PROTOCOLS = "http,https,httpproxy,tcp,tls,udp,rtp,srtp,rtsp,rtsps,rtmp,rtmps,srt,crypto,data"
_SILENCE_SECONDS = 10.0
_LONGEST_PAUSE = 5.0
_LONGEST_STEP = 10.0
"""A longer step between two frames' times is a jump of the source's clock."""
_LEEWAY = 0.25
"""Seconds of lateness that are made up at once, so that jitter does not add up to delay."""
_CATCH_UP = 1.05
"""Frames that come in a burst are played this much faster than life, so that a backlog shrinks."""
_MOST_BEHIND = 2.0
"""Seconds of backlog after a stall that are played. The rest is skipped."""


def is_live(source: str) -> bool:
    return bool(_URL.match(source) or _CAMERA.fullmatch(source))


def shown(source: str) -> str:
    """For messages: without a URL's password and query, which often hold keys."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source)


class LiveSource:
    """Iterates over (seconds, RGB frame), at most `fps` a second. A reader that is slow gets the newest.

    It ends with a recording that was served whole, and raises once the source has been gone for `patience`.
    """

    def __init__(
        self, source: str, fps: Fraction, patience: float = 60, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self._source, self._fps, self._patience, self._report = source, fps, patience, report
        self.dropped = self.reconnections = 0
        self._newest: tuple[float, av.VideoFrame] | None = None
        self._ended = False
        self._failure: Exception | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._next_index = 0
        self._seconds = 0.0
        self._due: float | None = None
        """When, by our clock, the latest frame was to be shown."""
        self._behind = 0.0

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        threading.Thread(target=self._run, daemon=True).start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._newest or self._ended)
                    newest, self._newest = self._newest, None
                if newest is None:
                    break
                seconds, frame = newest
                rgb = frame.to_ndarray(format="rgb24", interpolation="BICUBIC")
                yield seconds, np.ascontiguousarray(np.rot90(rgb, round(frame.rotation / 90)))
            if self._failure:
                raise self._failure
        finally:
            self._closed.set()

    def _run(self) -> None:
        try:
            self._read_and_reconnect()
        except Exception as error:
            self._failure = error
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _read_and_reconnect(self) -> None:
        name, pause, failing_since = shown(self._source), 0.0, 0.0
        while not self._closed.wait(pause):
            before, cause = self._due, "the stream ended or went silent"
            try:
                if self._read_connection():
                    return
            except (av.FFmpegError, OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or str(error)
            if self._due is None:
                raise VideoError(f"{name}: gives no video: {cause}")
            if self._due != before:
                pause, failing_since = 0.0, time.monotonic()
                self._report(f"{name} dropped at {self._seconds:.1f} s: {cause}; reconnecting")
            if time.monotonic() - failing_since >= self._patience:
                raise VideoError(f"{name}: lost at {self._seconds:.1f} s, for over {self._patience:g} s: {cause}")
            pause = min(2 * pause or 0.1, _LONGEST_PAUSE)

    def _read_connection(self) -> bool:
        """Returns whether there is nothing left to come back for."""
        with _open(self._source) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            length = container.duration / av.time_base if container.duration else None
            # A source with a length or a size is a recording, which would only start over.
            is_recording = length is not None or (container.size or 0) > 0
            previous, times = None, list[float]()
            for frame in _frames_until_the_end(container, stream, times):
                if self._closed.is_set():
                    return True
                stamp = time.monotonic() if frame.time is None else frame.time
                if previous is None:
                    self.reconnections += self._due is not None
                self._arrive(frame, None if previous is None else stamp - previous, is_recording)
                previous = stamp
        if not is_recording or previous is None:
            return False
        if length and times and times[1] - times[0] < length - 2:
            raise VideoError(f"{shown(self._source)}: breaks at {self._seconds:.1f} s of {length:.1f} s")
        return True

    def _arrive(self, frame: av.VideoFrame, step: float | None, is_recording: bool) -> None:
        """Times follow the source's clock, and ours where that one breaks."""
        now = time.monotonic()
        if self._due is None:
            self._due = now
        else:
            step = step if step is not None and 0 <= step <= _LONGEST_STEP else max(0, now - self._due)
            self._seconds += step
            skips = self._behind > _MOST_BEHIND and not is_recording
            due = max(now - _LEEWAY, self._due + (0 if skips else step / _CATCH_UP))
            self._behind = max(0, self._behind + due - self._due - step)
            self._due = due
            self._closed.wait(due - now)
        index = math.floor(self._seconds * self._fps + 1e-6)
        if index >= self._next_index:
            self._next_index = index + 1
            with self._changed:
                self.dropped += self._newest is not None
                self._newest = float(index / self._fps), frame
                self._changed.notify()


def _frames_until_the_end(container: Any, stream: Any, times: list[float]) -> Iterator[av.VideoFrame]:
    """A connection that breaks is an end like any other: the decoder still gives up what it holds.

    `times` gets the least and greatest time of a packet of any stream, since sound may outlast the picture.
    """
    with suppress(av.FFmpegError):
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                seen = [*times, float(packet.pts * packet.time_base)]
                times[:] = min(seen), max(seen)
            if packet.stream is not stream:
                continue
            # A live stream loses packets, and mends itself at its next keyframe.
            with suppress(av.InvalidDataError):
                yield from packet.decode()
    with suppress(av.FFmpegError):
        yield from stream.decode(None)


def _open(source: str) -> Any:
    if camera := _CAMERA.fullmatch(source):
        name = camera[1]
        if sys.platform == "darwin":
            return av.open(name, format="avfoundation", options={"framerate": "30"})
        if sys.platform == "win32":
            return av.open(f"video={name}", format="dshow")
        return av.open(f"/dev/video{name}", format="v4l2")
    # What FFmpeg reads to learn the format is delay that the stream starts with.
    options = {"protocol_whitelist": _PROTOCOLS, "analyzeduration": "500000"}
    if source.lower().startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"
    return av.open(source, container_options=options, timeout=_SILENCE_SECONDS)
