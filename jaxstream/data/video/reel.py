"""Cuts spans of a video, with their sound, into an MP4 that a browser plays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from jaxstream import console
from jaxstream.data.video.container import Container, VideoError, open_local
from jaxstream.data.video.sampler import FrameSampler
from jaxstream.data.video.sound import SAMPLE_RATE, Sound
from jaxstream.data.video.transforms import letterbox
from jaxstream.data.video.write import H264Stream
from jaxstream.files import replacing

_MARK = "jaxstream highlight reel"
"""It names the encoding tool. A program that edits a reel writes its own name there, so the edit is not ours."""
_FADE_SAMPLES = 240  # 5 ms at each cut, which would otherwise click
_PIECE_FRAMES = 250
"""Sound is held and written for this many frames at a time."""


def is_reel(path: Path) -> bool:
    """Whether `write_reel` wrote this file."""
    try:
        if not path.is_file():
            return False
        with open_local(path) as file:
            return file.metadata.get("encoder") == _MARK
    except (av.FFmpegError, OSError):
        return False


def write_reel(video: Path, spans: Sequence[tuple[float, float]], path: Path) -> float:
    """`spans` are ascending seconds. Returns the reel's length, less what lies past the video's end."""
    with closing(Container(video)) as source:
        origin, rate = float(source.origin * source.tick), source.stream.guessed_rate
    fps = Fraction(rate.numerator, rate.denominator) if rate and 10 <= rate <= 60 else Fraction(30)
    with ExitStack() as stack:
        # Half a frame's reach takes each frame once, even where the file has rounded their times.
        decoder = stack.enter_context(closing(FrameSampler(video, fps, reach=1 / (2 * fps))))
        sound = stack.enter_context(closing(Sound(video, origin)))
        # By name, because moving the index to the front opens the file a second time.
        file = stack.enter_context(replacing(path))
        output = stack.enter_context(av.open(f"file:{file.name}", "w", "mp4", {"movflags": "faststart"}))
        output.metadata["encoding_tool"] = _MARK
        writer = _Writer(output, decoder.first_picture.shown_size(), fps, sound.exists)
        for frames in _frame_ranges(spans, fps):
            for first in frames[::_PIECE_FRAMES]:
                piece = range(first, min(first + _PIECE_FRAMES, frames.stop))
                owed = writer.add_pictures(_pictures(decoder, piece))
                if owed:
                    samples = sound.read(float(first / fps), owed)
                    writer.add_sound(_faded(samples, first == frames.start, piece.stop == frames.stop))
        writer.finish()
    if sound.fault:
        console.say(f"{video}: {sound.fault}. The reel has silence in its place.")
    return float(writer.video.frames / fps)


def _frame_ranges(spans: Sequence[tuple[float, float]], fps: Fraction) -> Iterator[range]:
    """Rounds the running length, so that many cuts still add up to the length asked for."""
    seconds, frames, reached = 0.0, 0, 0
    for start, end in spans:
        seconds += end - start
        first, count = max(reached, math.ceil(start * fps - 1e-6)), max(1, round(seconds * fps)) - frames
        frames, reached = frames + count, first + count
        yield range(first, reached)


def _pictures(decoder: FrameSampler, indices: range) -> Iterator[np.ndarray]:
    try:
        yield from (rgb for rgb in map(decoder.frame, indices) if rgb is not None)
    except VideoError:
        return  # The last frame that was watched may stand for a stretch in which the video breaks.


def _faded(samples: np.ndarray, starts: bool, ends: bool) -> np.ndarray:
    ramp = np.minimum(1, np.arange(samples.shape[1], dtype=np.float32) / _FADE_SAMPLES)
    return samples * (ramp if starts else 1) * (ramp[::-1] if ends else 1)


class _Writer:
    """H.264 with halved colour and even sides, and AAC: what every browser takes."""

    def __init__(self, output: Any, size: tuple[int, int], fps: Fraction, has_sound: bool) -> None:
        self._output, self._fps = output, fps
        self._shown, self._samples = size, 0
        self._size = size[0] + size[0] % 2, size[1] + size[1] % 2
        self.video = H264Stream(output, self._size, fps, {"preset": "veryfast", "crf": "20"})
        self._audio = output.add_stream("aac", rate=SAMPLE_RATE, layout="stereo") if has_sound else None

    def add_pictures(self, pictures: Iterator[np.ndarray]) -> int:
        """Returns how many samples of sound must follow."""
        for rgb in pictures:
            if rgb.shape[1::-1] != self._shown:  # The video has changed its size or shape.
                rgb = letterbox(rgb, self._size)
            elif self._shown != self._size:
                rgb = np.pad(rgb, [(0, side % 2) for side in rgb.shape[:2]] + [(0, 0)], "edge")
            self.video.add(rgb)
        return round(self.video.frames / self._fps * SAMPLE_RATE) - self._samples if self._audio else 0

    def add_sound(self, samples: np.ndarray) -> None:
        assert self._audio
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = SAMPLE_RATE, self._samples
        self._output.mux(self._audio.encode(frame))
        self._samples += samples.shape[1]

    def finish(self) -> None:
        self.video.finish()
        if self._audio:
            self._output.mux(self._audio.encode(None))
