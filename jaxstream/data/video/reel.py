"""Cuts spans of a video, with their sound, into an MP4 of H.264 and AAC that a browser plays."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from jaxstream import console
from jaxstream.data.video.container import (
    JOIN_SECONDS,
    Container,
    VideoError,
    discard_other_streams,
    is_broadcast,
    open_local,
)
from jaxstream.data.video.display import Renderer
from jaxstream.data.video.sampler import FileSampler, FrameGrid
from jaxstream.data.video.transforms import letterbox
from jaxstream.data.video.write import H264Stream
from jaxstream.files import replacing

# A program that edits a reel writes its own name in this tag, so an edited reel is not taken for ours.
_ENCODER_TAG = "jaxstream highlight reel"
_CHUNK_FRAMES = 250  # Sound is held and written for this many frames at a time.
_SAMPLE_RATE = 48_000
_FADE_SAMPLES = 240  # Each cut fades for 5 ms, since it would otherwise click.
_LEAD_IN_SAMPLES = _SAMPLE_RATE  # Decoding starts this much early, since a codec's packets overlap.
_MIN_GAP_SAMPLES = _SAMPLE_RATE // 20  # Timestamps are rounded, often to milliseconds, so a smaller step is no gap.


def is_reel(path: Path) -> bool:
    """Whether `write_reel` wrote this file."""
    with suppress(av.FFmpegError, OSError):
        if path.is_file():
            with open_local(path) as file:
                return file.metadata.get("encoder") == _ENCODER_TAG
    return False


def write_reel(video: Path, spans: Sequence[tuple[float, float]], path: Path) -> float:
    """`spans` are ascending seconds. Returns the reel's length, less what lies past the video's end."""
    with closing(Container(video)) as source, open_local(video) as audio_file:
        rate = source.stream.guessed_rate
        fps = Fraction(rate.numerator, rate.denominator) if rate and 10 <= rate <= 60 else Fraction(30)
        # A reach of half a frame takes each frame once, even where the file has rounded their times.
        sampler = FileSampler(source, FrameGrid(source, fps, reach=1 / (2 * fps)), Renderer())
        sound = _SoundReader(audio_file, source)
        # The output is opened by name, because moving the index to the front opens it a second time.
        with replacing(path) as file, av.open(f"file:{file.name}", "w", "mp4", {"movflags": "faststart"}) as output:
            output.metadata["encoding_tool"] = _ENCODER_TAG
            frames = _encode(output, sampler, sound, spans, fps)
    if sound.error:
        console.say(f"{video}: {sound.error}. The reel has silence in its place.")
    return float(frames / fps)


def _encode(
    output: av.container.OutputContainer,
    sampler: FileSampler,
    sound: "_SoundReader",
    spans: Sequence[tuple[float, float]],
    fps: Fraction,
) -> int:
    """Returns the number of frames that were written."""
    width, height = sampler.first_picture.size()
    even_size = width + width % 2, height + height % 2  # Browsers play only 4:2:0, which needs even sides.
    video = H264Stream(output, even_size, fps, preset="veryfast", crf="20")
    audio = output.add_stream("aac", rate=_SAMPLE_RATE, layout="stereo") if sound.stream else None
    samples_written = 0
    for chunk, starts_span, ends_span in _chunks(spans, fps):
        with suppress(VideoError):  # The last frame that was watched may stand for a stretch in which the video breaks.
            for rgb in (rgb for rgb in map(sampler.frame, chunk) if rgb is not None):
                if rgb.shape[:2] != (height, width):  # The video has changed its size or shape.
                    rgb = letterbox(rgb, even_size)
                elif width % 2 or height % 2:
                    rgb = np.pad(rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
                video.add(rgb)
        if audio and (count := round(video.frames / fps * _SAMPLE_RATE) - samples_written):
            ramp = np.minimum(1, np.arange(count, dtype=np.float32) / _FADE_SAMPLES)
            samples = sound.read(float(chunk.start / fps), count)
            samples = samples * (ramp if starts_span else 1) * (ramp[::-1] if ends_span else 1)
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts = _SAMPLE_RATE, samples_written
            output.mux(audio.encode(frame))
            samples_written += count
    video.finish()
    if audio:
        output.mux(audio.encode(None))
    return video.frames


def _chunks(spans: Sequence[tuple[float, float]], fps: Fraction) -> Iterator[tuple[range, bool, bool]]:
    """Yields runs of frame indices, with whether each starts and ends its span."""
    seconds, frames, stop = 0.0, 0, 0
    for start, end in spans:
        # Rounding the running length makes many cuts still add up to the length asked for.
        seconds += end - start
        count = max(1, round(seconds * fps)) - frames
        first = max(stop, math.ceil(start * fps - 1e-6))
        frames, stop = frames + count, first + count
        for index in range(first, stop, _CHUNK_FRAMES):
            yield range(index, min(index + _CHUNK_FRAMES, stop)), index == first, index + _CHUNK_FRAMES >= stop


class _SoundReader:
    """Reads the best audio stream as stereo at one rate, however its own layout and rate change.

    It reads once from front to back, and decodes only near what is asked for. Positions are in samples from the
    video's first frame.
    """

    def __init__(self, file: av.container.InputContainer, video: Container) -> None:
        self._file, self._path, self._origin = file, video.path, float(video.origin * video.tick)
        streams = [file.streams.best("audio"), *file.streams.audio]
        self.stream = next((s for s in streams if isinstance(s, av.AudioStream) and s.codec_context), None)
        discard_other_streams(file, self.stream)
        self.error = "its audio codec is not supported" if file.streams.audio and not self.stream else None
        """This is the first reason why some of the sound was replaced by silence."""
        self._start = 0
        self._runs = self._resample()
        self._held: tuple[int, np.ndarray] | None = None

    def read(self, seconds: float, count: int) -> np.ndarray:
        """Returns float32 [2, count] from `seconds` on, which must ascend between calls. Gaps are silence."""
        samples = np.zeros((2, count), np.float32)
        self._start = round(seconds * _SAMPLE_RATE)
        while held := self._held or next(self._runs, None):
            at, run = held[0] - self._start, held[1]
            kept = run[:, max(0, -at) : max(0, count - at)]
            samples[:, max(0, at) : max(0, at) + kept.shape[1]] = kept
            self._held = held if at + run.shape[1] > count else None
            if self._held:
                break
        return samples

    def _resample(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields runs of samples, each after its position."""
        resampler, last_format, position = av.AudioResampler(), None, 0
        for stated, frame in self._decode():
            audio_format = frame.format.name, frame.layout.name, frame.sample_rate
            if stated is not None and (audio_format != last_format or abs(stated - position) > _MIN_GAP_SAMPLES):
                position = stated
            if audio_format != last_format:
                resampler, last_format = av.AudioResampler("fltp", "stereo", _SAMPLE_RATE), audio_format
            try:
                for run in resampler.resample(frame):
                    yield position, run.to_ndarray()
                    position += run.samples
            except av.FFmpegError as error:
                self._note_error(position, error)

    def _decode(self) -> Iterator[tuple[int | None, av.AudioFrame]]:
        assert self.stream
        may_restart = is_broadcast(self._file)
        shift, last_time, offset, position = 0.0, -math.inf, 0, 0
        try:
            for packet in self._file.demux(self.stream):
                offset = packet.pos or offset
                if packet.pts is not None and packet.time_base:
                    time, length = (float(ticks * packet.time_base) for ticks in (packet.pts, packet.duration or 0))
                    if may_restart and time < last_time - JOIN_SECONDS:
                        # Where another recording was joined on, the sound moves by as much as its pictures do.
                        _, shift = min((abs(join - offset), join_shift) for join, join_shift in self._joins)
                    last_time, position = time, self._position(time + shift)
                    if position + length * _SAMPLE_RATE < self._start - _LEAD_IN_SAMPLES:
                        continue
                try:
                    for frame in self.stream.decode(packet):
                        yield None if frame.time is None else self._position(frame.time + shift), frame
                except av.FFmpegError as error:
                    self._note_error(position, error)
        except av.FFmpegError as error:
            self._note_error(position, error)

    def _position(self, time: float) -> int:
        return round((time - self._origin) * _SAMPLE_RATE)

    def _note_error(self, position: int, error: av.FFmpegError) -> None:
        if not self.error and position >= self._start:
            self.error = f"its sound breaks at {position / _SAMPLE_RATE:.1f} s: {error.strerror}"

    @functools.cached_property
    def _joins(self) -> list[tuple[int, float]]:
        with closing(Container(self._path)) as source, suppress(VideoError):
            source.duration()
        return [(0, 0.0), *((offset, float(shift * source.tick)) for offset, shift in source.joins)]
