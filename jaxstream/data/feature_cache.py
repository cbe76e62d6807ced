"""Keeps the vision tower's features on disk, so that a frame is decoded and encoded once.

A video, as one tower sees it, has a folder named by a hash of all that changes a feature. Each file in it
holds a run of frames, and appears whole or not at all, so writers need no lock and a kill leaves no harm.
A file is a NumPy array followed by a checksum for each frame, so a reader checks only the frames that it takes.
"""

import contextlib
import hashlib
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from jaxstream.data.example import Clip
from jaxstream.data.video import frames_differ
from jaxstream.files import PARTIAL_SUFFIX, replacing

FORMAT = 2
"""Raise this with any change to how frames or features are computed, or to the files."""
_UNCHECKED_FORMAT = 1
"""Its files have no checksums, and its frames were read by the `published` rule."""

_CHECKSUM = np.dtype("<u8")
_ZERO_RUN = 32  # No tower gives this many zeros in a row.
_ABSURD = 0x4F80  # These are the leading 16 bits of 2³² as float32 or bfloat16. Infinity and NaN lie above it.
_SPARE_DISK = 5 * 10**9  # This much is left for checkpoints.
_RECOUNTS = 50  # The other writers' files are counted this many times while the budget fills.
_ABANDONED_SECONDS = 3600


@dataclass
class FeatureCache:
    folder: Path
    budget: int
    """The budget is in bytes. When it is used up nothing more is added, and nothing is removed."""
    tower: str
    """This identifies the tower's weights, pooling and precision."""
    _used: int | None = field(default=None, init=False)
    _uncounted: int = field(default=0, init=False)

    def entry(self, clip: Clip) -> Path:
        """Returns the folder for this clip's video, as the video is now."""
        video = Path(clip.path).resolve()
        stats = [(file.name, file.stat()) for file in (sorted(video.iterdir()) if video.is_dir() else [video])]
        files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        key = ascii((str(video), files, clip.fps, clip.source_fps, clip.degradations, self.tower))
        return self.folder / f"v{FORMAT}" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def read(
        self,
        entry: Path,
        indices: range,
        out: np.ndarray,
        on_damage: Callable[[Path], None] = lambda _: None,
        found: np.ndarray | None = None,
    ) -> np.ndarray:
        """Fills `out` with the frames that the cache has, and returns a mask of them. Removes damaged files.

        `found` marks the frames that `out` has already.
        """
        found = np.zeros(len(indices), bool) if found is None else found
        for file, held in _files(entry):
            wanted, here = _overlap(held, indices)
            if not wanted or found[here].all():
                continue
            try:
                found[here] = _read_checked(file, held, wanted, out[here])
            except FileNotFoundError:
                continue
            except OSError:
                found[here] = False
            if not found[here].all():
                out[here] = 0
                _discard(file, on_damage)
        return found

    def migrate(self, entry: Path, clip: Clip, out: np.ndarray, on_damage: Callable[[Path], None]) -> np.ndarray:
        """Gives the video's format-1 files their checksums, or removes them if they are stale or plainly damaged.

        It fills `out` as `read` does, so that a cache that cannot be written still serves.
        """
        old = self.folder / f"v{_UNCHECKED_FORMAT}" / entry.name
        found, files = np.zeros(clip.count, bool), list(_files(old))
        if not files:
            return found
        if frames_differ(clip.path, clip.fps, clip.source_fps, max(held.stop for _, held in files)):
            shutil.rmtree(old, ignore_errors=True)
            return found
        for file, held in files:
            try:
                features = _read_unchecked(file, (len(held), *out.shape[1:]), out.dtype)
            except FileNotFoundError:
                continue  # Another worker has moved it.
            if features is None:
                _discard(file, on_damage)
                continue
            wanted, here = _overlap(held, clip.indices)
            if wanted:
                out[here], found[here] = features[wanted.start - held.start : wanted.stop - held.start], True
            with contextlib.suppress(OSError):
                _write_checked(entry, held, features)
                file.unlink()
        with contextlib.suppress(OSError):
            old.rmdir()
        return found

    def write(self, entry: Path, indices: np.ndarray, features: np.ndarray) -> bool:
        """Adds the features of ascending frame `indices`. Returns whether there was room."""
        try:
            if not self._has_room(features.nbytes):
                return False
            for run in np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices) > 1) + 1):
                _write_checked(entry, range(indices[run[0]], indices[run[-1]] + 1), features[run[0] : run[-1] + 1])
        except OSError:
            return False
        self._uncounted += features.nbytes
        return True

    def used(self) -> int:
        """Returns the bytes in the cache, of either format. It also deletes what killed writers left behind."""
        total = 0
        walks = (os.walk(self.folder / f"v{number}") for number in (_UNCHECKED_FORMAT, FORMAT))
        for parent, _, names in itertools.chain(*walks):
            for file in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    stat = file.stat()
                    if file.suffix == PARTIAL_SUFFIX and time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                        file.unlink()
                    else:
                        total += stat.st_size
        self._used, self._uncounted = total, 0
        return total

    def _has_room(self, size: int) -> bool:
        used = self.used() if self._used is None or self._uncounted > self.budget / _RECOUNTS else self._used
        self.folder.mkdir(parents=True, exist_ok=True)
        return used + self._uncounted + size <= self.budget and shutil.disk_usage(self.folder).free > size + _SPARE_DISK


