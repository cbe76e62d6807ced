"""The lease that keeps two processes out of one folder, on a local disk or a shared one."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

import filelock
import psutil

from jaxstream import console
from jaxstream.errors import UserError

LEASE_FILE = "owner.lock"
HEARTBEAT_SECONDS = 2.0
LEASE_SECONDS = 20.0


class Lease:
    """Keeps other processes, on any host, away from a folder. It ends with its process, even one that is killed."""

    def __init__(
        self, folder: Path, setting: str = "run_dir", *, guarded: Path | None = None, advice: str = ""
    ) -> None:
        """`setting` is how the user names the folder. A lease that is kept outside its folder names that `guarded`."""
        self._path, self._guarded = folder / LEASE_FILE, guarded or folder
        self._advice = advice or f"stop that run, or set another {setting}"
        self._lock = filelock.SoftFileLease(
            self._path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS, thread_local=False
        )

    def __enter__(self) -> Self:
        if not self._acquire(0.5):
            owner = self._lock.owner
            if owner is None or (owner.hostname == _host_name() and _is_zombie(owner.pid)):
                self._lock.force_break()  # filelock takes an empty file, and a zombie's, for that of a live process.
            elif owner.hostname == _host_name():
                raise self._refusal()
            else:
                console.say(f"{self._guarded} was last used by {_describe(owner)}; watching whether it still is")
            if not self._acquire(LEASE_SECONDS + HEARTBEAT_SECONDS):
                raise self._refusal()
        with self._path.open("rb") as file:
            os.fsync(file.fileno())  # On a shared disk, other hosts may not see the open file until it is synced.
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def check(self) -> None:
        """Raises if another process has taken the folder, as it may after this one was frozen for long."""
        if (owner := self._lock.owner) and owner.token != self._lock.token:
            raise self._refusal()
        if self._lock.compromise:  # filelock's heartbeat ends for good when its file is lost or its disk is long away.
            self._lock.release()
            self.__enter__()

    def _acquire(self, seconds: float) -> bool:
        with suppress(filelock.Timeout):
            self._lock.acquire(timeout=seconds)
        return self._lock.is_locked

    def _refusal(self) -> UserError:
        return UserError(f"{self._guarded} is in use by {_describe(self._lock.owner)}; {self._advice}")


def _describe(owner: filelock.OwnerRecord | None) -> str:
    return f"process {owner.pid} on {owner.hostname.partition('?pidns')[0]}" if owner else "another process"


def _host_name() -> str | None:
    """Returns this host's name as filelock records it, which tells containers apart. It has no public function."""
    with tempfile.TemporaryDirectory() as folder, filelock.SoftFileLease(Path(folder, LEASE_FILE)) as probe:
        return probe.owner and probe.owner.hostname


def _is_zombie(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return False
