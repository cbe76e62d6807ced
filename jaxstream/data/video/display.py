"""Turns a decoded frame into the picture that a player shows: upright, with square pixels and BT.709 colours.

The transfer functions are BT.2100's, and HDR's reference white (BT.2408) becomes SDR's white.
"""

import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from jaxstream.data.video.container import VideoError, is_broadcast, time_of
from jaxstream.data.video.transforms import fitted_size

_SQUARE_WITHIN = 0.01  # Scaling a video to even sides leaves its pixels about this far from square.
_MAX_STRETCH = 16  # A sample aspect ratio beyond this is a damaged tag.

# These code points for transfers, primaries and matrices are those of ITU-T H.273.
_UNSPECIFIED, _BT2020, _PQ, _HLG = 2, 9, 16, 18
_RARE_MATRICES = _YCGCO, _BT2020_CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP = 8, 10, 12, 13, 14
_REFUSED_MATRICES = {11: "Y'D'zD'x (SMPTE ST 2085)", 15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
_SWS_BT601, _SWS_BT2020 = 5, 9

_D65 = (0.3127, 0.3290)
_BT709 = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_WIDE_PRIMARIES = {
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    **dict.fromkeys((11, 12), ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))),  # P3
}
_PRIMARIES = _WIDE_PRIMARIES | {
    4: ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08)),
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06)),
    **dict.fromkeys((6, 7), ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))),
}
_TO_YCGCO = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_TO_ICTCP = {
    _PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    _HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}
_BT601_WEIGHTS = (0.299, 0.587, 0.114)
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 1305 / 8192, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_GAMMA = 2.4  # BT.1886
_WHITE_NITS = 203
_KNEE = 0.75  # Light up to this fraction of white is kept. All brighter light is compressed into the rest.
_FULL_SIGNAL = 255 << 8  # swscale gives this for a full signal in 16-bit RGB.
_LEVELS = 1 << 16
_STRIP_PIXELS = 1 << 15


class Picture(NamedTuple):
    """A decoded frame, with what its stream says about how to show it."""

    frame: av.VideoFrame
    orientation: tuple[bool, bool, bool]
    """It says whether to transpose, then to swap left and right, and then to swap top and bottom."""
    aspect: Fraction
    """This is a stored pixel's width over its height."""
    has_rare_matrix: bool
    """Whether it is coded with a matrix that swscale lacks, and not only tagged so."""
    refusal: str | None
    """It says why the colours cannot be shown, and what to do about it."""

    @property
    def pts(self) -> int:
        return time_of(self.frame)

    @property
    def needs_tone_map(self) -> bool:
        return _is_hdr(self.frame) or self.frame.color_primaries in _WIDE_PRIMARIES

    @property
    def is_plain(self) -> bool:
        """Whether it is shown as it is stored, apart from being turned."""
        return self.aspect == 1 and not (self.has_rare_matrix or self.refusal or self.needs_tone_map)

    def size(self, square_pixels: bool = True) -> tuple[int, int]:
        """Returns the upright width and height."""
        width = max(1, round(self.frame.width * self.aspect)) if square_pixels else self.frame.width
        return (self.frame.height, width) if self.orientation[0] else (width, self.frame.height)


