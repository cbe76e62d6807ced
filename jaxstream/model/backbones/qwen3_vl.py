"""Qwen3-VL: a tower whose inner states also reach the decoder (DeepStack), and a Qwen3 decoder with M-RoPE."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import NonNegativeInt, PositiveInt

from jaxstream.errors import UserError
from jaxstream.model import qwen_vl
from jaxstream.model.attention import Kernel
from jaxstream.model.layers import Embedding, LayerNorm, Linear, run_layers
from jaxstream.model.qwen_vl import EPS, MERGED, Merger, QwenTowerSpec, QwenVl, QwenVlTemplate
from jaxstream.model.rope import Rope
from jaxstream.model.spec import BaseFiles, FileMap, require
from jaxstream.model.weight_names import WeightNames

_NAMES = WeightNames(
    "transformers",
    "model.language_model.",
    "lm_head.",
    {
        "tower.layers.": "model.visual.blocks.{layer}.",
        "tower.patch_embed.": "model.visual.patch_embed.proj.",
        "tower.": "model.visual.",
        "projector.": "model.visual.",
    },
    r"deepstack_merger_list\.\d+|merger",
)


class Qwen3VlTemplate(QwenVlTemplate):
    timestamp = "<{time:.1f} seconds>"
    default_system = ""
    empty_system = None


class DeepStackTowerSpec(QwenTowerSpec):
    positions: PositiveInt = 2304
    """The learned table of positions is a square of this many entries."""
    taps: tuple[NonNegativeInt, ...]
    """The outputs of these layers go to the decoder's first layers."""

    activation: ClassVar = "gelu_pytorch_tanh"
    mlp_matmuls: ClassVar = 2
    config_keys: ClassVar = {
        "patch_size": ("patch_size", 16),
        "hidden_size": ("hidden_size", 1152),
        "intermediate_size": ("intermediate_size", 4304),
        "num_heads": ("num_heads", 16),
        "num_layers": ("depth", 27),
        "positions": ("num_position_embeddings", 2304),
        "taps": ("deepstack_visual_indexes", (8, 16, 24)),
    }


class DeepStackLayer(nnx.Module):
    """It is built with the weights of all layers stacked, and is called with one layer's slice of them."""

    def __init__(self, spec: DeepStackTowerSpec) -> None:
        size, stack = spec.hidden_size, (spec.num_layers,)
        self.norm1 = LayerNorm(size, EPS, stack)
        self.attn = qwen_vl.TowerAttention(spec)
        self.norm2 = LayerNorm(size, EPS, stack)
        self.linear_fc1 = Linear(size, spec.intermediate_size, bias=True, stack=stack)
        self.linear_fc2 = Linear(spec.intermediate_size, size, bias=True, stack=stack)

    def __call__(self, x: jax.Array, rope: Rope, kernel: Kernel) -> jax.Array:
        with jax.named_scope("attention"):
            x += self.attn(self.norm1(x), rope, kernel)
        with jax.named_scope("mlp"):
            return x + self.linear_fc2(jax.nn.gelu(self.linear_fc1(self.norm2(x)), approximate=True))


class DeepStackTower(nnx.Module):
    def __init__(self, spec: DeepStackTowerSpec, tokens: int) -> None:
        self.spec, self.tokens = spec, tokens
        self.patch_embed = qwen_vl.StillPatchEmbedding(spec, *Qwen3Vl.normalization, bias=True)
        self.pos_embed = Embedding(spec.positions, spec.hidden_size)
        self.layers = DeepStackLayer(spec)

    def __call__(self, frames: jax.Array, kernel: Kernel) -> jax.Array:
        """A frame's features are the last layer's output, followed by that of each tap."""
        spec, grid = self.spec, self.spec.grid((frames.shape[2], frames.shape[1]))
        places = qwen_vl.patch_places(*grid)
        x, rope, states = self.patch_embed(frames, places), qwen_vl.tower_rope(spec, places), []
        x += self._positions(*grid)[places[:, 0], places[:, 1]].astype(x.dtype)
        ends = [tap + 1 for tap in spec.taps]
        for first, stop in zip([0, *ends], [*ends, spec.num_layers], strict=True):
            x = run_layers(self.layers, range(first, stop), lambda layer, x: layer(x, rope, kernel), x)
            states.append(x)
        return qwen_vl.as_features([x, *states[:-1]], self.tokens)

    def _positions(self, rows: int, columns: int) -> jax.Array:
        """Resizes the table bilinearly, with its corners on those of the grid."""
        side = math.isqrt(self.spec.positions)
        table = self.pos_embed.weight[...][: side**2].reshape(side, side, -1).astype(jnp.float32)
        for count in (rows, columns):
            at = np.linspace(0, side - 1, count)
            lower, weight = at.astype(int), (at % 1).astype(np.float32)[:, None, None]
            table = ((1 - weight) * table[lower] + weight * table[np.minimum(lower + 1, side - 1)]).swapaxes(0, 1)
        return table


class DeepStackProjector(nnx.Module):
    def __init__(self, spec: "Qwen3Vl") -> None:
        size = spec.tower.hidden_size
        self.merger = Merger(spec, LayerNorm(size, EPS))
        self.deepstack_merger_list = nnx.List([Merger(spec, LayerNorm(MERGED * size, EPS)) for _ in spec.tower.taps])

    def __call__(self, features: jax.Array) -> list[jax.Array]:
        mergers = [self.merger, *self.deepstack_merger_list]
        return [merger(own) for merger, own in zip(mergers, jnp.split(features, len(mergers), axis=-1), strict=True)]


class Qwen3Vl(QwenVl):
    family: str = "qwen3_vl"
    tower: DeepStackTowerSpec

    model_types: ClassVar = {"qwen3_vl": "Qwen3-VL"}
    architecture: ClassVar = "Qwen3VLForConditionalGeneration"
    template: ClassVar = Qwen3VlTemplate
    stored_names: ClassVar = _NAMES
    adapter_names: ClassVar = (_NAMES,)

    @property
    def mergers(self) -> int:
        return 1 + len(self.tower.taps)

    def build_tower(self) -> DeepStackTower:
        return DeepStackTower(self.tower, self.geometry.tokens)

    def build_projector(self) -> DeepStackProjector:
        return DeepStackProjector(self)

    @classmethod
    def from_files(cls, files: BaseFiles) -> tuple[Self, FileMap]:
        config = files.config
        require(config, files.path, quantization_config=(None,))
        files.processor(*cls.normalization, qwen_vl.BICUBIC)
        tower = DeepStackTowerSpec.from_config(config.get("vision_config") or {}, files.path)
        if list(tower.taps) != [layer for layer in range(tower.num_layers) if layer in tower.taps]:
            raise UserError(
                f"{files.path}: deepstack_visual_indexes = {list(tower.taps)} should ascend, "
                f"and lie below the tower's depth of {tower.num_layers}"
            )
        text = {"rope_theta": 5e5, "vocab_size": 151_936, **(config.get("text_config") or {}), "model_type": "qwen3"}
        decoder = files.decoder(text, _NAMES, mrope_section=(24, 20, 20), mrope_interleaved=True)
        return cls(decoder=decoder, tower=tower), FileMap(_NAMES, {})
