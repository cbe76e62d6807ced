"""What a data worker does: from a conversation to its tokens, and its cached features or else its frames."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxstream.data.conversation import Clip, Conversation
from jaxstream.data.encoding import Encoder
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.video import VideoError, read_clip

SPARE = -1
"""In place of an example's number: a slot that only fills out a batch."""

_RETRY_SECONDS = (0.2, 1.0)  # a shared disk or a bucket may fail for a moment


class Row(NamedTuple):
    """A spare slot has none of these, and a failed one only `error`."""

    tokens: np.ndarray | None = None
    frame_ends: np.ndarray | None = None
    text_positions: np.ndarray | None = None
    features: np.ndarray | None = None
    """The raw bits of every frame's features, with zeros for the `missing`; None if all are missing."""
    missing: np.ndarray | None = None
    """The places in the clip of the frames that the cache lacks."""
    frames: np.ndarray | None = None
    """Those frames, as uint8."""
    cache_entry: Path | None = None
    error: str | None = None


@dataclass(frozen=True)
class RowReader:
    examples: Sequence[Conversation]
    encoder: Encoder
    image_size: int
    feature_shape: tuple[int, int]
    feature_bits: np.dtype
    """An unsigned integer type as wide as a feature, since NumPy's files know no bfloat16."""
    cache: FeatureCache | None

    def __call__(self, number: int) -> Row:
        if number == SPARE:
            return Row()
        example = self.examples[number]
        encoded = self.encoder.encode(example)
        row = Row(encoded.tokens, encoded.frame_ends, encoded.text_positions)
        if example.clip is None or not example.clip.count:
            return row
        for pause in (*_RETRY_SECONDS, 0):
            try:
                return self._with_frames(row, example.clip)
            except VideoError as error:
                cause = str(error)
            except OSError as error:
                cause = f"{example.clip.path}: {error.strerror}"
            time.sleep(pause)
        return Row(error=cause)

    def _with_frames(self, row: Row, clip: Clip) -> Row:
        missing = np.arange(clip.count)
        if self.cache:
            entry = self.cache.entry(clip)
            features = np.zeros((clip.count, *self.feature_shape), self.feature_bits)
            found = self.cache.read(entry, clip.indices, features)
            row, missing = (
                row._replace(features=features if found.any() else None, cache_entry=entry),
                missing[~found],
            )
        if not len(missing):
            return row
        frames = np.empty((len(missing), self.image_size, self.image_size, 3), np.uint8)
        for place, frame in enumerate(read_clip(clip, self.image_size, (clip.first + missing).tolist())):
            frames[place] = frame
        return row._replace(missing=missing, frames=frames)
