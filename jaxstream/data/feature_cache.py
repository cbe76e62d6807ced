"""Tower features on disk, so that a frame is decoded and encoded once.

A video, as one tower sees it, has a folder named by a hash of all that changes a feature. Each file in it
holds a run of frames, and appears whole or not at all, so writers need no lock and a kill leaves no harm.
"""

import contextlib
import hashlib
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxstream.data.conversation import Clip
from jaxstream.files import PARTIAL_SUFFIX, replacing

FORMAT = 1
"""Raise this with any change to how frames or features are computed, or to the files."""

_SPARE_DISK = 5 * 10**9  # left for checkpoints
_RECOUNTS = 50  # how often, while filling the budget, the other writers' files are counted
_ABANDONED_SECONDS = 3600


@dataclass
class FeatureCache:
    folder: Path
    budget: int
    """In bytes. When it is used up nothing more is added, and nothing is removed."""
    tower: str
    """Identifies the tower's weights, pooling and precision."""
    _used: int | None = field(default=None, init=False)
    _uncounted: int = field(default=0, init=False)

    def entry(self, clip: Clip) -> Path:
        """The folder for this clip's video, as the video is now."""
        video = Path(clip.path).resolve()
        stats = [(file.name, file.stat()) for file in (sorted(video.iterdir()) if video.is_dir() else [video])]
        files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        key = ascii((str(video), files, clip.fps, clip.source_fps, clip.degradations, self.tower))
        return self.folder / f"v{FORMAT}" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def read(self, entry: Path, indices: range, out: np.ndarray) -> np.ndarray:
        """Fills `out` with the frames that the cache has, and returns a mask of them."""
        found = np.zeros(len(indices), bool)
        for file in entry.glob("*-*.npy"):
            try:
                first, stop = map(int, file.stem.split("-"))
                low, high = max(first, indices.start), min(stop, indices.stop)
                here = slice(low - indices.start, high - indices.start)
                if low < high and not found[here].all():
                    out[here] = np.load(file, mmap_mode="r", allow_pickle=False)[low - first : high - first]
                    found[here] = True
            except (OSError, ValueError, EOFError):
                with contextlib.suppress(OSError):  # damaged: its frames are computed and written again
                    file.unlink()
        return found

    def write(self, entry: Path, indices: np.ndarray, features: np.ndarray) -> bool:
        """Adds the features of ascending frame `indices`. Returns whether there was room."""
        try:
            if not self._has_room(features.nbytes):
                return False
            for run in np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices) > 1) + 1):
                with replacing(entry / f"{indices[run[0]]}-{indices[run[-1]] + 1}.npy") as file:
                    np.save(file, features[run[0] : run[-1] + 1], allow_pickle=False)
        except OSError:
            return False
        self._uncounted += features.nbytes
        return True

    def used(self) -> int:
        """The bytes in the cache. Clears away what killed writers left."""
        total = 0
        for parent, _, names in os.walk(self.folder / f"v{FORMAT}"):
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
