"""Cuts a batch's rows into the blocks of a fixed size in which their frames travel to the devices.

A batch for eight cards holds some 300 MB, so a block is a view of its row wherever it can be.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxstream.data.rows import Row

_LEAST_CACHED_BLOCK = 16
"""Smaller blocks cost more calls, and larger ones more copying at each row's end."""


class Blocks(NamedTuple):
    """A block for each device."""

    places: Sequence[np.ndarray]
    """int32[size, 2]: each frame's row on its device, and its place in that row. Padding lies past the last row."""
    frames: Sequence[np.ndarray]


class _Piece(NamedTuple):
    places: np.ndarray
    frames: np.ndarray


def pixel_blocks(rows: Sequence[Row], devices: int, size: int) -> Iterator[Blocks]:
    """The frames that the tower has to encode."""
    pieces = [None if row.missing is None or row.frames is None else _Piece(row.missing, row.frames) for row in rows]
    return _deal(pieces, devices, size)


def cached_blocks(rows: Sequence[Row], devices: int, size: int, dtype: DTypeLike) -> Iterator[Blocks]:
    """The features that came from the cache, with zeros for any frames that it lacks."""
    found = (row.features for row in rows)
    pieces = [None if bits is None else _Piece(np.arange(len(bits)), bits.view(dtype)) for bits in found]
    return _deal(pieces, devices, max(size, _LEAST_CACHED_BLOCK))


def _deal(rows: Sequence[_Piece | None], devices: int, size: int) -> Iterator[Blocks]:
    """Each device has an equal run of the rows. One that runs out of frames before the others gets padding."""
    if (sample := next((row.frames for row in rows if row), None)) is None:
        return
    share = len(rows) // devices
    padding = _Piece(np.full((size, 2), share, np.int32), np.zeros((size, *sample.shape[1:]), sample.dtype))
    by_device = [_cut(rows[first : first + share], padding) for first in range(0, len(rows), share)]
    for blocks in itertools.zip_longest(*by_device, fillvalue=padding):
        yield Blocks(*zip(*blocks, strict=True))


def _cut(rows: Sequence[_Piece | None], padding: _Piece) -> Iterator[_Piece]:
    size, room = len(padding.frames), len(padding.frames)
    parts: list[_Piece] = []
    for number, row in enumerate(rows):
        if row is None:
            continue
        places = np.stack([np.full_like(row.places, number), row.places], axis=1).astype(np.int32)
        frames = np.asarray(row.frames)
        while len(frames):
            parts.append(_Piece(places[:room], frames[:room]))
            places, frames, room = places[room:], frames[room:], room - len(parts[-1].frames)
            if not room:
                yield parts[0] if len(parts) == 1 else _joined(parts)
                parts, room = [], size
    if parts:
        yield _joined([*parts, _Piece(padding.places[:room], padding.frames[:room])])


def _joined(parts: Sequence[_Piece]) -> _Piece:
    return _Piece._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))
