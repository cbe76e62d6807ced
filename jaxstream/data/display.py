"""From a decoded frame to the picture that a player shows: upright, with square pixels and standard colours."""

from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from jaxstream.data import colour
from jaxstream.data.container import time_of
from jaxstream.data.frames import fitted_size

_SQUARE_WITHIN = 0.01
"""Scaling a video to even sides leaves its pixels about this far from square, which nobody can see."""
_MOST_STRETCH = 16
"""A sample aspect ratio beyond this is a damaged tag."""
_UNSPECIFIED_MATRIX, _BT2020_MATRICES = 2, (9, 10)
_SWS_BT601, _SWS_BT2020 = 5, 9


class Orientation(NamedTuple):
    """Whether to transpose, then to swap left and right, then top and bottom."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False


class Picture(NamedTuple):
    """A decoded frame, with what its stream says of how to show it."""

    frame: av.VideoFrame
    orientation: Orientation
    aspect: Fraction
    """A stored pixel's width over its height."""

    @property
    def pts(self) -> int:
        return time_of(self.frame)

    @property
    def is_plain(self) -> bool:
        """Whether it is shown as it is stored, apart from being turned."""
        return self.aspect == 1 and not colour.needs_mapping(self.frame)

    def stored_size(self) -> tuple[int, int]:
        """Upright width and height, in stored pixels."""
        return self._upright(self.frame.width, self.frame.height)

    def shown_size(self) -> tuple[int, int]:
        """Upright width and height, in square pixels."""
        return self._upright(max(1, round(self.frame.width * self.aspect)), self.frame.height)

    def _upright(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.orientation.transpose else (width, height)


class Geometry:
    """A stream's orientation and sample aspect ratio. Make it when the stream has given its first frame.

    The container's ratio overrides the codec's. The codec's may change at a keyframe, as it does in a broadcast.
    """

    def __init__(self, stream: av.VideoStream, first: av.VideoFrame) -> None:
        self._orientation = _orientation(first)
        stated, coded = stream.sample_aspect_ratio, stream.codec_context.sample_aspect_ratio
        is_broadcast = av.format.Flags.ts_discont in av.format.Flags(stream.container.format.flags)
        self._follows_codec = is_broadcast or _aspect(stated) == _aspect(coded)
        self._before = self._latest = _aspect(coded if self._follows_codec else stated)
        self._changed_at = 0

    def note(self, packet: av.Packet) -> None:
        """Call it once `packet` is decoded. Frames from before a change may still be on their way out."""
        if self._follows_codec and packet.is_keyframe:
            assert isinstance(packet.stream, av.VideoStream)
            self._before, self._latest = self._latest, _aspect(packet.stream.codec_context.sample_aspect_ratio)
            self._changed_at = time_of(packet)

    def picture(self, frame: av.VideoFrame) -> Picture:
        return Picture(frame, self._orientation, self._before if time_of(frame) < self._changed_at else self._latest)


class Renderer:
    """Makes uint8 RGB of pictures. As `published` it only turns them, like the reference."""

    def __init__(self, published: bool = False, fit: int | None = None) -> None:
        """`fit` is the side of the square that they will be scaled into. Colours are mapped at that size."""
        self._published, self._fit = published, fit
        self._reformatter = VideoReformatter()

    def rgb(self, picture: Picture) -> np.ndarray:
        if self._published or picture.is_plain:
            return self._upright(picture, "rgb24")
        size = picture.shown_size()
        if not colour.needs_mapping(picture.frame):
            return cv2.resize(self._upright(picture, "rgb24"), size, interpolation=cv2.INTER_CUBIC)
        signal = self._upright(picture, "rgb48le")
        if self._fit and self._fit < max(size):
            size = fitted_size(size, (self._fit, self._fit))
        return colour.to_standard(signal if signal.shape[1::-1] == size else cv2.resize(signal, size), picture.frame)

    def _upright(self, picture: Picture, form: str) -> np.ndarray:
        frame = picture.frame
        untagged_hdr = not self._published and colour.is_hdr(frame) and frame.colorspace == _UNSPECIFIED_MATRIX
        try:
            rgb = self._converted(frame, form, _SWS_BT2020 if untagged_hdr else None)
        except av.FFmpegError:
            # swscale refuses the matrices that it lacks. These are the ones that FFmpeg plays them with.
            rgb = self._converted(frame, form, _SWS_BT2020 if frame.colorspace in _BT2020_MATRICES else _SWS_BT601)
        transpose, mirror, flip = picture.orientation
        rgb = cv2.transpose(rgb) if transpose else rgb
        rgb = cv2.flip(rgb, 1) if mirror else rgb
        return cv2.flip(rgb, 0) if flip else rgb

    def _converted(self, frame: av.VideoFrame, form: str, matrix: int | None) -> np.ndarray:
        # Bicubic is how FFmpeg itself enlarges the colour planes.
        return self._reformatter.reformat(
            frame, format=form, src_colorspace=matrix, dst_colorspace=matrix, interpolation="BICUBIC", threads=1
        ).to_ndarray()


def _aspect(ratio: Fraction | None) -> Fraction:
    if not ratio:
        return Fraction(1)
    aspect = Fraction(ratio.numerator, ratio.denominator)
    return aspect if abs(aspect - 1) > _SQUARE_WITHIN and 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else Fraction(1)


def _orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