def _files(entry: Path) -> Iterator[tuple[Path, range]]:
    """Yields each file, and the frames that it holds."""
    for file in entry.glob("*-*.npy"):
        first, _, stop = file.stem.partition("-")
        if first.isdecimal() and stop.isdecimal():
            yield file, range(int(first), int(stop))


def _overlap(held: range, indices: range) -> tuple[range, slice]:
    """Returns the frames that are in both, and their positions among `indices`."""
    both = range(max(held.start, indices.start), min(held.stop, indices.stop))
    return both, slice(both.start - indices.start, both.stop - indices.start)


def _discard(file: Path, on_damage: Callable[[Path], None]) -> None:
    on_damage(file)
    with contextlib.suppress(OSError):
        file.unlink()


def _checksums(entry: Path, frames: range, features: np.ndarray) -> bytes:
    """The seed holds the video and the frame's index, so that intact features in the wrong place fail too."""
    seed = xxhash.xxh3_64_intdigest(entry.name.encode()) >> 1
    sums = [xxhash.xxh3_64_intdigest(frame, seed + index) for index, frame in zip(frames, features, strict=True)]
    return np.array(sums, _CHECKSUM).tobytes()


def _write_checked(entry: Path, frames: range, features: np.ndarray) -> None:
    features = np.ascontiguousarray(features)
    with replacing(entry / f"{frames.start}-{frames.stop}.npy") as file:
        np.save(file, features, allow_pickle=False)
        file.write(_checksums(entry, frames, features))


def _read_checked(path: Path, held: range, wanted: range, out: np.ndarray) -> bool:
    """Returns whether the frames are intact. Offsets count from the file's end, so its header is not trusted."""
    frame_bytes, after = out[0].nbytes, held.stop - wanted.start
    with path.open("rb") as file:
        file.seek(-len(held) * _CHECKSUM.itemsize - after * frame_bytes, os.SEEK_END)
        file.readinto(out.data)
        file.seek(-after * _CHECKSUM.itemsize, os.SEEK_END)
        return file.read(len(wanted) * _CHECKSUM.itemsize) == _checksums(path.parent, wanted, out)


def _read_unchecked(path: Path, shape: tuple[int, ...], bits: np.dtype) -> np.ndarray | None:
    """Returns a format-1 file's features, or None if it has the wrong form, a run of zeros or an absurd value."""
    try:
        features = np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    except FileNotFoundError:
        raise
    except Exception:  # NumPy's header parser raises errors of many kinds.
        return None
    if features.shape != shape or features.dtype != bits:
        return None
    run = min(_ZERO_RUN, math.prod(shape[1:]))
    for values in features.reshape(len(features), math.prod(shape[1:])):
        has_hole = not values[: len(values) // run * run].reshape(-1, run).any(axis=1).all()
        if has_hole or (values >> 8 * bits.itemsize - 16 & 0x7FFF).max() >= _ABSURD:
            return None
    return features
