"""Reads videos. A video is a local file, or a folder of images with a frame rate.

`sampler` chooses the frame for each time, and `display` turns it into RGB. With `published`, both act as the papers'
code does: a frame may come any time late, and neither the colours nor the aspect ratio are corrected.
"""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import av
import numpy as np

from jaxstream.data.example import Clip
from jaxstream.data.video.container import Container, ImageFolder, VideoError, open_source, time_of
from jaxstream.data.video.display import Renderer
from jaxstream.data.video.sampler import REACH, REORDER, FrameGrid, display_of, make_sampler
from jaxstream.data.video.transforms import degrade, letterbox

S = TypeVar("S")
T = TypeVar("T")

STRIPE_FRAMES = 64
MIN_STRIPE_SECONDS = 16  # Each stripe is decoded from the keyframe before it, which may lie ten seconds back.
MAX_THREADS = 8


@dataclass(frozen=True)
class VideoInfo:
    duration: Fraction
    """The seconds from the first frame to the end of the last, whatever the header claims."""
    width: int
    height: int
    """The size is that of the upright picture, in stored pixels."""
    stretch: Fraction = Fraction(1)
    """A player multiplies the aspect ratio by this, if the pixels are not square."""


def probe(path: str | Path, source_fps: Fraction | None = None, *, published: bool = False) -> VideoInfo:
    """Decodes the first frame and reads the last packets. Damage in between shows only when it is read.

    Colours that cannot be decoded are refused, unless the frames are to be read as `published`.
    """
    with closing(open_source(Path(path), source_fps)) as source:
        sampler = make_sampler(source, Fraction(1), Renderer(published))
        stored, shown = sampler.sizes()
        return VideoInfo(source.duration(), *stored, Fraction(*shown) / Fraction(*stored))


def read_frames(
    path: str | Path,
    fps: Fraction,
    indices: Iterable[int] | None = None,
    source_fps: Fraction | None = None,
    *,
    published: bool = False,
    fit: int | None = None,
) -> Generator[np.ndarray, None, None]:
    """Yields read-only RGB frames as a player shows them: all `ceil(duration × fps)`, or the ascending `indices`.

    They have the source's size. With `fit`, frames whose colours are mapped first shrink to that long side.
    """
    with closing(open_source(Path(path), source_fps)) as source:
        sampler = make_sampler(source, fps, Renderer(published, fit))
        for index in itertools.count() if indices is None else indices:
            rgb = sampler.frame(index)
            if rgb is None:
                return
            yield rgb


def read_clip(
    clip: Clip,
    size: int | tuple[int, int],
    indices: Sequence[int] | None = None,
    resize: Callable = letterbox,
    fit: int | None = None,
) -> Iterator[np.ndarray]:
    """Yields degraded and resized uint8 RGB frames, for ascending `indices` on the clip's grid.

    `fit` is as in `read_frames`, and by default the long side of `size`.
    """
    indices = [int(index) for index in (clip.indices if indices is None else indices)]
    if any(later < earlier for earlier, later in itertools.pairwise([0, *indices])):
        raise ValueError("frame indices must ascend from 0 or more")
    fit = None if clip.degradations else fit or int(np.max(size))  # Degradations act at the source's size.
    with closing(read_frames(clip.path, clip.fps, indices, clip.source_fps, fit=fit)) as frames:
        for index, rgb in itertools.zip_longest(indices, frames):
            if rgb is None:
                end, time = float(probe(clip.path, clip.source_fps).duration), float(index / clip.fps)
                raise VideoError(f"{clip.path}: ends at {end:.1f} s, before frame {index} at {time:.1f} s")
            yield resize(degrade(rgb, clip.degradations, index, clip.fps), size)


def frames_differ(
    path: str | Path, fps: Fraction, source_fps: Fraction | None = None, count: int | None = None
) -> bool:
    """Whether `read_frames` gives other frames with `published` than without, among the first `count` or all.

    It reads the packets' times and decodes only keyframes, unless a YCgCo tag must be checked. A damaged file is
    compared up to the damage, and one that cannot be opened raises `VideoError`.
    """
    with closing(open_source(Path(path), source_fps)) as source:
        grid = FrameGrid(source, fps)
        last = math.inf if count is None else grid.time(count - 1)
        times = range(source.end) if isinstance(source, ImageFolder) else _times_if_plain(source, fps, last)
    return times is None or any(grid.is_held(time, after) and time < last for time, after in itertools.pairwise(times))


def _times_if_plain(source: Container, fps: Fraction, last: Fraction | float) -> list[int] | None:
    """Returns the frames' ascending times up to about `last`, or None if a picture is not shown as it is stored."""
    display = display_of(source)
    if not display.picture(source.first_frame).is_plain:
        return None
    times, checked, beyond = [], 0, 0
    limit = last + REACH / source.tick
    with suppress(VideoError):  # Neither rule gives a frame after the damage.
        for packet in source.packets:
            time = time_of(packet)
            beyond += time > limit
            if beyond > REORDER:
                break
            if packet.is_discard or time < source.origin:
                continue
            times.append(time)
            # Colours and aspect ratios change only at keyframes. One between two sampled frames is enough.
            if packet.is_keyframe and not beyond and (index := math.ceil(source.seconds(time) * fps)) > checked:
                checked, frames = index, []
                with suppress(av.FFmpegError):
                    frames = source.codec.decode(packet) + source.codec.decode(None)
                source.codec.flush_buffers()
                display.update(packet)
                if not all(display.picture(frame).is_plain for frame in frames):
                    return None
    return sorted(times)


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
