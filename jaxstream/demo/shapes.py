"""The default run's data: small videos in which coloured shapes come, move and go, one at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from jaxstream.data.video.write import write_video
from jaxstream.files import write_json

Split = Literal["train", "validation"]
VIDEO_FOLDER = "videos"
KINDS = {"grounding": "GroundingStreamDataset", "captions": "DenseVideoCaptioningStreamDataset"}

COLOURS = {"red": (230, 40, 40), "green": (40, 210, 60), "blue": (50, 80, 240), "yellow": (235, 220, 40)}
BACKGROUND = 16
VIDEOS: dict[Split, int] = {"train": 160, "validation": 24}
SIDE = 64
SECONDS = 12
EVENTS = 3
FRAME_FPS = 2
SOURCE_FPS = 4


@dataclass(frozen=True)
class Event:
    """Something that is on show from `start` up to `end` seconds. With no query it gets only its caption."""

    start: float
    end: float
    query: str | None
    caption: str


def datasets(folder: Path, split: Split, fps: float = FRAME_FPS) -> tuple[dict[str, Any], ...]:
    """Gives a split's data sets, as the reference lists them."""
    return tuple(
        {
            "name": name,
            "dataset_cls": kind,
            "video_root": str(folder / VIDEO_FOLDER),
            "anno_file": str(folder / f"{split}-{name}.json"),
            "frame_fps": fps,
        }
        for name, kind in KINDS.items()
    )


def write_split(
    folder: Path, split: Split, fps: float, videos: Mapping[str, Sequence[Event]], rng: np.random.Generator
) -> None:
    """Writes both annotation files and, last, the list `folder/SPLIT.json` that names them."""
    grounding, captions = [], {}
    for name, events in videos.items():
        spans: dict[str, list[list[float]]] = {}
        for event in events:
            if event.query is not None:
                spans.setdefault(event.query, []).append([event.start, event.end])
        grounding += [{"video_uid": name, "query": query, "timestamps": at} for query, at in spans.items()]
        captions[name] = {"0": [_caption(event, rng) for event in events]}
    listed = datasets(folder, split, fps)
    for entry, annotations in zip(listed, (grounding, captions), strict=True):
        write_json(Path(entry["anno_file"]), annotations)
    write_json(folder / f"{split}.json", listed)


def _caption(event: Event, rng: np.random.Generator) -> dict[str, Any]:
    time = event.start + rng.uniform(0.5, 0.75) * (event.end - event.start)
    return {"text": event.caption, "time": round(time, 3), "timespan": [event.start, event.end]}


def texts() -> list[str]:
    """Gives every query and caption."""
    return [text for colour in COLOURS for text in _query_and_caption(colour)]


def render(folder: Path) -> None:
    """Writes the videos and their annotations, unless an earlier call has finished doing so."""
    if all((folder / f"{split}.json").exists() for split in VIDEOS):
        return
    rng = np.random.default_rng(0)
    for split, count in VIDEOS.items():
        videos = {}
        for number in range(count):
            name = f"{split}-{number:03}.mp4"
            frames, videos[name] = _scene(rng)
            write_video(folder / VIDEO_FOLDER / name, frames, SOURCE_FPS, {"preset": "veryfast", "crf": "18"})
        write_split(folder, split, FRAME_FPS, videos, rng)


def _query_and_caption(colour: str) -> tuple[str, str]:
    return f"the {colour} shape", f"a {colour} shape moves"


def _scene(rng: np.random.Generator) -> tuple[np.ndarray, list[Event]]:
    """Each shape has a colour of its own, so that no query can be answered without reading it."""
    frames = np.full((SECONDS * SOURCE_FPS, SIDE, SIDE, 3), BACKGROUND, np.uint8)
    events = []
    colours = rng.permutation(list(COLOURS))[:EVENTS].tolist()
    for colour, (start, end) in zip(colours, _spans(rng), strict=True):
        _draw(frames[int(start * SOURCE_FPS) : int(end * SOURCE_FPS)], COLOURS[colour], rng)
        events.append(Event(start, end, *_query_and_caption(colour)))
    return frames, events


def _spans(rng: np.random.Generator) -> list[tuple[float, float]]:
    """Draws spans of 2 to 3 s with gaps between. They lie on the frame grid, so every frame's label is exact."""
    lengths = rng.integers(2 * FRAME_FPS, 3 * FRAME_FPS, EVENTS, endpoint=True)
    spare = SECONDS * FRAME_FPS - lengths.sum() - (EVENTS - 1)
    starts = np.sort(rng.integers(0, spare, EVENTS, endpoint=True)) + np.cumsum(lengths + 1) - lengths - 1
    return [(int(at) / FRAME_FPS, int(at + n) / FRAME_FPS) for at, n in zip(starts, lengths, strict=True)]


def _draw(frames: np.ndarray, colour: tuple[int, int, int], rng: np.random.Generator) -> None:
    """Draws a regular polygon that turns as it moves along a line."""
    radius = rng.uniform(0.32, 0.4) * SIDE
    corners = rng.choice([4, 5, 6, 32])
    angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
    start, end = rng.uniform(radius, SIDE - radius, (2, 2))
    for frame, progress in zip(frames, np.linspace(0, 1, len(frames)), strict=True):
        outline = radius * np.stack([np.cos(angles + progress), np.sin(angles + progress)], axis=1)
        cv2.fillConvexPoly(frame, (start + progress * (end - start) + outline).astype(np.int32), colour)
