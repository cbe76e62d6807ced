"""Rows in a fixed order from Grain's worker processes, which are started again if they die or hang."""

import contextlib
import functools
import math
import multiprocessing
import multiprocessing.resource_tracker
import os
import queue
import resource
import shutil
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import grain
import numpy as np
import psutil
from absl import flags

from jaxstream import console
from jaxstream.data.clip_reader import LoadedClip
from jaxstream.errors import UserError

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_TRIES = 3
_SHARED_MEMORY = Path("/dev/shm")
_ROWS_A_WORKER = 5  # two queued, one in the making, and those on their way out
_WORKER_BYTES = 2**28  # its interpreter, libraries and decoder
_FILES_A_WORKER = 32  # its pipes, and two for each of its arrays in shared memory
_SMALL_ARRAY_BYTES = 2**16
_BATCHES_QUEUED = 2
_BATCHES_HELD = _BATCHES_QUEUED + 2  # with the one being copied to the devices, and the one before it


def _prepare_worker(*_: int) -> None:
    """A worker leaves stopping to its parent, which has a checkpoint to save first, and never outlives it."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    cv2.setNumThreads(1)
    threading.Thread(target=follow_parent, daemon=True).start()


def _start_tracker() -> None:
    """Starts the process that frees shared memory at exit. Starting it later would undo `_drain`'s signal mask.

    Freeing the rows that Grain still holds is its job, and nothing to warn the user of.
    """
    before = os.environ.get("PYTHONWARNINGS", "")
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    try:
        multiprocessing.resource_tracker.ensure_running()
    finally:
        os.environ["PYTHONWARNINGS"] = before


class _Feed:
    """One set of workers, drained by a thread so that the reader can give up on them."""

    def __init__(
        self, read: Callable[[int], LoadedClip], positions: range, workers: int, batch: int, copies: bool
    ) -> None:
        self.positions, self._copies = positions, copies
        self.rows: queue.Queue[LoadedClip | Exception] = queue.Queue(maxsize=_BATCHES_QUEUED * batch)
        self._closing = threading.Event()
        self._others = set(multiprocessing.active_children())
        dataset = grain.MapDataset.range(positions.start, positions.stop).map(read)
        self._dataset = dataset.to_iter_dataset(grain.ReadOptions(0, 0))
        if workers:
            pipe_small_arrays = grain.experimental.DatasetOptions(min_shm_size=_SMALL_ARRAY_BYTES)
            self._dataset = grain.experimental.WithOptionsIterDataset(self._dataset, pipe_small_arrays)
            options = grain.MultiprocessingOptions(min(workers, len(positions)), per_worker_buffer_size=2)
            self._dataset = self._dataset.mp_prefetch(options, worker_init_fn=_prepare_worker)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def _drain(self) -> None:
        # Workers inherit this mask, so a signal to the whole process group misses them even as they start.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            with contextlib.closing(iter(self._dataset)) as rows:
                for row in map(_copied, rows) if self._copies else rows:
                    if not self._offer(row):
                        break
        except Exception as error:
            self._offer(error)

    def _offer(self, item: LoadedClip | Exception) -> bool:
        while not self._closing.is_set():
            with contextlib.suppress(queue.Full):
                self.rows.put(item, timeout=0.05)
                return True
        return False

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=3)
        for worker in set(multiprocessing.active_children()) - self._others:
            if worker.name.startswith("grain"):
                worker.kill()
        self._thread.join(timeout=2)


def _copied(row: LoadedClip) -> LoadedClip:
    return LoadedClip._make(np.array(x) if isinstance(x, np.ndarray) else x for x in row)


def _free_shared_memory() -> float:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else math.inf


def affordable_workers(wanted: int, row_bytes: int) -> int:
    """How many workers there is room for. One that finds shared memory full is killed without a word."""
    each = max(1, _ROWS_A_WORKER * row_bytes)
    rooms = {
        str(_SHARED_MEMORY): (_free_shared_memory(), each),
        "This host's memory": (psutil.virtual_memory().available // 2, each + _WORKER_BYTES),
    }
    workers, name = min((int(min(wanted, free / cost)), name) for name, (free, cost) in rooms.items())
    if workers < wanted:
        needed = wanted * rooms[name][1] / 1e9
        console.say(f"{name} has room for {workers} of {wanted} data workers; all would need {needed:.2g} GB")
    return workers


def _allow_open_files(count: int) -> None:
    """The usual soft limit of 1,024 would stop a host with more than some thirty workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


class Loader:
    """Gives `read(0)` to `read(count - 1)` in turn, to a reader that takes `batch` of them at a time.

    A row's large arrays stay in the shared memory that its worker wrote them to, until the reader lets them go.
    Only where that is too small for some batches of `row_bytes` are they copied out of it.
    """

    def __init__(
        self,
        read: Callable[[int], LoadedClip],
        count: int,
        workers: int,
        timeout: float,
        batch: int = 1,
        row_bytes: int = 0,
    ) -> None:
        if not flags.FLAGS.is_parsed():
            flags.FLAGS.mark_as_parsed()  # Grain keeps its settings in absl's flags
        _start_tracker()
        _allow_open_files(256 + _FILES_A_WORKER * workers + 4 * _BATCHES_HELD * batch)
        needed = (_ROWS_A_WORKER * workers + _BATCHES_HELD * batch) * row_bytes
        copies = workers > 0 and _free_shared_memory() < needed
        self._start_feed = functools.partial(_Feed, read, workers=workers, batch=batch, copies=copies)
        self._count, self._timeout = count, timeout
        self._position = 0
        self._lost_last = False
        self._feed = self._start_feed(range(count)) if count else None
        self.waited = 0.0
        """Seconds spent waiting for rows."""

    def next(self, while_waiting: Callable[[], None] = lambda: None) -> LoadedClip:
        """The next row. One that keeps killing or stalling its worker comes back as failed."""
        began = time.monotonic()
        if self._feed and self._position not in self._feed.positions:
            self.close()
        for attempt in range(1, _TRIES + 1):
            # The last try is of this row alone, since a later one may be what kills the worker.
            positions = range(self._position, self._position + 1 if attempt == _TRIES else self._count)
            self._feed = self._feed or self._start_feed(positions)
            outcome = self._wait(self._feed, while_waiting)
            if isinstance(outcome, LoadedClip):
                self._lost_last = False
                break
            self.close()
            console.say(f"Starting the data workers again: {outcome}")
        else:
            if self._lost_last:
                raise UserError(
                    f"the data workers keep failing ({outcome}). Check the disk, call train() under "
                    '`if __name__ == "__main__":`, or set loader.workers=0'
                )
            self._lost_last = True
            outcome = LoadedClip(error=f"reading it stopped a data worker {_TRIES} times: {outcome}")
        self._position += 1
        self.waited += time.monotonic() - began
        return outcome

    def _wait(self, feed: _Feed, while_waiting: Callable[[], None]) -> LoadedClip | str:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            try:
                item = feed.rows.get(timeout=0.2)
            except queue.Empty:
                while_waiting()
            else:
                return item if isinstance(item, LoadedClip) else f"{type(item).__name__}: {item}".split(". ")[0]
        return f"no row came in {self._timeout:g} s (loader.timeout_seconds)"

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed = None
