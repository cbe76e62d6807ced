"""Splices six natural clips into a grounding and captioning set, model-labelled by source clip.

python -m tools.splice VIDEO_FOLDER OUT
"""

import argparse
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from jaxstream.data.video import probe, read_frames
from jaxstream.data.video.write import write_video
from jaxstream.demo.shapes import VIDEO_FOLDER, Event, Split, write_split
from jaxstream.errors import UserError

QUERY_AND_CAPTION = {
    "bigbuckbunny.mp4": ("a cartoon rabbit", "A cartoon rabbit stretches in a meadow."),
    "book.mkv": ("a woman using sign language", "A woman in an orange top signs."),
    "bottle-detection.mp4": ("water bottles", "Water bottles stand on a table."),
    "car-detection.mp4": ("a car park from above", "A car park is seen from above."),
    "cockatoo.mp4": ("a cockatoo", "A white cockatoo peers into the camera."),
    "one-by-one-person-detection.mp4": ("a room with a wooden floor", "People visit a small round table."),
}
VIDEOS: dict[Split, int] = {"train": 48, "validation": 12}
# The gap keeps the first held-out frames from being near copies of the last training ones.
STRETCHES: dict[Split, tuple[float, float]] = {"train": (0, 0.7), "validation": (0.75, 1)}
SEGMENT_SECONDS = ((4, 4, 4), (3, 4, 5), (3, 3, 3, 3), (2, 3, 3, 4))
WIDTH, HEIGHT = 320, 180
FRAME_FPS = 1
SOURCE_FPS = 4
LEAST_FRAMES = 96
"""A short clip is slowed down to this many frames, so that its held-out stretch fills a segment."""


def load(path: Path) -> list[np.ndarray]:
    """A clip's frames, cropped to fill the picture: black bars would give the clip away."""
    info = probe(path)
    width = min(info.width, info.height * WIDTH // HEIGHT)
    height = min(info.height, info.width * HEIGHT // WIDTH)
    left, top = (info.width - width) // 2, (info.height - height) // 2
    return [
        cv2.resize(rgb[top : top + height, left : left + width], (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        for rgb in read_frames(path, max(Fraction(SOURCE_FPS), LEAST_FRAMES / info.duration))
    ]


def splice(stretches: dict[str, list[np.ndarray]], random: np.random.Generator) -> tuple[list[np.ndarray], list[Event]]:
    """One video of three or four segments, each from another clip; all but one of them get a query."""
    lengths = random.permutation(SEGMENT_SECONDS[random.integers(len(SEGMENT_SECONDS))]).tolist()
    names = random.permutation(list(stretches))[: len(lengths)].tolist()
    unasked = names[random.integers(len(names))]
    frames: list[np.ndarray] = []
    events = []
    for name, seconds in zip(names, lengths, strict=True):
        query, caption = QUERY_AND_CAPTION[name]
        start, count = len(frames) / SOURCE_FPS, seconds * SOURCE_FPS
        first = random.integers(len(stretches[name]) - count, endpoint=True)
        frames += stretches[name][first : first + count]
        events.append(Event(start, start + seconds, None if name == unasked else query, caption))
    return frames, events


def make(source: Path, out: Path) -> None:
    clips = {name: load(source / name) for name in QUERY_AND_CAPTION}
    random = np.random.default_rng(0)
    for split, count in VIDEOS.items():
        start, end = STRETCHES[split]
        stretches = {name: clip[int(start * len(clip)) : int(end * len(clip))] for name, clip in clips.items()}
        videos = {}
        for number in range(count):
            name = f"{split}-{number:03}.mp4"
            frames, videos[name] = splice(stretches, random)
            write_video(out / VIDEO_FOLDER / name, frames, SOURCE_FPS, {"preset": "veryfast", "crf": "20"})
        write_split(out, split, FRAME_FPS, videos, random)


def main() -> None:
    parser = argparse.ArgumentParser(description="Splice six clips into a grounding and captioning set.")
    parser.add_argument("source", type=Path, help=f"the folder that holds {', '.join(QUERY_AND_CAPTION)}")
    parser.add_argument("out", type=Path, help="gets the videos, train.json and validation.json")
    arguments = parser.parse_args()
    try:
        make(arguments.source, arguments.out.absolute())
    except UserError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
