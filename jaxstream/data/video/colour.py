"""Maps HDR and wide-gamut pictures to standard dynamic range with BT.709 primaries, and undoes the matrices
that swscale lacks.

The transfer functions are BT.2100's, and HDR's reference white (BT.2408) becomes SDR's white.
"""

import functools
from collections.abc import Callable

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

_PQ, _HLG = 16, 18
_UNSPECIFIED, _BT2020 = 2, 9
"""The code points here are those of ITU-T H.273."""
_YCGCO, _BT2020_CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP = 8, 10, 12, 13, 14
_REFUSED_MATRICES = {11: "Y'D'zD'x (SMPTE ST 2085)", 15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
SWS_BT601, SWS_BT2020 = 5, 9
_D65 = (0.3127, 0.3290)
_BT709 = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_WIDE_PRIMARIES = {_BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)), 11: _P3, 12: _P3}
_OTHER_PRIMARIES = {
    4: ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08)),
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06)),
    **dict.fromkeys((6, 7), ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))),
}

_TO_YCGCO = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
_BT601_WEIGHTS = (0.299, 0.587, 0.114)
_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_TO_ICTCP = {
    _PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    _HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 1305 / 8192, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073

_FAR_OUTSIDE = 0.1
"""Compression seldom leaves a pixel this far outside the RGB cube."""
_LEAST_SHARE, _LEAST_RATIO = 0.02, 4
"""A YCgCo tag is wrong if it puts this share of a frame far outside the cube, and this many times BT.601's share."""

_GAMMA = 2.4  # BT.1886
_WHITE_NITS = 203
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_KNEE = 0.75
"""Light up to this share of white is kept as it is. All that is brighter shares the rest of the range."""
_FULL_SIGNAL = 255 << 8
"""What swscale gives for a full signal in 16-bit RGB."""
_LEVELS = 1 << 16
_STRIP_PIXELS = 1 << 15
"""A strip's intermediate arrays stay in the processor's cache."""


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG)


def needs_mapping(frame: av.VideoFrame) -> bool:
    return is_hdr(frame) or frame.color_primaries in _WIDE_PRIMARIES


def has_rare_matrix(frame: av.VideoFrame) -> bool:
    """Whether its tag names a matrix that `to_signal` undoes."""
    return frame.colorspace in (_YCGCO, _BT2020_CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP) and _has_chroma(frame)


def claims_ycgco(frame: av.VideoFrame) -> bool:
    return frame.colorspace == _YCGCO and _has_chroma(frame)


def belies_ycgco(frame: av.VideoFrame) -> bool:
    """Whether much of the frame has colours that no YCgCo encoder could have been given, and that BT.601 explains."""
    planes = _planes(frame, VideoReformatter(), (min(frame.width, 128), min(frame.height, 128)), "POINT")
    as_tagged, as_bt601 = (
        (np.abs(_undone(planes, matrix) - 0.5).max(-1) > 0.5 + _FAR_OUTSIDE).mean()
        for matrix in (_TO_YCGCO, _to_ycbcr(*_BT601_WEIGHTS))
    )
    return bool(as_tagged >= max(_LEAST_SHARE, _LEAST_RATIO * as_bt601))


def is_dolby_profile_5(frame: av.VideoFrame) -> bool:
    """Whether it is Dolby Vision with no picture for other players. AV1's profile 10.0 is the same."""
    if (data := frame.side_data.get("DOVI_RPU_BUFFER")) is not None and len(header := bytes(data)) > 3:
        return header[0] == 0x19 and not header[3] >> 3 & 15  # These four bits are `vdr_rpu_profile`.
    return frame.side_data.get("DOVI_METADATA") is not None and frame.colorspace == _UNSPECIFIED


def refusal(frame: av.VideoFrame, is_profile_5: bool) -> str | None:
    """Why the frame's colours cannot be shown, and what to do about it."""
    if is_profile_5:
        return (
            "its colours are Dolby Vision profile 5, which cannot be decoded here. Convert it with an FFmpeg that has "
            "libplacebo: ffmpeg -i IN -vf libplacebo=colorspace=bt709:color_primaries=bt709:color_trc=bt709:"
            "range=tv:format=yuv420p OUT.mp4"
        )
    name = _REFUSED_MATRICES.get(frame.colorspace)
    if frame.colorspace == _ICTCP and not is_hdr(frame):
        name = "ICtCp with neither PQ nor HLG"
    if name is None or not _has_chroma(frame):
        return None
    return f"its colours are {name}, which cannot be decoded here. Export it as BT.709 from the program that made it"


