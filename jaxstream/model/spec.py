"""The sizes and choices that fix a model's function. Imports no JAX."""

import math

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from jaxstream.config import HeadKind, Lora, Pooling, Settings


class TowerSpec(Settings):
    image_size: PositiveInt
    patch_size: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt
    layers: PositiveInt
    eps: PositiveFloat = 1e-6

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


class DecoderSpec(Settings):
    vocabulary: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt
    key_heads: PositiveInt
    head_size: PositiveInt
    layers: PositiveInt
    rope_base: PositiveFloat = 1e6
    eps: PositiveFloat = 1e-6
    qkv_bias: bool = True
    tied: bool = False
    """Whether the embeddings serve as `lm_head`."""

    def rope_frequencies(self) -> np.ndarray:
        return self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)


class ModelSpec(Settings):
    decoder: DecoderSpec
    tower: TowerSpec | None = None
    pooling: Pooling = "bilinear"
    pool_stride: PositiveInt = 4
    heads: tuple[tuple[str, HeadKind], ...] = ()
    lora: Lora | None = None

    def pooling_matrix(self) -> np.ndarray:
        """[pooled side, grid]: each output's weights along one side of the patch grid."""
        if self.tower is None:
            return np.zeros((0, 0), np.float32)
        grid, stride = self.tower.grid, self.pool_stride
        if self.pooling != "bilinear":
            window = np.arange(grid) // stride == np.arange(grid // stride)[:, None]
            return window.astype(np.float32) / stride
        side = math.ceil(grid / stride)
        centres = np.clip(((2 * np.arange(side) + 1) * grid - side) / (2 * side), 0, grid - 1)
        return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(grid))).astype(np.float32)

    def pooled_lines(self) -> np.ndarray:
        """The rows, and equally the columns, of the patch grid that pooling reads."""
        return np.flatnonzero(self.pooling_matrix().any(axis=0))

    @property
    def tokens_per_frame(self) -> int:
        return len(self.pooling_matrix()) ** 2

    @property
    def feature_shape(self) -> tuple[int, int]:
        """What the tower hands over for one frame: the positions that pooling reads, by its width."""
        return len(self.pooled_lines()) ** 2, self.tower.width if self.tower else 0


SHAPES = {
    "7b": ModelSpec(
        tower=TowerSpec(image_size=384, patch_size=14, width=1152, mlp_width=4304, heads=16, layers=26),
        decoder=DecoderSpec(
            vocabulary=152_064, width=3584, mlp_width=18_944, heads=28, key_heads=4, head_size=128, layers=28
        ),
    ),
    "quarter": ModelSpec(
        tower=TowerSpec(image_size=384, patch_size=14, width=288, mlp_width=1076, heads=4, layers=7),
        decoder=DecoderSpec(vocabulary=9504, width=896, mlp_width=4736, heads=7, key_heads=1, head_size=128, layers=7),
    ),
    "tiny": ModelSpec(
        tower=TowerSpec(image_size=32, patch_size=8, width=48, mlp_width=96, heads=2, layers=2),
        decoder=DecoderSpec(vocabulary=512, width=96, mlp_width=192, heads=4, key_heads=2, head_size=24, layers=2),
    ),
}
"""LLaVA-OneVision 7B, the shape that CPU benchmarks use, and the shape of the embedded default."""
