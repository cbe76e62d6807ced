"""From a decoded frame to the picture that a player shows: upright, with square pixels and standard colours."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from jaxstream.data.video import colour
from jaxstream.data.video.colour import SWS_BT601, SWS_BT2020
from jaxstream.data.video.container import VideoError, time_of
from jaxstream.data.video.transforms import fitted_size

_SQUARE_WITHIN = 0.01
"""Scaling a video to even sides leaves its pixels about this far from square, which nobody can see."""
_MOST_STRETCH = 16
"""A sample aspect ratio beyond this is a damaged tag."""
_UNSPECIFIED_MATRIX, _BT2020_MATRICES = 2, (9, 10)


class UnknownColours(VideoError):
    """A picture whose colours cannot be decoded. The message names them, and says how to convert the video."""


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
    has_rare_matrix: bool = False
    """Whether it is coded with a matrix that swscale lacks, and not only tagged so."""
    refusal: str | None = None
    """Why its colours cannot be shown."""

    @property
    def pts(self) -> int:
        return time_of(self.frame)

    @property
    def is_plain(self) -> bool:
        """Whether it is shown as it is stored, apart from being turned."""
        return self.aspect == 1 and not (self.has_rare_matrix or self.refusal or colour.needs_mapping(self.frame))

    def stored_size(self) -> tuple[int, int]:
        """Upright width and height, in stored pixels."""
        return self._upright(self.frame.width, self.frame.height)

    def shown_size(self) -> tuple[int, int]:
        """Upright width and height, in square pixels."""
        return self._upright(max(1, round(self.frame.width * self.aspect)), self.frame.height)

    def _upright(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.orientation.transpose else (width, height)


class Geometry:
    """A stream's orientation, sample aspect ratio and matrix. Make it when the stream has given its first frame.

    The container's ratio overrides the codec's. The codec's may change at a keyframe, as it does in a broadcast.
    """

    def __init__(
        self, stream: av.VideoStream, first: av.VideoFrame, is_mistagged: Callable[[av.VideoFrame], bool]
    ) -> None:
        """`is_mistagged` is asked of each frame that is tagged as YCgCo."""
        self._is_mistagged, self._is_profile_5 = is_mistagged, colour.is_dolby_profile_5(first)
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
        aspect = self._before if time_of(frame) < self._changed_at else self._latest
        is_rare = colour.has_rare_matrix(frame) and not (colour.claims_ycgco(frame) and self._is_mistagged(frame))
        return Picture(frame, self._orientation, aspect, is_rare, colour.refusal(frame, self._is_profile_5))


class Renderer:
    """Makes uint8 RGB of pictures. As `published` it only turns them, like the reference."""

    def __init__(self, published: bool = False, fit: int | None = None) -> None:
        """`fit` is the side of the square that they will be scaled into. Colours are mapped at that size."""
        self._published, self._fit = published, fit
        self._reformatter = VideoReformatter()

    def check(self, picture: Picture) -> None:
        if picture.refusal and not self._published:
            raise UnknownColours(picture.refusal)

    def rgb(self, picture: Picture) -> np.ndarray:
        self.check(picture)
        if self._published or picture.is_plain:
            return self._upright(picture, "rgb24")
        size = picture.shown_size()
        if not colour.needs_mapping(picture.frame):
            rgb = self._upright(picture, "rgb24")
            return rgb if picture.aspect == 1 else cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC)
        signal = self._upright(picture, "rgb48le")
        if self._fit and self._fit < max(size):
            size = fitted_size(size, (self._fit, self._fit))
        return colour.to_standard(signal if signal.shape[1::-1] == size else cv2.resize(signal, size), picture.frame)

    def _upright(self, picture: Picture, form: str) -> np.ndarray:
        if picture.has_rare_matrix and not self._published:
            signal = colour.to_signal(picture.frame, self._reformatter)
            rgb = cv2.convertScaleAbs(signal, alpha=1 / 256) if form == "rgb24" else signal
        else:
            rgb = self._as_ffmpeg_plays(picture.frame, form)
        transpose, mirror, flip = picture.orientation
        rgb = cv2.transpose(rgb) if transpose else rgb
        rgb = cv2.flip(rgb, 1) if mirror else rgb
        return cv2.flip(rgb, 0) if flip else rgb

    def _as_ffmpeg_plays(self, frame: av.VideoFrame, form: str) -> np.ndarray:
        untagged_hdr = not self._published and colour.is_hdr(frame) and frame.colorspace == _UNSPECIFIED_MATRIX
        try:
            return self._converted(frame, form, SWS_BT2020 if untagged_hdr else None)
        except av.FFmpegError:
            # swscale refuses the matrices that it lacks. These are the ones that FFmpeg plays them with.
            return self._converted(frame, form, SWS_BT2020 if frame.colorspace in _BT2020_MATRICES else SWS_BT601)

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
