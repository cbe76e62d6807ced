"""Finds whether items show videos that a calibration was fitted on, however two files of annotations name them."""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxstream.evaluation.cases import Case
from jaxstream.weights.calibration import Videos, anonymous, short_digest

_BYTES_COMPARED = 1 << 16


def identities(videos: Iterable[tuple[str, Path | None]]) -> Videos:
    """Takes each video's name and path, and returns what a calibration stores to know them again."""
    return {name: content for video in sorted(videos, key=str) for name, content in _identity(*video).items()}


def shared_videos(cases: Iterable[Case], videos: Videos) -> set[str]:
    """Returns the cases' videos that are among these, by content where both files were seen, or else by name."""
    contents, found = set(videos.values()) - {None}, set()
    for video, path in {case.video_and_path for case in cases}:
        names = _identity(video, path)
        for name, content in {**names, **anonymous(names)}.items():
            if content in contents or (name in videos and None in (content, videos[name])):
                found.add(video)
    return found


def _identity(video: str, path: Path | None) -> Videos:
    if not path:
        return {video: None}
    try:
        with path.open("rb") as file:
            content = short_digest(b"%d " % path.stat().st_size + file.read(_BYTES_COMPARED))
    except OSError:
        content = None
    return dict.fromkeys([video, short_digest(os.fsencode(os.path.realpath(path)))], content)
