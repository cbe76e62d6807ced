"""Annotations, in the reference's formats, for videos that a program makes and so knows all about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxstream.files import write_json

Split = Literal["train", "validation"]
VIDEO_FOLDER = "videos"
KINDS = {"grounding": "GroundingStreamDataset", "captions": "DenseVideoCaptioningStreamDataset"}


@dataclass(frozen=True)
class Event:
    """Something on show from `start` up to `end` seconds. With no query it gets only its caption."""

    start: float
    end: float
    query: str | None
    caption: str


def entries(folder: Path, split: Split, fps: float) -> tuple[dict[str, Any], ...]:
    """A split's data sets, as the reference lists them."""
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
    folder: Path, split: Split, fps: float, videos: Mapping[str, Sequence[Event]], random: np.random.Generator
) -> None:
    """Writes both annotation files and, last, the list `folder/SPLIT.json` that names them."""
    grounding, captions = [], {}
    for name, events in videos.items():
        spans: dict[str, list[list[float]]] = {}
        for event in events:
            if event.query is not None:
                spans.setdefault(event.query, []).append([event.start, event.end])
        grounding += [{"video_uid": name, "query": query, "timestamps": at} for query, at in spans.items()]
        captions[name] = {"0": [_caption(event, random) for event in events]}
    listed = entries(folder, split, fps)
    for entry, annotations in zip(listed, (grounding, captions), strict=True):
        write_json(Path(entry["anno_file"]), annotations)
    write_json(folder / f"{split}.json", listed)


def _caption(event: Event, random: np.random.Generator) -> dict[str, Any]:
    time = event.start + random.uniform(0.5, 0.75) * (event.end - event.start)
    return {"text": event.caption, "time": round(time, 3), "timespan": [event.start, event.end]}
