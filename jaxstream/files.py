"""File writes that a kill cannot leave half done, and JSON reads that fail clearly."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from jaxstream.errors import UserError

PARTIAL_SUFFIX = ".partial"


def cache_home() -> Path:
    """The folder for everything that jaxstream can compute again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxstream"
    return Path(os.environ.get("JAXSTREAM_CACHE") or default)


def local_path(place: str | Path) -> Path:
    """Where to write. As a path, `gs://bucket` would be a folder on this disk, and be lost with the machine."""
    if re.match(r"[a-z][a-z0-9+]+:/", str(place), re.IGNORECASE):
        raise UserError(f"{place} is a URL; mount the bucket and give its path")
    return expanded(place)


def expanded(place: str | Path) -> Path:
    return Path(os.path.expanduser(place))  # noqa: PTH111 - Path's own raises for a name such as ~scores


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole. Safe under several writers."""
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


def read_json(path: Path) -> Any:
    try:
        return parse_json(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object, {{...}}")
    return value


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    """Refuses stored data whose format version this release does not read."""
    stored = read_object(path)
    if (found := stored.get("format")) != supported:
        raise UserError(f"{path} has format version {found}, and this jaxstream reads {supported}; upgrade it")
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
