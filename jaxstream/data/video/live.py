"""A camera or a stream URL, read in a thread that keeps only the newest frame and reconnects."""

import math
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from fractions import Fraction

import av
import numpy as np

from jaxstream.data.video.connection import CAMERA, Connection, CutShort, History
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.display import Picture, Renderer
from jaxstream.data.video.transforms import REACH

_URL = re.compile(r"(?!gs:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_ROUNDING = 1e-6
_POLL_SECONDS = 0.05
_LONGEST_PAUSE = 5.0
_LONGEST_STEP = 10.0
"""A longer step between two frames' times is a jump of a live source's clock."""
_LEAST_GAP = 1.0
"""Seconds without a frame that a playlist is reported for."""
_LEEWAY = 0.25
"""Seconds of lateness that are made up at once, so that jitter does not add up to delay."""
_CATCH_UP = 1.05
"""Frames that come in a burst are played this much faster than life, so that a backlog shrinks."""
_MOST_BEHIND = 2.0
"""Seconds of backlog after a stall that are played. The rest is skipped."""


def is_live(source: str) -> bool:
    return bool(_URL.match(source) or CAMERA.fullmatch(source))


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
        self._newest: tuple[float, Picture] | None = None
        self._history = History()
        self._published = False
        self._on_screen: Picture | None = None
        self._is_sparse = False
        """Whether the connection sends its frames as they happen, and has left more than `REACH` between two."""
        self._is_playlist = False
        self._untold_drop: str | None = None
        self._ended = False
        self._failure: Exception | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._next_index = 0
        self._seconds = 0.0
        self._due: float | None = None
        """When, by our clock, the latest frame was to be shown."""
        self._behind = 0.0

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        renderer = Renderer()
        with closing(self.pictures()) as pictures:
            for seconds, picture in pictures:
                yield seconds, np.ascontiguousarray(renderer.rgb(picture))

    def pictures(self, published: bool = False) -> Generator[tuple[float, Picture], None, None]:
        """The frames before they are made RGB. As `published`, none is repeated while it stays on screen."""
        self._published = published
        threading.Thread(target=self._run, daemon=True).start()
        try:
            while True:
                with self._changed:
                    while not self._changed.wait_for(lambda: self._newest or self._ended, _POLL_SECONDS):
                        self._repeat_if_overdue()
                    newest, self._newest = self._newest, None
                if newest is None:
                    break
                yield newest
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
            except CutShort as length:
                raise VideoError(f"{name}: breaks at {self._seconds:.1f} s of {length}") from None
            except (av.FFmpegError, OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or str(error)
            if self._due is None:
                raise VideoError(f"{name}: gives no video: {cause}")
            if self._due != before:
                pause, failing_since = 0.0, time.monotonic()
                self._untold_drop = f"{name} dropped at {self._seconds:.1f} s: {cause}; reconnecting"
                if self._is_playlist:
                    continue  # Only the next connection can tell its end from an outage.
            self._tell_of_drop()
            if time.monotonic() - failing_since >= self._patience:
                raise VideoError(f"{name}: lost at {self._seconds:.1f} s, for over {self._patience:g} s: {cause}")
            pause = min(2 * pause or 0.1, _LONGEST_PAUSE)

    def _tell_of_drop(self) -> None:
        if self._untold_drop:
            self._report(self._untold_drop)
            self._untold_drop = None

    def _read_connection(self) -> bool:
        """Returns whether there is nothing left to come back for. A snapshot is asked for again and again."""
        reconnected = self._due is not None
        while True:
            asked, before = time.monotonic(), self._due
            with closing(Connection(self._source, self._history)) as connection:
                self._is_playlist = connection.is_playlist
                if self._play(connection, reconnected):
                    return True
            if not connection.is_snapshot or self._due == before:
                return False
            reconnected = False
            if self._closed.wait(asked + float(1 / self._fps) - time.monotonic()):
                return True

    def _play(self, connection: Connection, reconnected: bool) -> bool:
        """Returns whether the source or its reader has finished."""
        previous, duration, told_of_gap = self._history.reached, 0.0, False
        try:
            for number, (stamp, picture) in enumerate(connection.pictures()):
                if self._closed.is_set():
                    return True
                if picture.refusal and not self._published:
                    raise VideoError(f"{shown(self._source)}: {picture.refusal}")
                self._tell_of_drop()
                self.reconnections += reconnected and not number
                step = stamp - previous if number or connection.resumes else None
                # FFmpeg passes over a segment that it cannot fetch.
                if connection.is_playlist and step and step > duration + _LEAST_GAP and not told_of_gap:
                    told_of_gap = True
                    self._report(f"{shown(self._source)} has a gap of {step:.1f} s at {self._seconds:.1f} s")
                may_jump = connection.is_playlist or not connection.is_recording or self._published
                # A playlist comes a segment at a time, which is no backlog.
                self._arrive(picture, step, connection.is_recording or connection.is_playlist, may_jump)
                previous, duration = stamp, float(picture.frame.duration * (picture.frame.time_base or 0))
        finally:
            self._is_sparse = False
        if self._due is None or not connection.has_ended():
            return False
        if duration > REACH + _ROUNDING:  # The last frame stays on screen.
            self._hold(self._seconds + duration, time.monotonic() + duration / _CATCH_UP)
        return True

    def _arrive(self, picture: Picture, step: float | None, is_recording: bool, may_jump: bool = True) -> None:
        """Times follow the source's clock, and ours where that one breaks."""
        now = time.monotonic()
        with self._changed:
            if self._due is None:
                self._due = now
            else:
                if step is None:  # Nothing was on screen while the source was gone.
                    self._on_screen = None
                if step is None or step < 0 or (step > _LONGEST_STEP and may_jump):
                    step = max(0, now - self._due)
                self._is_sparse |= bool(self._on_screen) and step > REACH + _ROUNDING and not is_recording
                self._seconds += step
                skips = self._behind > _MOST_BEHIND and not is_recording
                due = max(now - _LEEWAY, self._due + (0 if skips else step / _CATCH_UP))
                self._behind = max(0, self._behind + due - self._due - step)
                self._due = due
        self._hold(self._seconds - REACH, self._due - float(REACH) / _CATCH_UP)
        self._closed.wait(self._due - time.monotonic())
        with self._changed:
            self._on_screen = picture
            self._offer(self._index(self._seconds))

    def _hold(self, until: float, due: float) -> None:
        """Repeats the frame on screen for each time before `until`, which our clock reaches at `due`."""
        while self._on_screen and not self._published and self._next_index / self._fps < until - _ROUNDING:
            index = self._next_index
            if self._closed.wait(due - (until - index / self._fps) / _CATCH_UP - time.monotonic()):
                return
            with self._changed:
                self._offer(index)

    def _repeat_if_overdue(self) -> None:
        """A sparse source says nothing while its picture stands still, so our clock decides when to repeat it."""
        if self._is_sparse and not self._published and self._due is not None:
            self._offer(self._index(self._seconds + time.monotonic() - self._due - REACH - _LEEWAY))

    def _index(self, seconds: float) -> int:
        return math.floor(seconds * self._fps + _ROUNDING)

    def _offer(self, index: int) -> None:
        """Makes the frame on screen the newest, unless `index` has had its frame. The caller holds the lock."""
        if index >= self._next_index:
            self._next_index = index + 1
            if self._on_screen:
                self.dropped += self._newest is not None
                self._newest = float(index / self._fps), self._on_screen
                self._changed.notify()
