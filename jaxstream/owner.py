"""Keeps two processes out of one folder, without file locks, which shared disks and buckets may lack.

The owner rewrites a small file every few seconds. A file that has stopped changing belongs to a dead run.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

import psutil

from jaxstream import console
from jaxstream.errors import UserError
from jaxstream.files import write_json

FILE = "owner.json"
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0


class Owner:
    def __init__(
        self, folder: Path, setting: str = "run_dir", *, guarded: Path | None = None, advice: str = ""
    ) -> None:
        """`setting` is how the user names the folder. A lease that is kept outside its folder names that `guarded`."""
        self._path, self._guarded = folder / FILE, guarded or folder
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
