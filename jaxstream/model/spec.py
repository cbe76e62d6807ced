"""The sizes and choices that fix a model's function. Imports no JAX."""

import math

import numpy as np
from pydantic import ConfigDict, PositiveFloat, PositiveInt

from jaxstream.config import HeadKind, Lora, Pooling, Settings

_STORED_NAMES = {
    "vocab_size": "vocabulary",
    "hidden_size": "width",
    "intermediate_size": "mlp_width",
    "num_heads": "heads",
    "num_kv_heads": "key_heads",
    "head_dim": "head_size",
    "num_layers": "layers",
    "rope_theta": "rope_base",
}


class Sizes(Settings):
    """The sizes of a transformer. Stored models spell some of the fields in their own way."""

    model_config = ConfigDict(
        alias_generator=lambda name: _STORED_NAMES.get(name, name), validate_by_name=True, serialize_by_alias=True
    )


class TowerSpec(Sizes):
    image_size: PositiveInt
    patch_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    eps: PositiveFloat = 1e-6

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


class DecoderSpec(Sizes):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    num_layers: PositiveInt
    rope_theta: PositiveFloat = 1e6
    eps: PositiveFloat = 1e-6
    qkv_bias: bool = True
    tied: bool = False
    """Whether the embeddings serve as `lm_head`."""

    def rope_frequencies(self) -> np.ndarray:
        return self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)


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
        return len(self.pooled_lines()) ** 2, self.tower.hidden_size if self.tower else 0


SHAPES = {
    "7b": ModelSpec(
        tower=TowerSpec(
            image_size=384, patch_size=14, hidden_size=1152, intermediate_size=4304, num_heads=16, num_layers=26
        ),
        decoder=DecoderSpec(
            vocab_size=152_064,
            hidden_size=3584,
            intermediate_size=18_944,
            num_heads=28,
            num_kv_heads=4,
            head_dim=128,
            num_layers=28,
        ),
    ),
    "quarter": ModelSpec(
        tower=TowerSpec(
            image_size=384, patch_size=14, hidden_size=288, intermediate_size=1076, num_heads=4, num_layers=7
        ),
        decoder=DecoderSpec(
            vocab_size=9504,
            hidden_size=896,
            intermediate_size=4736,
            num_heads=7,
            num_kv_heads=1,
            head_dim=128,
            num_layers=7,
        ),
    ),
    "tiny": ModelSpec(
        tower=TowerSpec(image_size=32, patch_size=8, hidden_size=48, intermediate_size=96, num_heads=2, num_layers=2),
        decoder=DecoderSpec(
            vocab_size=512,
            hidden_size=96,
            intermediate_size=192,
            num_heads=4,
            num_kv_heads=2,
            head_dim=24,
            num_layers=2,
        ),
    ),
}
"""LLaVA-OneVision 7B, the shape that CPU benchmarks use, and the shape of the embedded default."""
