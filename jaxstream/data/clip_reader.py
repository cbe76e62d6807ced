"""What a data worker does: for each clip it gets the cached features, and decodes the frames that have none."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pydantic

from jaxstream.data.example import Clip
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.video import read_clip
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.transforms import FrameGeometry

_CLIP = pydantic.TypeAdapter[Clip | None](Clip | None)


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


_RETRY_SECONDS = (0.2, 1.0)  # A shared disk or a bucket may fail for a moment.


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
        frames = np.empty((len(missing), *self.geometry.pixels), np.uint8)
        indices = (clip.first + missing).tolist()
        for place, frame in enumerate(read_clip(clip, self.geometry.size, indices, self.geometry.resize)):
            frames[place] = frame
        return row._replace(missing=missing, frames=frames, first=clip.first)
