"""Knows our own earlier output, which a command may replace unasked, from any other file."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxstream.errors import UserError, option
from jaxstream.files import local_path

PLOT_SOFTWARE = "jaxstream"

_HEAD_BYTES = 2**20


def check_ours(path: Path, name: str, is_ours: Callable[[Path], bool]) -> None:
    """An empty file, a pipe or a device holds nothing to lose."""
    if path.is_file() and path.stat().st_size and not is_ours(path):
        raise UserError(
            f"{name} {path} exists, and is not an earlier output of this option; name another, or give "
            + option("overwrite", True)
        )


def writable(
    place: str | os.PathLike,
    name: str,
    is_ours: Callable[[Path], bool],
    overwrite: bool,
    suffix: str | None = None,
    video: Path | None = None,
) -> Path:
    """Gives the path for the output of option `name`, once it is sure that writing there works and loses nothing."""
    path = local_path(os.fspath(place))
    if video and os.path.realpath(path) == os.path.realpath(video):
        raise UserError(f"{option(name, path)} would overwrite the video")
    if suffix and path.suffix.lower() != suffix:
        raise UserError(f"{option(name, path)}: the name must end in {suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"{option(name, path)}: {'is a folder' if path.is_dir() else 'cannot be written'}")
    if not overwrite:
        check_ours(path, option(name), is_ours)
    return path


def is_scores(path: Path) -> bool:
    """A line of `watch` has a time and scores with all their digits. A person's labels have text or round numbers."""
    line = _first_object(path)
    scores = [value for key, value in line.items() if key not in ("time", "query", "reply")]
    are_scores = "time" in line and all(isinstance(value, float) for value in scores)
    return are_scores and any(round(value, 6) != value for value in scores)


def is_submission(path: Path) -> bool:
    return _first_object(path).keys() == {"qid", "query", "vid", "pred_relevant_windows", "pred_saliency_scores"}


def is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        return b"tEXtSoftware\0" + PLOT_SOFTWARE.encode() in file.read(256)


def _first_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            line = json.loads(file.readline(_HEAD_BYTES))
    except ValueError:
        return {}
    return line if isinstance(line, dict) else {}