class StreamDisplay:
    """Tracks a stream's orientation, sample aspect ratio and matrix, from its `first` decoded frame on.

    The container's ratio overrides the codec's. The codec's may change at a keyframe, as it does in a broadcast.
    `is_mistagged` is called for each frame that is tagged as YCgCo.
    """

    def __init__(
        self, stream: av.VideoStream, first: av.VideoFrame, is_mistagged: Callable[[av.VideoFrame], bool]
    ) -> None:
        self._is_mistagged = is_mistagged
        self._is_profile_5 = _is_dolby_profile_5(first)
        self._orientation = _orientation(first)
        stated, coded = _aspect(stream.sample_aspect_ratio), _aspect(stream.codec_context.sample_aspect_ratio)
        self._follows_codec = is_broadcast(stream.container) or stated == coded
        self._old_aspect = self._aspect = coded if self._follows_codec else stated
        self._changed_at = 0

    def update(self, packet: av.Packet | None) -> None:
        """Call this once `packet` is decoded. Frames from before a change may still be on their way out."""
        if self._follows_codec and packet is not None and packet.is_keyframe:
            assert isinstance(packet.stream, av.VideoStream)
            self._old_aspect, self._aspect = self._aspect, _aspect(packet.stream.codec_context.sample_aspect_ratio)
            self._changed_at = time_of(packet)

    def picture(self, frame: av.VideoFrame) -> Picture:
        aspect = self._old_aspect if time_of(frame) < self._changed_at else self._aspect
        is_rare = _has_matrix(frame, *_RARE_MATRICES) and not (frame.colorspace == _YCGCO and self._is_mistagged(frame))
        return Picture(frame, self._orientation, aspect, is_rare, self._refusal(frame))

    def _refusal(self, frame: av.VideoFrame) -> str | None:
        fix = "Export it as BT.709 from the program that made it"
        if self._is_profile_5:
            name = "Dolby Vision profile 5"
            fix = (
                "Convert it with an FFmpeg that has libplacebo: ffmpeg -i IN -vf libplacebo=colorspace=bt709:"
                "color_primaries=bt709:color_trc=bt709:range=tv:format=yuv420p OUT.mp4"
            )
        elif _has_matrix(frame, *_REFUSED_MATRICES):
            name = _REFUSED_MATRICES[frame.colorspace]
        elif _has_matrix(frame, _ICTCP) and not _is_hdr(frame):
            name = "ICtCp with neither PQ nor HLG"
        else:
            return None
        return f"its colours are {name}, which cannot be decoded here. {fix}"


class Renderer:
    """Converts pictures to uint8 RGB. With `published` it only turns them upright, as the papers' code does.

    `fit` is the side of the square that they will be scaled into. Tone mapping is done at that size.
    """

    def __init__(self, published: bool = False, fit: int | None = None) -> None:
        self.published, self._fit = published, fit
        self._reformatter = VideoReformatter()

    def rgb(self, picture: Picture) -> np.ndarray:
        if self.published or picture.is_plain:
            return self._upright(picture, "rgb24")
        if picture.refusal:
            raise VideoError(picture.refusal)
        size = picture.size()
        if not picture.needs_tone_map:
            rgb = self._upright(picture, "rgb24")
            return rgb if picture.aspect == 1 else cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC)
        signal = self._upright(picture, "rgb48le")
        if self._fit and self._fit < max(size):
            size = fitted_size(size, (self._fit, self._fit))
        return _tone_map(signal if signal.shape[1::-1] == size else cv2.resize(signal, size), picture.frame)

    def _upright(self, picture: Picture, pixel_format: str) -> np.ndarray:
        try:
            if picture.has_rare_matrix and not self.published:
                signal = _undo_rare_matrix(picture.frame, self._reformatter)
                rgb = cv2.convertScaleAbs(signal, alpha=1 / 256) if pixel_format == "rgb24" else signal
            else:
                rgb = self._swscale(picture.frame, pixel_format).to_ndarray()
        except av.FFmpegError as error:
            raise VideoError(f"no RGB form: {error.strerror}") from None
        transpose, mirror, flip = picture.orientation
        rgb = cv2.transpose(rgb) if transpose else rgb
        rgb = cv2.flip(rgb, 1) if mirror else rgb
        return cv2.flip(rgb, 0) if flip else rgb

    def _swscale(self, frame: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
        def convert(matrix: int | None) -> av.VideoFrame:
            # Bicubic is how FFmpeg itself enlarges the colour planes.
            return self._reformatter.reformat(frame, None, None, pixel_format, matrix, matrix, "BICUBIC", threads=1)

        is_untagged_hdr = not self.published and _is_hdr(frame) and frame.colorspace == _UNSPECIFIED
        try:
            return convert(_SWS_BT2020 if is_untagged_hdr else None)
        except av.FFmpegError:
            # swscale refuses the matrices that it lacks. These are the ones that FFmpeg plays them with.
            return convert(_SWS_BT2020 if frame.colorspace in (_BT2020, _BT2020_CONSTANT) else _SWS_BT601)


def contradicts_ycgco(frame: av.VideoFrame) -> bool:
    """Whether a frame tagged as YCgCo has many colours that lie outside the RGB cube, and that BT.601 explains."""
    if not _has_matrix(frame, _YCGCO):
        return False
    planes = _planes(frame, VideoReformatter(), (min(frame.width, 128), min(frame.height, 128)), "POINT")
    # Compression seldom leaves a pixel more than 0.1 outside the cube.
    outside_as_tagged, outside_as_bt601 = (
        (np.abs(_undo(planes, matrix) - 0.5).max(-1) > 0.5 + 0.1).mean()
        for matrix in (_TO_YCGCO, _to_ycbcr(*_BT601_WEIGHTS))
    )
    return bool(outside_as_tagged >= max(0.02, 4 * outside_as_bt601))


def _aspect(ratio: "av.AVRational | Fraction | None") -> Fraction:
    aspect = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
    return aspect if abs(aspect - 1) > _SQUARE_WITHIN and 1 / _MAX_STRETCH <= aspect <= _MAX_STRETCH else Fraction(1)


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG)


