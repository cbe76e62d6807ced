"""Maps HDR and wide-gamut pictures to standard dynamic range with BT.709 primaries.

The transfer functions are BT.2100's, and HDR's reference white (BT.2408) becomes SDR's white.
"""

import functools

import av
import cv2
import numpy as np

_PQ, _HLG = 16, 18
_UNSPECIFIED, _BT2020 = 2, 9
"""The code points here are those of ITU-T H.273."""
_D65 = (0.3127, 0.3290)
_BT709 = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_WIDE_PRIMARIES = {_BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)), 11: _P3, 12: _P3}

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
        root = signal ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / _WHITE_NITS
    elif transfer == _HLG:
        a, b, c = 0.17883277, 0.28466892, 0.55991073
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
        # The system gamma acts on each channel, as in FFmpeg's zscale filter.
        light = _HLG_PEAK_NITS * scene**_HLG_GAMMA / _WHITE_NITS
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
