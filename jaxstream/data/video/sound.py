"""A video file's sound, as stereo at one rate, whatever its own layout and rate and however they change."""

import functools
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import av
import numpy as np
from av.stream import Discard

from jaxstream.data.video.container import JOIN_SECONDS, Container, VideoError, open_local

SAMPLE_RATE = 48_000
_LEAD_IN = SAMPLE_RATE
"""Decoding starts this many samples early, since a codec's packets overlap."""
_LEAST_GAP = SAMPLE_RATE // 20
"""Stamps are rounded, often to milliseconds, so a smaller step between them is no gap."""


class Sound:
    """Reads the best audio stream once, from front to back, and decodes only near what is asked for."""

    def __init__(self, path: Path, origin: float) -> None:
        """`origin` is the time of the video's first frame on the file's clock."""
        self._path, self._origin = path, origin
        self._file = open_local(path)
        streams = [self._file.streams.best("audio"), *self._file.streams.audio]
        self._track = next((s for s in streams if isinstance(s, av.AudioStream) and s.codec_context), None)
        for stream in self._file.streams:
            if stream is not self._track:
                stream.discard = Discard.all
        self.exists = self._track is not None
        self.fault = "its audio codec is not supported" if self._file.streams.audio and not self.exists else None
        """The first reason that some of the sound was replaced by silence."""
        self._start = 0
        self._parts = self._resampled()
        self._held: tuple[int, np.ndarray] | None = None

    def close(self) -> None:
        self._file.close()

    def read(self, seconds: float, count: int) -> np.ndarray:
        """Float32 [2, count] from `seconds` after the first frame, which must ascend. Gaps are silence."""
        samples = np.zeros((2, count), np.float32)
        self._start = round(seconds * SAMPLE_RATE)
        while held := self._held or next(self._parts, None):
            at, part = held[0] - self._start, held[1]
            kept = part[:, max(0, -at) : max(0, count - at)]
            samples[:, max(0, at) : max(0, at) + kept.shape[1]] = kept
            self._held = held if at + part.shape[1] > count else None
            if self._held:
                break
        return samples

    def _resampled(self) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of samples, each with its place."""
        resampler, form, at = av.AudioResampler(), None, 0
        for stamped, frame in self._decoded():
            if form != (found := (frame.format.name, frame.layout.name, frame.sample_rate)):
                resampler, form = av.AudioResampler("fltp", "stereo", SAMPLE_RATE), found
                at = at if stamped is None else stamped
            elif stamped is not None and abs(stamped - at) > _LEAST_GAP:
                at = stamped
            try:
                parts = resampler.resample(frame)
            except av.FFmpegError as error:
                self._fail(at, error)
                continue
            for part in parts:
                yield at, part.to_ndarray()
                at += part.samples

    def _decoded(self) -> Iterator[tuple[int | None, av.AudioFrame]]:
        assert self._track
        restarts = av.format.Flags.ts_discont in av.format.Flags(self._file.format.flags)
        shift, before, position, place = 0.0, None, 0, 0
        try:
            for packet in self._file.demux(self._track):
                position = packet.pos or position
                if packet.pts is not None and packet.time_base:
                    time, length = (float(ticks * packet.time_base) for ticks in (packet.pts, packet.duration or 0))
                    if restarts and before is not None and time < before - JOIN_SECONDS:
                        shift = self._shift_near(position)
                    before, place = time, self._place(time + shift)
                    if place + length * SAMPLE_RATE < self._start - _LEAD_IN:
                        continue
                try:
                    frames = self._track.decode(packet)
                except av.FFmpegError as error:
                    self._fail(place, error)
                    continue
                yield from ((None if one.time is None else self._place(one.time + shift), one) for one in frames)
        except av.FFmpegError as error:
            self._fail(place, error)

    def _place(self, time: float) -> int:
        return round((time - self._origin) * SAMPLE_RATE)

    def _fail(self, place: int, error: av.FFmpegError) -> None:
        if not self.fault and place >= self._start:
            self.fault = f"its sound breaks at {place / SAMPLE_RATE:.1f} s: {error.strerror}"

    def _shift_near(self, position: int) -> float:
        """Where another recording was joined on, the sound moves by as much as its pictures do."""
        return min(self._joins, key=lambda join: abs(join[0] - position))[1]

    @functools.cached_property
    def _joins(self) -> list[tuple[int, float]]:
        with closing(Container(self._path)) as source:
            with suppress(VideoError):
                source.find_end()
            return [(0, 0.0), *((position, float(shift * source.tick)) for position, shift in source.joins)]
