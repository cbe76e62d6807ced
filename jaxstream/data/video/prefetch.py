"""Decoding in threads, ahead of whoever uses the frames."""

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

T = TypeVar("T")

STRIPE_FRAMES = 64
LEAST_STRIPE_SECONDS = 16
"""Each stripe is decoded from the keyframe before it, which may lie ten seconds back."""
MOST_THREADS = 8


class Prefetcher(Iterator[T]):
    """Draws and prepares up to `most` frames in a thread. An error comes in its place, after those before it."""

    def __init__(self, frames: Iterable[np.ndarray], prepare: Callable[[np.ndarray], T], most: int) -> None:
        self._drawn: queue.Queue[T | Exception] = queue.Queue(most)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, args=(frames, prepare), daemon=True)
        self._thread.start()

    def _draw(self, frames: Iterable[np.ndarray], prepare: Callable[[np.ndarray], T]) -> None:
        try:
            for rgb in frames:
                self._drawn.put(prepare(rgb))
                if self._closed.is_set():
                    return
            self._drawn.put(StopIteration())
        except Exception as error:
            self._drawn.put(error)
        finally:
            if isinstance(frames, Generator):  # No other thread can tell when it is safe to.
                frames.close()

    def __next__(self) -> T:
        item = StopIteration() if self._closed.is_set() else self._drawn.get()
        if isinstance(item, Exception):
            self._closed.set()
            raise item
        return item

    def close(self) -> None:
        self._closed.set()
        while not self._drawn.empty():  # frees a thread that waits to put
            self._drawn.get()
        self._thread.join()


def read_in_stripes(
    path: Path,
    fps: Fraction,
    prepare: Callable[[np.ndarray], T],
    cores: int,
    *,
    published: bool = False,
    fit: int | None = None,
) -> Generator[T, None, None]:
    """A file's frames as `read_frames` gives them, from threads that each take every nth stretch of it.

    The threads `prepare` each frame, which should make it small, as a whole stretch of them may wait.
    """
    stripe_seconds = STRIPE_FRAMES / fps
    with closing(Container(path)) as source:
        worth_it = source.seekable and stripe_seconds >= LEAST_STRIPE_SECONDS
        threads = min(cores, MOST_THREADS, math.ceil(source.claimed_seconds() / stripe_seconds)) if worth_it else 1
    threads = max(1, threads)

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
