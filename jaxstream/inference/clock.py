"""How far a stream has come. Under M-RoPE a frame takes many tokens and few positions, so both are counted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxstream.data.geometry import FrameGeometry


class Clock(NamedTuple):
    full: int
    """The window first fills with the token at this index. All later ones see the sink from that token's position."""
    anchor: tuple[int, int, int]
    """This is that position, on each axis. Until the token has come, all tokens up to it are taken to be text."""
    length: int = 0
    """The stream has this many tokens."""
    position: int = 0
    """The next token starts from this RoPE position."""

    @classmethod
    def start(cls, sink: int, window: int) -> "Clock":
        full = sink + window - 1
        return cls(full, (full, full, full))

    def after(self, ids: Sequence[int], geometry: FrameGeometry) -> "Clock":
        length, anchor = self.length + len(ids), self.anchor
        if not geometry.token_side:
            return Clock(self.full, anchor, length, length)
        tokens = np.array(ids, np.int32)
        position = self.position + int(geometry.ticks(tokens).sum())
        if length <= self.full:
            anchor = (position + self.full - length,) * 3
        elif self.length <= self.full:
            anchor = tuple((self.position + geometry.positions(tokens)[self.full - self.length]).tolist())
        return Clock(self.full, anchor, length, position)
