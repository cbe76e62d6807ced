"""Writes that a kill cannot leave half done and that spare others' files, and reads that fail clearly."""

import functools
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from jaxstream import console
from jaxstream.errors import UserError, option

PARTIAL_SUFFIX = ".partial"
PLOT_SOFTWARE = "jaxstream"

_HEAD_BYTES = 2**20

_WESTERN = "windows-1252"


def cache_home() -> Path:
    """Returns the folder for everything that jaxstream can compute again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxstream"
    return Path(os.environ.get("JAXSTREAM_CACHE") or default)


def local_path(place: str | Path) -> Path:
    """Refuses a URL as a place to write. As a path, `gs://bucket` would be a folder on this machine's disk."""
    if re.match(r"[a-z][a-z0-9+]+:/", str(place), re.IGNORECASE):
        raise UserError(f"{place} is a URL; mount the bucket and give its path")
    return expanded(place)


def expanded(place: str | Path) -> Path:
    return Path(os.path.expanduser(place))  # noqa: PTH111 - Path's own raises for a name such as ~scores


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole. Several writers may do so at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None


def read_typed(path: Path) -> str:
    """Reads text that a person saved: by its byte order mark, else as UTF-8 if that is valid, else as Windows-1252.

    Statistical detectors are of no use here: on a sheet with few accents they pick the wrong code page.
    """
    from bs4.dammit import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", _WESTERN])
    if not decoded.markup:  # It held only a byte order mark.
        return ""
    if decoded.contains_replacement_characters or not (decoded.original_encoding or "utf").startswith("utf"):
        lines = [line.decode(errors="replace") for line in content.splitlines()]
        fits = {number: "\ufffd" not in line for number, line in enumerate(lines, 1) if not line.isascii()}
        if any(fits.values()) and (bad := [number for number in fits if not fits[number]]):
            raise UserError(f"{path}: line {bad[0]} is not UTF-8, though other lines are; retype it and save as UTF-8")
        if decoded.original_encoding != _WESTERN:
            raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
        _say_once(f"{path} is not UTF-8, so it is read as Windows-1252. Save any other code page as UTF-8")
    return (decoded.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n")


_say_once = functools.cache(console.say)


def read_json(path: Path, read: Callable[[Path], str] = read_text) -> Any:
    try:
        return parse_json(read(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object, {{...}}")
    return value


def read_versioned(path: Path, latest: int) -> dict[str, Any]:
    """Every release reads all earlier versions of a format, and refuses later ones."""
    stored = read_object(path)
    if (found := stored.get("format")) is None:
        raise UserError(f"{path} has no `format` number, so jaxstream did not write it; use another folder, or add one")
    if found not in range(1, latest + 1):
        raise UserError(f"{path} has format version {found}, and this jaxstream reads up to {latest}; upgrade it")
    return stored


def parse_json(text: str) -> Any:
    """Raises ValueError also for a key with two values, where `json` would keep the last in silence."""
    return json.loads(text, object_pairs_hook=_without_loss)


def _without_loss(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value is not result[key] and value != result[key]:
                raise ValueError(f"the key {key!r} comes twice in one object, with different values")
    return result


def check_ours(path: Path, name: str, is_ours: Callable[[Path], bool]) -> None:
    """A command may replace only its own earlier output unasked. An empty file, a pipe or a device holds nothing."""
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
