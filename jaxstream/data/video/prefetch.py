"""Decodes frames in threads, ahead of the code that uses them."""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxstream.data.video import read_frames
from jaxstream.data.video.container import Container

S = TypeVar("S")
T = TypeVar("T")

STRIPE_FRAMES = 64
MIN_STRIPE_SECONDS = 16  # Each stripe is decoded from the keyframe before it, which may lie ten seconds back.
MAX_THREADS = 8


class Prefetcher(Iterator[T]):
    """Reads and prepares up to `depth` items ahead, in a thread. An error is raised after the items before it."""

    def __init__(self, items: Iterable[S], prepare: Callable[[S], T], depth: int) -> None:
        self._queue: queue.Queue[T | Exception] = queue.Queue(depth)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=(items, prepare), daemon=True)
        self._thread.start()

    def _fill(self, items: Iterable[S], prepare: Callable[[S], T]) -> None:
        try:
            for item in map(prepare, items):
                self._queue.put(item)
                if self._closed.is_set():
                    return
            self._queue.put(StopIteration())
        except Exception as error:
            self._queue.put(error)
        finally:
            if isinstance(items, Generator):  # No other thread can tell when it is safe to close it.
                items.close()

    def __next__(self) -> T:
        return self.get()

    def get(self, timeout: float | None = None) -> T:
        """Raises `queue.Empty` if no item comes in time."""
        item = StopIteration() if self._closed.is_set() else self._queue.get(timeout=timeout)
        if isinstance(item, Exception):
            self._closed.set()
            raise item
        return item

    def close(self, timeout: float | None = None) -> None:
        self._closed.set()
        while not self._queue.empty():  # This frees the thread if it is waiting for room.
            self._queue.get()
        self._thread.join(timeout)


def read_in_stripes(
    path: Path,
    fps: Fraction,
    prepare: Callable[[np.ndarray], T],
    cores: int,
    *,
    published: bool = False,
    fit: int | None = None,
) -> Generator[T, None, None]:
    """Yields a file's frames as `read_frames` does, from threads that each take every nth stripe of it.

    The threads `prepare` each frame, which should make it small, as a whole stripe of them may wait.
    """
    stripe_seconds = STRIPE_FRAMES / fps
    with closing(Container(path)) as source:
        stripes = math.ceil(source.claimed_seconds() / stripe_seconds)
    is_worth_it = source.seekable and stripe_seconds >= MIN_STRIPE_SECONDS
    threads = max(1, min(cores, MAX_THREADS, stripes)) if is_worth_it else 1

    def lane(number: int) -> Iterator[np.ndarray]:
        indices = (n for n in itertools.count() if n // STRIPE_FRAMES % threads == number)
        return read_frames(path, fps, indices, published=published, fit=fit)

    with ExitStack() as stack:
        lanes = [stack.enter_context(closing(Prefetcher(lane(n), prepare, STRIPE_FRAMES))) for n in range(threads)]
        for frames in itertools.cycle(lanes):
            for _ in range(STRIPE_FRAMES):
                if (frame := next(frames, None)) is None:
                    return
                yield frame
