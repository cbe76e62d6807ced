"""Cuts spans of a video, with their sound, into an MP4 that a browser plays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from jaxstream.data.container import Container, VideoError, open_local
from jaxstream.data.decoder import Decoder
from jaxstream.data.writing import H264Stream
from jaxstream.files import replacing

_SAMPLE_RATE = 48_000
_FADE_SAMPLES = 240  # 5 ms at each cut, which would otherwise click
_PIECE_FRAMES = 250
"""Sound is held and written for this many frames at a time."""


def write_reel(video: Path, spans: Sequence[tuple[float, float]], path: Path) -> float:
    """`spans` are ascending seconds. Returns the reel's length, less what lies past the video's end."""
    with closing(Container(video)) as source:
        origin, rate = float(source.origin * source.tick), source.stream.guessed_rate
    fps = Fraction(rate.numerator, rate.denominator) if rate and 1 <= rate <= 60 else Fraction(30)
    with ExitStack() as stack:
        decoder = stack.enter_context(closing(Decoder(video, fps)))
        sound = stack.enter_context(open_local(video))
        track = sound.streams.best("audio")
        # By name, because moving the index to the front opens the file a second time.
        file = stack.enter_context(replacing(path))
        output = stack.enter_context(av.open(f"file:{file.name}", "w", "mp4", {"movflags": "faststart"}))
        writer = _Writer(output, decoder.size(), fps, has_sound=bool(track and track.codec_context))
        for frames in _frame_ranges(spans, fps):
            for first in frames[::_PIECE_FRAMES]:
                piece = range(first, min(first + _PIECE_FRAMES, frames.stop))
                owed = writer.add_pictures(_pictures(decoder, piece))
                if owed:
                    samples = _samples(sound, track, origin + float(first / fps), owed)
                    writer.add_sound(_faded(samples, first == frames.start, piece.stop == frames.stop))
        writer.finish()
    return float(writer.video.frames / fps)


def _frame_ranges(spans: Sequence[tuple[float, float]], fps: Fraction) -> Iterator[range]:
    """Rounds the running length, so that many cuts still add up to the length asked for."""
    seconds, frames, reached = 0.0, 0, 0
    for start, end in spans:
        seconds += end - start
        first, count = max(reached, math.ceil(start * fps - 1e-6)), max(1, round(seconds * fps)) - frames
        frames, reached = frames + count, first + count
        yield range(first, reached)


def _pictures(decoder: Decoder, indices: range) -> Iterator[np.ndarray]:
    try:
        yield from (rgb for rgb in map(decoder.frame, indices) if rgb is not None)
    except VideoError:
        return  # The last frame that was watched may stand for a stretch in which the video breaks.


def _samples(container: Any, track: Any, start: float, count: int) -> np.ndarray:
    """Stereo float32 [2, count] from `start` on the file's clock. Absent or broken sound is silence."""
    samples = np.zeros((2, count), np.float32)
    resampler = av.AudioResampler("fltp", "stereo", _SAMPLE_RATE)
    at = None
    try:
        container.seek(max(0, int((start - 1) * av.time_base)))
        for frame in container.decode(track):
            stamped = round(((frame.time or 0) - start) * _SAMPLE_RATE)
            # Stamps are rounded, often to milliseconds, so only a real gap moves the place.
            if at is None or (frame.time is not None and abs(stamped - at) > _SAMPLE_RATE // 20):
                at = stamped
            for part in resampler.resample(frame):
                kept = part.to_ndarray()[:, max(0, -at) : max(0, count - at)]
                samples[:, max(0, at) : max(0, at) + kept.shape[1]] = kept
                at += part.samples
            if at >= count:
                break
    except (av.FFmpegError, ValueError):
        pass
    return samples


def _faded(samples: np.ndarray, starts: bool, ends: bool) -> np.ndarray:
    ramp = np.minimum(1, np.arange(samples.shape[1], dtype=np.float32) / _FADE_SAMPLES)
    return samples * (ramp if starts else 1) * (ramp[::-1] if ends else 1)


class _Writer:
    """H.264 with halved colour and even sides, and AAC: what every browser takes."""

    def __init__(self, output: Any, size: tuple[int, int], fps: Fraction, has_sound: bool) -> None:
        self._output, self._fps = output, fps
        self._size, self._samples = (size[0] + size[0] % 2, size[1] + size[1] % 2), 0
        self.video = H264Stream(output, self._size, fps, {"preset": "veryfast", "crf": "20"})
        self._audio = output.add_stream("aac", rate=_SAMPLE_RATE, layout="stereo") if has_sound else None

    def add_pictures(self, pictures: Iterator[np.ndarray]) -> int:
        """Returns how many samples of sound must follow."""
        for rgb in pictures:
            self.video.add(rgb if rgb.shape[1::-1] == self._size else cv2.resize(rgb, self._size))
        return round(self.video.frames / self._fps * _SAMPLE_RATE) - self._samples if self._audio else 0

    def add_sound(self, samples: np.ndarray) -> None:
        assert self._audio
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = _SAMPLE_RATE, self._samples
        self._output.mux(self._audio.encode(frame))
        self._samples += samples.shape[1]

    def finish(self) -> None:
        self.video.finish()
        if self._audio:
            self._output.mux(self._audio.encode(None))
