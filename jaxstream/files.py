"""File writes that a kill cannot leave half done, and reads that fail clearly."""

import contextlib
import functools
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import psutil

from jaxstream import console
from jaxstream.errors import UserError

PARTIAL_SUFFIX = ".partial"
_WESTERN = "windows-1252"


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


def read_typed(path: Path) -> str:
    """Text that a person saved: UTF-16 or UTF-8 by its byte order mark, else UTF-8 if it is valid, else Windows-1252.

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


LEASE_FILE = "owner.json"
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0


class Lease:
    def __init__(
        self, folder: Path, setting: str = "run_dir", *, guarded: Path | None = None, advice: str = ""
    ) -> None:
        """`setting` is how the user names the folder. A lease that is kept outside its folder names that `guarded`."""
        self._path, self._guarded = folder / LEASE_FILE, guarded or folder
        self._advice = advice or f"stop that run, or set another {setting}"
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "started": _start_time(os.getpid())}
        self._token = uuid.uuid4().hex
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        if (other := self._read()) and self._is_alive(other):
            raise self._refusal(other)
        self._write()
        time.sleep(0.05)  # of two that start together, the later write wins
        self.check()
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._heart.join()
        if self._read().get("token") == self._token:
            self._path.unlink()

    def check(self) -> None:
        """Raises if another process has taken the folder, as it may after this one was frozen for long."""
        if (other := self._read()) and other.get("token") != self._token:
            raise self._refusal(other)

    def _refusal(self, other: dict[str, Any]) -> UserError:
        who = f"process {other.get('pid')} on {other.get('host')}"
        return UserError(f"{self._guarded} is in use by {who}; {self._advice}")

    def _is_alive(self, other: dict[str, Any]) -> bool:
        if other.get("host") == self._me["host"]:
            return other.get("started") is not None and other["started"] == _start_time(other["pid"])
        console.say(f"{other.get('host')} last ran in {self._guarded}; watching whether it still does")
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and self._read() == other:
            time.sleep(BEAT_SECONDS / 4)
        return self._read() not in ({}, other)

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def _write(self) -> None:
        write_json(self._path, self._me | {"token": self._token, "time": time.time()})

    def _beat(self) -> None:
        with contextlib.suppress(UserError):
            while not self._leaving.wait(BEAT_SECONDS):
                with contextlib.suppress(OSError):  # a full disk is for the loop to report
                    self.check()
                    self._write()


def _start_time(pid: int) -> float | None:
    """Seconds from boot to the start of a live process, which tells it from a later one with its number."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 1)
    return None