def _has_matrix(frame: av.VideoFrame, *matrices: int) -> bool:
    """The tag of an RGB or grey frame means nothing."""
    return frame.colorspace in matrices and not frame.format.is_rgb and len(frame.format.components) >= 3


def _is_dolby_profile_5(frame: av.VideoFrame) -> bool:
    """Whether it is Dolby Vision with no picture for other players. AV1's profile 10.0 is the same."""
    if (data := frame.side_data.get("DOVI_RPU_BUFFER")) is not None and len(header := bytes(data)) > 3:
        return header[0] == 0x19 and not header[3] >> 3 & 15  # These four bits are `vdr_rpu_profile`.
    return frame.side_data.get("DOVI_METADATA") is not None and frame.colorspace == _UNSPECIFIED


def _strips(source: np.ndarray, out: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Splits two images into the same strips, so that the intermediate arrays stay in the processor's cache."""
    rows = max(1, _STRIP_PIXELS // source.shape[1])
    return ((source[top : top + rows], out[top : top + rows]) for top in range(0, len(source), rows))


def _tone_map(signal: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Maps uint16 RGB, encoded as the tags of `frame` say, to uint8 RGB in BT.709."""
    to_light, gamut, to_gamma = _tone_map_tables(frame.color_trc, frame.color_primaries)
    rgb = np.empty(signal.shape, np.uint8)
    for strip, out in _strips(signal, rgb):
        light = cv2.transform(to_light.take(strip), gamut)
        if _is_hdr(frame):
            # A Möbius curve acts above the knee. It scales a pixel's three channels alike, which keeps the hue.
            peak = np.maximum(functools.reduce(np.maximum, cv2.split(light)), _KNEE)
            gain = (1 - (1 - _KNEE) ** 2 / (peak + (1 - 2 * _KNEE))) / peak
            light = light * cv2.merge([gain] * 3)
        out[:] = to_gamma.take(np.clip(light * (_LEVELS - 1) + 0.5, 0, _LEVELS - 1).astype(np.uint16))
    return rgb


@functools.cache
def _tone_map_tables(transfer: int, primaries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the light for each 16-bit signal (white is 1), the matrix to BT.709, and the uint8 for each light."""
    signal = np.minimum(np.arange(_LEVELS) / _FULL_SIGNAL, 1)
    if transfer == _PQ:
        light = 10_000 * _to_linear(signal, _PQ) / _WHITE_NITS
    elif transfer == _HLG:
        # The system gamma acts on each channel, as in FFmpeg's zscale filter.
        light = _HLG_PEAK_NITS * _to_linear(signal, _HLG) ** _HLG_GAMMA / _WHITE_NITS
    else:
        light = signal**_GAMMA
    source = _WIDE_PRIMARIES.get(_BT2020 if primaries == _UNSPECIFIED else primaries, _BT709)
    gamut = np.linalg.solve(_to_xyz(_BT709), _to_xyz(source))
    gamma = np.round(255 * np.linspace(0, 1, _LEVELS) ** (1 / _GAMMA))
    return light.astype(np.float32), gamut.astype(np.float32), gamma.astype(np.uint8)


def _undo_rare_matrix(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    """Returns the uint16 RGB of a frame whose matrix swscale lacks, on the scale that swscale uses for the others."""
    matrix, transfer = frame.colorspace, frame.color_trc
    primaries = _PRIMARIES.get(_BT2020 if matrix == _BT2020_CONSTANT else frame.color_primaries, _BT709)
    weights = _to_xyz(primaries)[1].tolist()
    planes = _planes(frame, reformatter, (frame.width, frame.height), "BICUBIC")
    signal = np.empty(planes.shape, np.uint16)
    for strip, out in _strips(planes, signal):
        if matrix == _ICTCP:
            lms = _to_linear(_undo(strip, _TO_ICTCP[transfer]), transfer)
            rgb = _from_linear(_undo(lms, _TO_LMS), transfer)
        elif matrix in (_BT2020_CONSTANT, _DERIVED_CONSTANT):
            rgb = _undo_constant_luminance(strip, weights, transfer)
        else:
            rgb = _undo(strip, _TO_YCGCO if matrix == _YCGCO else _to_ycbcr(*weights))
        out[:] = np.clip(rgb, 0, 1) * _FULL_SIGNAL + 0.5
    return signal


def _planes(frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int], filter_: str) -> np.ndarray:
    """Returns luma from 0 to 1 and chroma from -0.5 to 0.5, as [height, width, 3]."""
    if frame.color_range == ColorRange.JPEG:
        span, black = ColorRange.JPEG, 0
        luma = chroma = 256 - 2.0 ** (8 - frame.format.components[0].bits)
    else:
        span, black = ColorRange.MPEG, 16
        luma, chroma = 219, 219 if frame.colorspace == _YCGCO else 224
    # With the same matrix and range on both sides, swscale only resamples.
    stored = reformatter.reformat(frame, *size, "yuv444p16le", _SWS_BT601, _SWS_BT601, filter_, span, span, threads=1)
    levels = stored.to_ndarray() / np.float32(256)
    return (levels - np.array([black, 128, 128], "f4")) / np.array([luma, chroma, chroma], "f4")


def _undo(planes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return cv2.transform(planes, np.linalg.inv(matrix))


def _undo_constant_luminance(planes: np.ndarray, weights: list[float], transfer: int) -> np.ndarray:
    def channel(difference: np.ndarray, weight: float) -> np.ndarray:
        rest, own = _from_linear(np.array([1 - weight, weight]), transfer).tolist()
        return luma + 2 * np.where(difference < 0, difference * rest, difference * (1 - own))

    luma = planes[..., 0]
    red, blue = channel(planes[..., 2], weights[0]), channel(planes[..., 1], weights[2])
    green = _to_linear(luma, transfer) - weights[0] * _to_linear(red, transfer)
    green -= weights[2] * _to_linear(blue, transfer)
    return np.stack([red, _from_linear(green / weights[1], transfer), blue], -1)


def _to_linear(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Returns the light from 0 to 1 that a signal encodes: the display's for PQ, and otherwise the scene's."""
    signal = np.clip(signal, 0, 1)
    if transfer == _PQ:
        root = signal ** (1 / _PQ_M2)
        return (np.maximum(root - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)
    if transfer == _HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))


def _from_linear(light: np.ndarray, transfer: int) -> np.ndarray:
    light = np.clip(light, 0, 1)
    if transfer == _PQ:
        power = light**_PQ_M1
        return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2
    if transfer == _HLG:
        logarithm = _HLG_A * np.log(np.maximum(12 * light, 1) - _HLG_B) + _HLG_C
        return np.where(light <= 1 / 12, np.sqrt(3 * light), logarithm)
    return np.where(light < 0.018, 4.5 * light, 1.099 * light**0.45 - 0.099)


def _to_ycbcr(red: float, green: float, blue: float) -> np.ndarray:
    luma = np.array([red, green, blue])
    return np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
