"""What a model makes of one frame: its size in pixels, the ids of its tokens, and their RoPE positions."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.video.transforms import letterbox

Size = tuple[int, int]
"""A width and a height, in pixels."""

FRAME = -1
"""This id stands at the place of each frame token. Under M-RoPE, lower ids also tell a token's row and column."""

COMMON_ASPECT = 16 / 9


class FrameGeometry(NamedTuple):
    """A backbone decides this, and everything else only passes it on."""

    sizes: tuple[Size, ...]
    """The tower takes these sizes. A frame gets the one whose aspect ratio is nearest to its own."""
    tokens: int = 0
    """A frame fills at most this many of the decoder's tokens."""
    features: tuple[int, int] = (0, 0)
    """The shape of the tower's output. It is padded to be the same for all sizes, so the decoder compiles once."""
    resize: Callable[[np.ndarray, Size], np.ndarray] = letterbox
    token_side: int = 0
    """Under M-RoPE, each token stands for a square of this many pixels a side. With 0, positions are 1-D."""

    @property
    def fit(self) -> int | None:
        """A reader may scale a picture into a square of this side early, since `resize` would do just the same."""
        return self.sizes[0][0] if self.resize is letterbox else None

    def size_for(self, aspect: float) -> Size:
        """`aspect` is a picture's width over its height."""
        if len(self.sizes) == 1:
            return self.sizes[0]
        return min(self.sizes, key=lambda size: abs(math.log(size[0] / size[1] / aspect)))

    def preprocess(self, rgb: np.ndarray) -> np.ndarray:
        return self.resize(rgb, self.size_for(rgb.shape[1] / rgb.shape[0]))

    def ids(self, size: Size) -> list[int]:
        """Gives the ids of a frame's tokens. They are negative, and say all that the decoder must know of the frame."""
        return self._grids.ids[size] if self.token_side else [FRAME] * self.tokens

    # The next three take [..., length] ids, in an array of NumPy or of JAX.

    def positions(self, ids: Any) -> Any:
        """Gives each token's RoPE position as [..., length, axes], counted from the first token's.

        Positions on one axis are the same for all rows, so they come as a single row.
        """
        if not self.token_side:
            return ids.__array_namespace__().arange(ids.shape[-1])[None, :, None]
        ticks = self.ticks(ids)
        return (ticks.cumsum(axis=-1) - ticks)[..., None] + _look_up(self._grids.offsets, ids)

    def ticks(self, ids: Any) -> Any:
        """Gives how far each token moves the next one's position. Under M-RoPE a frame moves it by its longer side."""
        return _look_up(self._grids.ticks, ids) if self.token_side else ids.__array_namespace__().ones_like(ids)

    def feature_places(self, ids: Any) -> Any:
        """Gives each frame token's index among the [frames × tokens] projected features, which include padding."""
        if not self.token_side:
            return ((ids < 0).cumsum(axis=-1) - 1).clip(0)
        strides = _look_up(self._grids.strides, ids)
        return (strides.cumsum(axis=-1) - strides) * (ids < 0)

    @property
    def _grids(self) -> "_Grids":
        return _make_grids(self.sizes, self.tokens, self.token_side)


class _Grids(NamedTuple):
    """Each array has an entry for text, and then one for each token of each size. Id −n has entry n."""

    ids: dict[Size, list[int]]
    offsets: np.ndarray
    """These are added to the (time, row, column) position at which the token's frame starts."""
    ticks: np.ndarray
    strides: np.ndarray
    """The next frame token's features lie this much further on."""


@functools.cache
def _make_grids(sizes: tuple[Size, ...], tokens: int, token_side: int) -> _Grids:
    ids, offsets, ticks, strides = {}, [(0, 0, 0)], [1], [0]
    for size in sizes:
        columns, rows = (side // token_side for side in size)
        count = rows * columns
        ids[size] = [-len(offsets) - number for number in range(count)]
        offsets += [(0, *divmod(number, columns)) for number in range(count)]
        ticks += [0] * (count - 1) + [max(rows, columns)]
        strides += [1] * (count - 1) + [1 + tokens - count]
    return _Grids(ids, *(np.array(table, np.int32) for table in (offsets, ticks, strides)))


def _look_up(table: np.ndarray, ids: Any) -> Any:
    return ids.__array_namespace__().asarray(table)[(-ids).clip(0)]
