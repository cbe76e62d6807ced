"""Whether items show videos that a calibration was fitted on, however two files of annotations name them."""

import hashlib
import os
from collections.abc import Iterable, Mapping

from jaxstream.metrics.case import Case

Videos = Mapping[str, str | None]
"""Each name of some videos, with a digest of the file where it was at hand. Real paths are digested too."""

_BYTES_COMPARED = 1 << 16


def videos_of(cases: Iterable[Case]) -> Videos:
    return {name: content for case in _distinct(cases) for name, content in _identity(case).items()}


def among(cases: Iterable[Case], videos: Videos) -> set[str]:
    """The cases' videos that are among these: by content where both files were seen, or else by name."""
    contents = set(videos.values()) - {None}
    return {
        case.video
        for case in _distinct(cases)
        for name, content in _identity(case).items()
        if content in contents or (name in videos and None in (content, videos[name]))
    }


def _distinct(cases: Iterable[Case]) -> Iterable[Case]:
    return {(case.video, case.item.path): case for case in cases}.values()


def _identity(case: Case) -> Videos:
    if not (path := case.item.path):
        return {case.video: None}
    try:
        with path.open("rb") as file:
            content = _digest(b"%d " % path.stat().st_size + file.read(_BYTES_COMPARED))
    except OSError:
        content = None
    return dict.fromkeys([case.video, _digest(os.fsencode(os.path.realpath(path)))], content)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
