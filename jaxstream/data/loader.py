"""Loads each row's cached features and decoded frames, in a fixed order, from Grain's worker processes.

Workers that die or hang are started again.
"""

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import grain
import numpy as np
import psutil
import pydantic
from absl import flags

from jaxstream import console
from jaxstream.data.example import Clip
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.geometry import FrameGeometry
from jaxstream.data.video import Prefetcher, read_clip
from jaxstream.data.video.container import VideoError
from jaxstream.errors import UserError

_CLIP = pydantic.TypeAdapter[Clip | None](Clip | None)
_RETRY_SECONDS = (0.2, 1.0)  # A shared disk or a bucket may fail for a moment.
_TRIES = 3
_SHARED_MEMORY = Path("/dev/shm")
_ROWS_PER_WORKER = 5  # Two are queued, one is being read, and the rest are on their way out.
_WORKER_BYTES = 2**28  # This covers a worker's interpreter, libraries and decoder.
_FILES_PER_WORKER = 32  # A worker has its pipes, and two files for each of its arrays in shared memory.
_SMALL_ARRAY_BYTES = 2**16
_BATCHES_QUEUED = 2
_BATCHES_HELD = _BATCHES_QUEUED + 2  # The batch being copied to the devices and the one before it are held too.


@dataclass(frozen=True)
class ClipTable:
    """The clips in the order of loading, in files that all workers map into memory."""

    folder: Path

    @classmethod
    def write(cls, folder: Path, clips: Sequence[Clip | None], order: np.ndarray) -> Self:
        """`order` holds indices into `clips`, and -1 for no clip."""
        texts = [_CLIP.dump_json(clip) for clip in (*clips, None)]
        ends = np.cumsum([len(text) for text in texts])
        np.save(folder / "text.npy", np.frombuffer(b"".join(texts), np.uint8))
        np.save(folder / "spans.npy", np.stack([np.r_[0, ends[:-1]], ends], axis=1))
        np.save(folder / "order.npy", order)
        return cls(folder)

    def __getitem__(self, position: int) -> Clip | None:
        text, spans, order = _mapped(self.folder)
        start, stop = spans[order[position]]
        return _CLIP.validate_json(text[start:stop].tobytes())


@functools.lru_cache(maxsize=1)
def _mapped(folder: Path) -> list[np.ndarray]:
    return [np.load(folder / f"{name}.npy", mmap_mode="r", allow_pickle=False) for name in ("text", "spans", "order")]


class LoadedClip(NamedTuple):
    """What a worker read for one row. A row without a clip has no field set, and a failed one has only `error`."""

    features: np.ndarray | None = None
    """These are the raw bits of each frame's features, with zeros for the `missing`. It is None if all are missing."""
    missing: np.ndarray | None = None
    """These are the indices, within the clip, of the frames that the cache lacks."""
    frames: np.ndarray | None = None
    """These are the missing frames' pixels."""
    cache_entry: Path | None = None
    error: str | None = None
    damaged: Path | None = None
    """This file of the cache was found damaged. Its frames are among the `missing`."""
    first: int = 0
    """The cache knows the clip's first frame by this index."""


@dataclass(frozen=True)
class ClipReader:
    clips: ClipTable
    geometry: FrameGeometry
    feature_bits: np.dtype
    """This unsigned integer type is as wide as a feature, since NumPy's files know no bfloat16."""
    cache: FeatureCache | None

    def __call__(self, position: int) -> LoadedClip:
        clip = self.clips[position]
        if clip is None or not clip.count:
            return LoadedClip()
        for pause in (*_RETRY_SECONDS, 0):
            try:
                return self._read(clip)
            except VideoError as error:
                cause = str(error)
            except OSError as error:
                cause = f"{clip.path}: {error.strerror}"
            time.sleep(pause)
        return LoadedClip(error=cause)

    def _read(self, clip: Clip) -> LoadedClip:
        row, missing = LoadedClip(), np.arange(clip.count)
        if self.cache:
            entry = self.cache.entry(clip)
            features = np.zeros((clip.count, *self.geometry.features), self.feature_bits)
            damaged: list[Path] = []
            found = self.cache.migrate(entry, clip, features, damaged.append)
            found = self.cache.read(entry, clip.indices, features, damaged.append, found)
            row = LoadedClip(features if found.any() else None, cache_entry=entry, damaged=next(iter(damaged), None))
            missing = missing[~found]
        if not len(missing):
            return row
        width, height = size = self.geometry.size_for(clip.aspect)
        frames = np.empty((len(missing), height, width, 3), np.uint8)
        indices = (clip.first + missing).tolist()
        for place, frame in enumerate(read_clip(clip, size, indices, self.geometry.resize, self.geometry.fit)):
            frames[place] = frame
        return row._replace(missing=missing, frames=frames, first=clip.first)


