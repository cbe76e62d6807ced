"""Reads a camera or a stream URL in a thread that keeps only the newest frame and reconnects."""

import math
import re
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from fractions import Fraction

import av

from jaxstream.data.video.connection import CAMERA, Connection, CutShort, StreamHistory
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.display import Picture
from jaxstream.data.video.sampler import REACH

_URL = re.compile(r"(?!gs:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_ROUNDING = 1e-6
_POLL_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 5.0
_MAX_STEP_SECONDS = 10.0  # A longer step between two frames' times is a jump of a live source's clock.
_MIN_GAP_SECONDS = 1.0  # A playlist is reported if it has no frame for this long.
_LEEWAY_SECONDS = 0.25  # This much lateness is made up at once, so that jitter does not add up to delay.
_CATCH_UP = 1.05  # Frames that come in a burst are played this much faster than life, so that a backlog shrinks.
_MAX_BACKLOG_SECONDS = 2.0  # This much of the backlog after a stall is played, and the rest is skipped.


def is_live(source: str) -> bool:
    return bool(_URL.match(source) or CAMERA.fullmatch(source))


def redact(source: str) -> str:
    """Removes a URL's password and query, which often hold keys, so that a message can name it."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source)


class LiveSource:
    """Gives (seconds, picture) pairs, at most `fps` a second. A reader that is slow gets the newest.

    It ends with a recording that was served whole, and raises once the source has been gone for `patience`.
    """

    def __init__(
        self, source: str, fps: Fraction, patience: float = 60, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self._source, self._fps, self._patience, self._report = source, fps, patience, report
        self._name = redact(source)
        self.dropped = self.reconnections = 0
        self._newest: tuple[float, Picture] | None = None
        self._history = StreamHistory()
        self._published = False
        self._on_screen: Picture | None = None
        self._is_sparse = False
        """Whether the connection sends its frames as they happen, and has left more than `REACH` between two."""
        self._unreported_drop: str | None = None
        self._error: Exception | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._next_index = 0
        self._seconds = 0.0
        self._due: float | None = None
        """This is when, by our clock, the latest frame was to be shown."""
        self._backlog = 0.0

    def pictures(self, published: bool = False) -> Generator[tuple[float, Picture], None, None]:
        """With `published`, no picture is repeated while it stays on screen."""
        self._published = published
        reader = threading.Thread(target=self._run, daemon=True)
        reader.start()
        try:
            while True:
                with self._changed:
                    while not self._changed.wait_for(lambda: self._newest or not reader.is_alive(), _POLL_SECONDS):
                        self._repeat_if_overdue()
                    newest, self._newest = self._newest, None
                if newest is None:
                    break
                yield newest
            if self._error:
                raise self._error
        finally:
            self._closed.set()

    def _run(self) -> None:
        try:
            self._read_and_reconnect()
        except CutShort as length:
            self._error = VideoError(f"{self._name}: breaks at {self._seconds:.1f} s of {length}")
        except Exception as error:
            self._error = error

    def _read_and_reconnect(self) -> None:
        pause = failing_since = 0.0
        due_at_drop, is_playlist = None, False
        while not self._closed.wait(pause):
            began, due_before, cause = time.monotonic(), self._due, "the stream ended or went silent"
            try:
                with closing(Connection(self._source, self._history)) as connection:
                    is_playlist = connection.is_playlist
                    if self._play(connection, reconnected=due_before is not None and due_before == due_at_drop):
                        return
                if connection.is_snapshot and self._due != due_before:  # A snapshot is requested for each frame.
                    pause = began + float(1 / self._fps) - time.monotonic()
                    continue
            except (av.FFmpegError, OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or str(error)
            if self._due is None:
                raise VideoError(f"{self._name}: gives no video: {cause}")
            if self._due != due_at_drop:  # Frames have come since the last drop, so this is a new one.
                pause, failing_since, due_at_drop = 0.0, time.monotonic(), self._due
                self._unreported_drop = f"{self._name} dropped at {self._seconds:.1f} s: {cause}; reconnecting"
                if is_playlist:
                    continue  # Only the next connection can tell its end from an outage.
            self._report_drop()
            if time.monotonic() - failing_since >= self._patience:
                lost = f"lost at {self._seconds:.1f} s, for over {self._patience:g} s"
                raise VideoError(f"{self._name}: {lost}: {cause}")
            pause = min(2 * pause or 0.1, _MAX_PAUSE_SECONDS)

    def _report_drop(self) -> None:
        if self._unreported_drop:
            self._report(self._unreported_drop)
            self._unreported_drop = None

    def _play(self, connection: Connection, reconnected: bool) -> bool:
        """Returns whether the source or its reader has finished."""
        previous, duration, reported_gap = self._history.last_time, 0.0, False
        try:
            for number, (stamp, picture) in enumerate(connection.pictures()):
                if self._closed.is_set():
                    return True
                if picture.refusal and not self._published:
                    raise VideoError(f"{self._name}: {picture.refusal}")
                self._report_drop()
                if reconnected and number == 0:
                    self.reconnections += 1
                step = stamp - previous if number or connection.resumes else None
                # FFmpeg passes over a segment that it cannot fetch.
                if connection.is_playlist and step and step > duration + _MIN_GAP_SECONDS and not reported_gap:
                    reported_gap = True
                    self._report(f"{self._name} has a gap of {step:.1f} s at {self._seconds:.1f} s")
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
                if step is None or step < 0 or (step > _MAX_STEP_SECONDS and may_jump):
                    step = max(0, now - self._due)
                if self._on_screen and step > REACH + _ROUNDING and not is_recording:
                    self._is_sparse = True
                self._seconds += step
                skips = self._backlog > _MAX_BACKLOG_SECONDS and not is_recording
                due = max(now - _LEEWAY_SECONDS, self._due + (0 if skips else step / _CATCH_UP))
                self._backlog = max(0, self._backlog + due - self._due - step)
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
            self._offer(self._index(self._seconds + time.monotonic() - self._due - REACH - _LEEWAY_SECONDS))

    def _index(self, seconds: float) -> int:
        return math.floor(seconds * self._fps + _ROUNDING)

    def _offer(self, index: int) -> None:
        """Makes the frame on screen the newest, unless `index` has had its frame. The caller holds the lock."""
        if index >= self._next_index:
            self._next_index = index + 1
            if self._on_screen:
                if self._newest:
                    self.dropped += 1
                self._newest = float(index / self._fps), self._on_screen
                self._changed.notify()
