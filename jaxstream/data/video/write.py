"""Writes RGB frames as H.264."""

import itertools
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from jaxstream.files import replacing

# Otherwise the bytes depend on the number of cores, and with AVX-512 on what lay in memory.
_REPEATABLE = {"threads": "1", "x264-params": "cpu-independent=1"}


class H264Stream:
    """Encodes the video stream of a file that is being written. `options` go to x264, such as `crf`."""

    def __init__(self, output: OutputContainer, size: tuple[int, int], fps: Fraction | int, **options: str) -> None:
        self._output, self._reformatter, self.frames = output, VideoReformatter(), 0
        self._stream = output.add_stream("libx264", rate=fps, options=options)
        self._codec = codec = self._stream.codec_context
        codec.width, codec.height = size
        codec.thread_type = "FRAME"  # Unlike slice threads, these work on while the caller makes the next picture.
        codec.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"  # 4:2:0 needs even sides.
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG

    def add(self, rgb: np.ndarray) -> None:
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(rgb), format="rgb24"),
            format=self._codec.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        frame.pts, self.frames = self.frames, self.frames + 1
        self._output.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._output.mux(self._stream.encode(None))


def write_video(
    path: str | Path, frames: Iterable[np.ndarray], fps: Fraction | int, options: Mapping[str, str] | None = None
) -> None:
    """Writes an MP4 file, whole or not at all."""
    remaining = iter(frames)
    first = next(remaining, None)
    if first is None:
        raise ValueError(f"{path}: a video needs at least one frame")
    with replacing(Path(path)) as file, av.open(file, "w", format="mp4") as output:
        stream = H264Stream(output, first.shape[1::-1], fps, **{**_REPEATABLE, **(options or {})})
        for rgb in itertools.chain([first], remaining):
            stream.add(rgb)
        stream.finish()
