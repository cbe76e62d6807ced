"""The clips that a run's workers will read, in order, in files that they share.

Grain sends each worker its own copy of whatever the data set holds. Sending only this table's folder keeps
the start-up time and memory of many workers independent of the number of examples.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pydantic

from jaxstream.data.conversation import Clip

_CLIP = pydantic.TypeAdapter[Clip | None](Clip | None)


@dataclass(frozen=True)
class ClipTable:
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