def _prepare_worker(*_: int) -> None:
    """A worker leaves stopping to its parent, which has a checkpoint to save first, and never outlives it."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    cv2.setNumThreads(1)
    threading.Thread(target=follow_parent, daemon=True).start()


def _start_tracker() -> None:
    """Starts the process that frees shared memory at exit. Starting it later would undo the workers' signal mask.

    Freeing the rows that Grain still holds is its job, and nothing to warn the user of.
    """
    before = os.environ.get("PYTHONWARNINGS", "")
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    try:
        multiprocessing.resource_tracker.ensure_running()
    finally:
        os.environ["PYTHONWARNINGS"] = before


def _iterate(dataset: grain.IterDataset) -> Iterator[LoadedClip]:
    # Workers inherit this thread's mask, so a signal to the whole process group misses them even as they start.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    with closing(iter(dataset)) as rows:
        yield from rows


def _free_shared_memory() -> float:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else math.inf


def affordable_workers(wanted: int, row_bytes: int) -> int:
    """Returns how many workers there is room for. One that finds shared memory full is killed with no message."""
    each = max(1, _ROWS_PER_WORKER * row_bytes)
    rooms = {
        str(_SHARED_MEMORY): (_free_shared_memory(), each),
        "This host's memory": (psutil.virtual_memory().available // 2, each + _WORKER_BYTES),
    }
    workers, name = min((int(min(wanted, free / cost)), name) for name, (free, cost) in rooms.items())
    if workers < wanted:
        needed = wanted * rooms[name][1] / 1e9
        console.say(f"{name} has room for {workers} of {wanted} data workers; all would need {needed:.2g} GB")
    return workers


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
            flags.FLAGS.mark_as_parsed()  # Grain keeps its settings in absl's flags.
        _start_tracker()
        # The usual soft limit of 1,024 open files would stop a host with more than some thirty workers.
        files = 256 + _FILES_PER_WORKER * workers + 4 * _BATCHES_HELD * batch
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files if hard < 0 else min(files, hard), hard))
        self._read, self._count, self._workers, self._timeout, self._batch = read, count, workers, timeout, batch
        needed = (_ROWS_PER_WORKER * workers + _BATCHES_HELD * batch) * row_bytes
        self._copies = workers > 0 and _free_shared_memory() < needed
        self._position = 0
        self._last_row_failed = False
        self._rows = self._start_workers(count) if count else None
        self.waited = 0.0
        """The reader has spent this many seconds waiting for rows."""

    def _start_workers(self, stop: int) -> Prefetcher[LoadedClip]:
        """A thread drains the workers, so that the reader can give up on them."""
        dataset = grain.MapDataset.range(self._position, stop).map(self._read).to_iter_dataset(grain.ReadOptions(0, 0))
        if self._workers:
            pipe_small_arrays = grain.experimental.DatasetOptions(min_shm_size=_SMALL_ARRAY_BYTES)
            dataset = grain.experimental.WithOptionsIterDataset(dataset, pipe_small_arrays)
            options = grain.MultiprocessingOptions(min(self._workers, stop - self._position), per_worker_buffer_size=2)
            dataset = dataset.mp_prefetch(options, worker_init_fn=_prepare_worker)
        self._other_children = set(multiprocessing.active_children())
        return Prefetcher(_iterate(dataset), self._copy_if_needed, _BATCHES_QUEUED * self._batch)

    def _copy_if_needed(self, row: LoadedClip) -> LoadedClip:
        return LoadedClip._make(np.array(x) if isinstance(x, np.ndarray) else x for x in row) if self._copies else row

    def next(self, while_waiting: Callable[[], None] = lambda: None) -> LoadedClip:
        """Returns the next row. One that keeps killing or stalling its worker comes back as failed."""
        began = time.monotonic()
        for attempt in range(1, _TRIES + 1):
            # The last try is of this row alone, since a later one may be what kills the worker.
            is_alone = attempt == _TRIES
            self._rows = self._rows or self._start_workers(self._position + 1 if is_alone else self._count)
            outcome = self._wait(self._rows, while_waiting)
            if is_alone or isinstance(outcome, str):
                self.close()
            if isinstance(outcome, LoadedClip):
                self._last_row_failed = False
                break
            console.say(f"Starting the data workers again: {outcome}")
        else:
            if self._last_row_failed:
                raise UserError(
                    f"the data workers keep failing ({outcome}). Check the disk, call train() under "
                    '`if __name__ == "__main__":`, or set loader.workers=0'
                )
            self._last_row_failed = True
            outcome = LoadedClip(error=f"reading it stopped a data worker {_TRIES} times: {outcome}")
        self._position += 1
        self.waited += time.monotonic() - began
        return outcome

    def _wait(self, rows: Prefetcher[LoadedClip], while_waiting: Callable[[], None]) -> LoadedClip | str:
        """Returns the next row, or why none came."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            try:
                return rows.get(timeout=0.2)
            except queue.Empty:
                pass
            except Exception as error:
                return f"{type(error).__name__}: {error}".split(". ")[0]
            while_waiting()
        return f"no row came in {self._timeout:g} s (loader.timeout_seconds)"

    def close(self) -> None:
        if self._rows:
            self._rows.close(timeout=3)
            for worker in set(multiprocessing.active_children()) - self._other_children:
                if worker.name.startswith("grain"):
                    worker.kill()
            self._rows.close(timeout=2)
        self._rows = None
