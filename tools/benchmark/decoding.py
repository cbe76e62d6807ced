"""Times frame sampling on one core beside the reference's OpenCV loop.

python -m tools.benchmark decoding [VIDEO ...]
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from jaxstream.data.example import Clip
from jaxstream.data.geometry import Size
from jaxstream.data.video import probe, read_clip
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.transforms import letterbox

SIZE = 384
RATES = (Fraction(1, 2), Fraction(2))
SOURCE_FPS = 30
STRETCH_FRAMES = 250
"""The keyframe interval that x264 and x265 use by default, so that repeats look like one long encoding."""


@dataclass(frozen=True)
class Case:
    name: str
    template: str
    height: int
    seconds: int
    frames: int = STRETCH_FRAMES
    options: dict[str, str] = field(default_factory=dict)


# The slow encoders get short stretches and quick presets, to keep the run short.
CASES = (
    Case("H.264 720p", "libx264", 720, 25),
    Case("H.264 360p", "libx264", 360, 25),
    Case("HEVC 360p", "libx265", 360, 25, 125, {"preset": "ultrafast", "x265-params": "log-level=none"}),
    Case("VP9 360p", "libvpx-vp9", 360, 25, 125, {"deadline": "realtime", "cpu-used": "8", "b": "700k"}),
)


def scene(height: int, count: int) -> Iterator[np.ndarray]:
    """A pan over a textured ground with moving objects, which codes much as camera footage does."""
    width = height * 16 // 9
    random = np.random.default_rng(0)
    layers = [random.integers(0, 256, (9 * n, 16 * n, 3), np.uint8) for n in (1, 6, 30)]
    ground = np.mean([cv2.resize(layer, (2 * width, 2 * height)) for layer in layers], 0).astype(np.uint8)
    objects = random.uniform(0, 1, (8, 4))
    for number in range(count):
        shift = np.array([[1, 0, -0.0021 * height * number], [0, 1, -0.0007 * height * number]])
        frame = cv2.warpAffine(ground, shift, (width, height))
        for x, y, phase, shade in objects:
            left = int((x + 0.1 * math.sin(number / 20 + 6 * phase)) * (width - height // 5)) % width
            patch = frame[int(0.8 * y * height) :, left:][: height // 5, : height // 5]
            patch[:] = 255 - ground[int(shade * height) :][: patch.shape[0], : patch.shape[1]]
        yield frame


def encode_stretch(path: Path, case: Case) -> None:
    with av.open(str(path), "w") as output:
        stream = output.add_stream(case.template, rate=SOURCE_FPS, options=case.options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = case.height * 16 // 9, case.height, "yuv420p"
        codec.thread_type = "FRAME"  # As FFmpeg's command line does; PyAV would cut slices.
        for rgb in scene(case.height, case.frames):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        output.mux(stream.encode(None))


def repeat(stretch: Path, path: Path, seconds: Fraction | int) -> None:
    """Copies a file's packets over and over, until the copy lasts `seconds` or a few frames more."""
    length = probe(stretch).duration
    with av.open(str(stretch)) as template, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(template.streams.video[0])
        for turn in range(math.ceil(seconds / length)):
            with av.open(str(stretch)) as source:
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        shift = int(turn * length / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        if packet.dts * packet.time_base >= seconds:
                            return
                        output.mux(packet)


def opencv_frames(clip: Clip, size: Size | int, resize: Callable = letterbox) -> Iterator[np.ndarray]:
    """The reference's loop: read every frame from the start, and resize those it keeps.

    It stops at the clip's end, where the reference would read on to the end of the file.
    """
    capture = cv2.VideoCapture(clip.path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    source_fps, fps = capture.get(cv2.CAP_PROP_FPS), float(clip.fps)
    number, index = 0, clip.first
    while index < clip.indices.stop:
        found, bgr = capture.read()
        if not found:
            break
        if number / source_fps >= index / fps:
            yield cv2.cvtColor(resize(bgr, size), cv2.COLOR_BGR2RGB)
            index += 1
        number += 1
    capture.release()


def cpu_seconds(reader: Callable[[Clip, int], Iterator[np.ndarray]], clip: Clip) -> float:
    start = time.process_time()
    for _ in reader(clip, SIZE):
        pass
    return time.process_time() - start


def compare(name: str, path: Path, span: tuple[int, int] | None = None) -> None:
    duration = probe(path).duration
    start, end = span or (0, duration)
    part = f"{end - start} s of {float(duration):.0f} s" if span else f"all {float(duration):.0f} s"
    megabits = path.stat().st_size * 8e-6 / duration
    for fps in RATES:
        clip = Clip(str(path), name, fps, math.ceil(start * fps), max(1, math.floor((end - start) * fps)))
        theirs, ours = cpu_seconds(opencv_frames, clip), cpu_seconds(read_clip, clip)
        print(
            f"| {name} | {megabits:.1f} | {part} | {float(fps):g} | {theirs:.2f} | {ours:.2f} "
            f"| {clip.count / ours:.0f} | {theirs / ours:.1f}× |",
            flush=True,
        )


def compare_made_files() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stretch, video = Path(folder, "stretch.mp4"), Path(folder, "video.mp4")
        for case in CASES:
            encode_stretch(stretch, case)
            repeat(stretch, video, case.seconds)
            compare(case.name, video)
            if case is CASES[0]:
                repeat(stretch, video, 600)
                compare(case.name, video, (270, 330))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time frame sampling on one core beside an OpenCV loop.")
    parser.add_argument("videos", nargs="*", type=Path, help="files to time in place of the generated ones")
    videos = parser.parse_args(argv).videos
    cv2.setNumThreads(1)
    print("| video | Mbit/s | part | fps | OpenCV, CPU s | jaxstream, CPU s | frames a second | speed-up |")
    print("|---" * 8 + "|", flush=True)
    try:
        for path in videos:
            compare(path.name, path)
    except VideoError as error:
        parser.exit(1, f"{error}\n")
    if not videos:
        compare_made_files()


if __name__ == "__main__":
    main()
