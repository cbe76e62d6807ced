"""Resizes and degrades a frame, between the decoder and the vision tower."""

from collections.abc import Iterable
from fractions import Fraction

import cv2
import numpy as np
from PIL import Image

from jaxstream.data.example import Degradation, DegradationKind

NOISE_BLOCK = 32


def fitted_size(size: tuple[int, int], box: tuple[int, int]) -> tuple[int, int]:
    """Returns the largest width and height of this shape within `box`, truncated to integers."""
    width, height = size
    if box[0] * height <= box[1] * width:
        return box[0], max(1, height * box[0] // width)
    return max(1, width * box[1] // height), box[1]


def letterbox(rgb: np.ndarray, size: int | tuple[int, int]) -> np.ndarray:
    """Scales to fit a square, or a width and height. Pads with black, the odd pixel going to the bottom or right."""
    box = size if isinstance(size, tuple) else (size, size)
    width, height = fitted_size((rgb.shape[1], rgb.shape[0]), box)
    top, left = (box[1] - height) // 2, (box[0] - width) // 2
    padded = np.zeros((box[1], box[0], 3), np.uint8)
    padded[top : top + height, left : left + width] = cv2.resize(rgb, (width, height))
    return padded


def bicubic(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Stretches to a width and height. Pillow antialiases, as transformers' processors do and OpenCV does not."""
    return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC))


def lanczos_twice(longest: int, rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scales the long side to `longest` and the short one to an even number, and then stretches to `size`."""
    height, width = rgb.shape[:2]
    short = int(longest / (width / height) if width >= height else longest * (width / height))
    short = max(1, short + short % 2)
    between = (longest, short) if width >= height else (short, longest)
    picture = Image.fromarray(rgb).resize(between, Image.Resampling.LANCZOS)
    return np.asarray(picture.resize(size, Image.Resampling.LANCZOS))


def degrade(rgb: np.ndarray, degradations: Iterable[Degradation], index: int, fps: Fraction) -> np.ndarray:
    """Returns frame `index` after each degradation that covers its time. `rgb` is left as it is."""
    # The time is rounded as the span's ends were, so that frame 3 at 10 fps lies in a span that ends at 0.3.
    time = float(index / fps)
    for degradation in degradations:
        if degradation.start <= time <= degradation.end:
            rgb = _apply_degradation(rgb, degradation.kind, index)
    return rgb


def _apply_degradation(rgb: np.ndarray, kind: DegradationKind, index: int) -> np.ndarray:
    height, width = rgb.shape[:2]
    match kind:
        case "quality":
            coarse = cv2.resize(cv2.resize(rgb, (64, 64)), (width, height), interpolation=cv2.INTER_NEAREST)
            return cv2.GaussianBlur(coarse, (5, 5), 0)
        case "block_noise":
            # The seed is the index alone, so that the frame's features can be cached.
            rng = np.random.default_rng(index)
            noisy = rgb.copy()
            chosen = rng.random((-(-height // NOISE_BLOCK), -(-width // NOISE_BLOCK))) < 0.1
            for top, left in np.argwhere(chosen) * NOISE_BLOCK:
                block = noisy[top : top + NOISE_BLOCK, left : left + NOISE_BLOCK]
                block[:] = rng.integers(0, 50, block.shape, np.uint8)
            return noisy
        case "color_banding":
            return rgb // 64 * 64
        case "blackout":
            return np.zeros_like(rgb)