def to_signal(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    """The uint16 RGB of a frame with a rare matrix, as swscale gives it for the others."""
    planes = _planes(frame, reformatter, (frame.width, frame.height), "BICUBIC")
    signal = np.empty(planes.shape, np.uint16)
    rows, undo = max(1, _STRIP_PIXELS // frame.width), _inverse(frame)
    for top in range(0, len(planes), rows):
        signal[top : top + rows] = np.clip(undo(planes[top : top + rows]), 0, 1) * _FULL_SIGNAL + 0.5
    return signal


def to_standard(signal: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """From uint16 RGB, encoded as the tags of `frame` say, to uint8 RGB."""
    primaries = _BT2020 if frame.color_primaries == _UNSPECIFIED else frame.color_primaries
    to_light, gamut, compresses = _light_table(frame.color_trc), _gamut_matrix(primaries), is_hdr(frame)
    rgb = np.empty(signal.shape, np.uint8)
    rows = max(1, _STRIP_PIXELS // signal.shape[1])
    for top in range(0, len(signal), rows):
        light = cv2.transform(to_light.take(signal[top : top + rows]), gamut)
        if compresses:
            light = _compressed(light)
        levels = np.clip(light * (_LEVELS - 1) + 0.5, 0, _LEVELS - 1).astype(np.uint16)
        rgb[top : top + rows] = _gamma_table().take(levels)
    return rgb


def _has_chroma(frame: av.VideoFrame) -> bool:
    return not frame.format.is_rgb and len(frame.format.components) >= 3


def _planes(frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int], filter_: str) -> np.ndarray:
    """Luma from 0 to 1 and chroma from -0.5 to 0.5, as [height, width, 3]."""
    is_full = frame.color_range == ColorRange.JPEG
    span = ColorRange.JPEG if is_full else ColorRange.MPEG
    # With the same matrix and range on both sides, swscale only resamples.
    stored = reformatter.reformat(
        frame,
        *size,
        "yuv444p16le",
        SWS_BT601,
        SWS_BT601,
        filter_,
        src_color_range=span,
        dst_color_range=span,
        threads=1,
    ).to_ndarray()
    if is_full:
        black, luma = 0, 256 - 2.0 ** (8 - frame.format.components[0].bits)
    else:
        black, luma = 16, 219
    chroma = luma if is_full or frame.colorspace == _YCGCO else 224
    return (stored / np.float32(256) - np.array([black, 128, 128], "f4")) / np.array([luma, chroma, chroma], "f4")


def _inverse(frame: av.VideoFrame) -> Callable[[np.ndarray], np.ndarray]:
    """What turns the frame's planes into its RGB signal."""
    matrix, transfer = frame.colorspace, frame.color_trc
    if matrix == _YCGCO:
        return lambda planes: _undone(planes, _TO_YCGCO)
    if matrix == _ICTCP:
        to_ictcp = _TO_ICTCP[transfer]
        return lambda planes: _encoded(_undone(_linear(_undone(planes, to_ictcp), transfer), _TO_LMS), transfer)
    primaries = _BT2020 if matrix == _BT2020_CONSTANT else frame.color_primaries
    weights = _to_xyz((_WIDE_PRIMARIES | _OTHER_PRIMARIES).get(primaries, _BT709))[1].tolist()
    if matrix == _DERIVED:
        return lambda planes: _undone(planes, _to_ycbcr(*weights))
    return lambda planes: _from_constant_luminance(planes, weights, transfer)


def _undone(planes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return cv2.transform(planes, np.linalg.inv(matrix))


def _to_ycbcr(red: float, green: float, blue: float) -> np.ndarray:
    luma = np.array([red, green, blue])
    return np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])


def _from_constant_luminance(planes: np.ndarray, weights: list[float], transfer: int) -> np.ndarray:
    def channel(difference: np.ndarray, weight: float) -> np.ndarray:
        rest, own = _encoded(np.array([1 - weight, weight]), transfer).tolist()
        return luma + 2 * np.where(difference < 0, difference * rest, difference * (1 - own))

    luma = planes[..., 0]
    red, blue = channel(planes[..., 2], weights[0]), channel(planes[..., 1], weights[2])
    green = _linear(luma, transfer) - weights[0] * _linear(red, transfer) - weights[2] * _linear(blue, transfer)
    return np.stack([red, _encoded(green / weights[1], transfer), blue], -1)


def _linear(signal: np.ndarray, transfer: int) -> np.ndarray:
    """The light from 0 to 1 that a signal encodes: the display's for PQ, and otherwise the scene's."""
    signal = np.clip(signal, 0, 1)
    if transfer == _PQ:
        root = signal ** (1 / _PQ_M2)
        return (np.maximum(root - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)
    if transfer == _HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))


def _encoded(light: np.ndarray, transfer: int) -> np.ndarray:
    """The inverse of `_linear`."""
    light = np.clip(light, 0, 1)
    if transfer == _PQ:
        power = light**_PQ_M1
        return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2
    if transfer == _HLG:
        logarithm = _HLG_A * np.log(np.maximum(12 * light, 1) - _HLG_B) + _HLG_C
        return np.where(light <= 1 / 12, np.sqrt(3 * light), logarithm)
    return np.where(light < 0.018, 4.5 * light, 1.099 * light**0.45 - 0.099)


def _compressed(light: np.ndarray) -> np.ndarray:
    """A Möbius curve above the knee. It scales a pixel's three channels alike, which keeps the hue."""
    peak = np.maximum(functools.reduce(np.maximum, cv2.split(light)), _KNEE)
    gain = (1 - (1 - _KNEE) ** 2 / (peak + (1 - 2 * _KNEE))) / peak
    return light * cv2.merge([gain] * 3)


@functools.cache
def _light_table(transfer: int) -> np.ndarray:
    """The displayed light for each 16-bit signal, where white is 1."""
    signal = np.minimum(np.arange(_LEVELS) / _FULL_SIGNAL, 1)
    if transfer == _PQ:
        light = 10_000 * _linear(signal, _PQ) / _WHITE_NITS
    elif transfer == _HLG:
        # The system gamma acts on each channel, as in FFmpeg's zscale filter.
        light = _HLG_PEAK_NITS * _linear(signal, _HLG) ** _HLG_GAMMA / _WHITE_NITS
    else:
        light = signal**_GAMMA
    return light.astype(np.float32)


@functools.cache
def _gamma_table() -> np.ndarray:
    return np.round(255 * np.linspace(0, 1, _LEVELS) ** (1 / _GAMMA)).astype(np.uint8)


@functools.cache
def _gamut_matrix(primaries: int) -> np.ndarray:
    """From linear RGB with these primaries to BT.709's. White stays white."""
    return np.linalg.solve(_to_xyz(_BT709), _to_xyz(_WIDE_PRIMARIES.get(primaries, _BT709))).astype(np.float32)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
