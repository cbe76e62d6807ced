"""Qwen2.5-VL: a tower with windowed attention, a merger, and a Qwen2 decoder with M-RoPE."""

from typing import ClassVar, Self

import jax
import numpy as np
from flax import nnx
from pydantic import NonNegativeInt, PositiveInt

from jaxstream.data.geometry import Size
from jaxstream.errors import UserError
from jaxstream.model import qwen_vl
from jaxstream.model.attention import Kernel
from jaxstream.model.layers import Linear, RMSNorm, run_layers
from jaxstream.model.qwen_vl import EPS, Merger, QwenTowerSpec, QwenVl, QwenVlTemplate
from jaxstream.model.rope import Rope
from jaxstream.model.spec import BaseFiles, FileMap, require
from jaxstream.model.weight_names import WeightNames

_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_TEXT_DEFAULTS = {
    "vocab_size": 152_064,
    "hidden_size": 8192,
    "intermediate_size": 29_568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


def _names(decoder: str, visual: str) -> WeightNames:
    vision = {
        "tower.layers.": "blocks.{layer}.",
        "tower.patch_embed.": "patch_embed.proj.",
        "projector.norm.": "merger.ln_q.",
        "projector.linear_fc1.": "merger.mlp.0.",
        "projector.linear_fc2.": "merger.mlp.2.",
    }
    return WeightNames("transformers", decoder, "lm_head.", {ours: visual + x for ours, x in vision.items()}, "merger")


_FILES = _names("model.", "visual.")
"""These are the names in the published files, and until release 4.52 of transformers those of its modules too."""
_MODULES = _names("model.language_model.", "model.visual.")


class Qwen25VlTemplate(QwenVlTemplate):
    default_system = empty_system = "You are a helpful assistant."


class WindowedTowerSpec(QwenTowerSpec):
    window_size: PositiveInt = 112
    """A window is this many pixels a side."""
    full_layers: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)
    """These layers attend over the whole frame."""
    tokens_per_second: PositiveInt = 2
    """Only transformers' layout of video reads this."""

    activation: ClassVar = "silu"
    mlp_matmuls: ClassVar = 3
    config_keys: ClassVar = {
        "patch_size": ("patch_size", 14),
        "hidden_size": ("hidden_size", 3584),
        "intermediate_size": ("intermediate_size", 3420),
        "num_heads": ("num_heads", 16),
        "num_layers": ("depth", 32),
        "window_size": ("window_size", 112),
        "full_layers": ("fullatt_block_indexes", (7, 15, 23, 31)),
        "tokens_per_second": ("tokens_per_second", 4),
    }

    def windows(self, size: Size) -> list[np.ndarray]:
        """Gives the numbers of the patches in each window, longest first. Those at the right and bottom are ragged."""
        side = self.window_size // (2 * self.patch_size) * 2
        _, window = np.unique(qwen_vl.patch_places(*self.grid(size)) // side, axis=0, return_inverse=True)
        return sorted((np.flatnonzero(window == number) for number in range(window.max() + 1)), key=len, reverse=True)

    def attended_pairs(self, size: Size) -> int:
        lengths, full = list(map(len, self.windows(size))), len({*self.full_layers} & {*range(self.num_layers)})
        return full * sum(lengths) ** 2 + (self.num_layers - full) * sum(length**2 for length in lengths)


class WindowedLayer(nnx.Module):
    """It is built with the weights of all layers stacked, and is called with one layer's slice of them."""

    def __init__(self, spec: WindowedTowerSpec) -> None:
        size, stack = spec.hidden_size, (spec.num_layers,)
        self.norm1 = RMSNorm(size, EPS, stack)
        self.attn = qwen_vl.TowerAttention(spec)
        self.norm2 = RMSNorm(size, EPS, stack)
        self.gate_proj = Linear(size, spec.intermediate_size, bias=True, stack=stack)
        self.up_proj = Linear(size, spec.intermediate_size, bias=True, stack=stack)
        self.down_proj = Linear(spec.intermediate_size, size, bias=True, stack=stack)

    def __call__(self, x: jax.Array, rope: Rope, kernel: Kernel, windows: list[int]) -> jax.Array:
        with jax.named_scope("attention"):
            x += self.attn(self.norm1(x), rope, kernel, windows)
        with jax.named_scope("mlp"):
            normed = self.norm2(x)
            return x + self.down_proj(jax.nn.silu(self.gate_proj(normed)) * self.up_proj(normed))


class WindowedTower(nnx.Module):
    def __init__(self, spec: WindowedTowerSpec, tokens: int) -> None:
        self.spec, self.tokens = spec, tokens
        self.patch_embed = qwen_vl.StillPatchEmbedding(spec, _MEAN, _DEVIATION, bias=False)
        self.layers = WindowedLayer(spec)

    def __call__(self, frames: jax.Array, kernel: Kernel) -> jax.Array:
        """The patches go through all layers in the order of their windows."""
        spec, size = self.spec, (frames.shape[2], frames.shape[1])
        windows = spec.windows(size)
        order, lengths = np.concatenate(windows), list(map(len, windows))
        places = qwen_vl.patch_places(*spec.grid(size))[order]
        x, rope, first = self.patch_embed(frames, places), qwen_vl.tower_rope(spec, places), 0
        for full in sorted({*spec.full_layers, spec.num_layers}):
            windowed, whole = range(spec.num_layers)[first:full], range(spec.num_layers)[full : full + 1]
            x = run_layers(self.layers, windowed, lambda layer, x: layer(x, rope, kernel, lengths), x)
            x = run_layers(self.layers, whole, lambda layer, x: layer(x, rope, kernel, []), x)
            first = full + 1
        return qwen_vl.as_features([x[:, np.argsort(order)]], self.tokens)


class Qwen25Vl(QwenVl):
    family: str = "qwen2_5_vl"
    tower: WindowedTowerSpec

    model_types: ClassVar = {"qwen2_5_vl": "Qwen2.5-VL"}
    architecture: ClassVar = "Qwen2_5_VLForConditionalGeneration"
    template: ClassVar = Qwen25VlTemplate
    normalization: ClassVar = (_MEAN, _DEVIATION)
    stored_names: ClassVar = _FILES
    adapter_names: ClassVar = (_MODULES, _FILES)
    score_renames: ClassVar = ((r"(model\.)?visual\.", "visual."), (r"model\.(language_model\.)?", "model."))

    @property
    def mergers(self) -> int:
        return 1

    def build_tower(self) -> WindowedTower:
        return WindowedTower(self.tower, self.geometry.tokens)

    def build_projector(self) -> Merger:
        return Merger(self, RMSNorm(self.tower.hidden_size, EPS))

    @classmethod
    def from_files(cls, files: BaseFiles) -> tuple[Self, FileMap]:
        config = files.config
        require(config, files.path, quantization_config=(None,))
        files.processor(_MEAN, _DEVIATION, qwen_vl.BICUBIC)
        tower = WindowedTowerSpec.from_config(config.get("vision_config") or {}, files.path)
        if tower.window_size < 2 * tower.patch_size:
            raise UserError(f"{files.path}: window_size = {tower.window_size} should cover at least two patches")
        names = _MODULES if any(name.startswith(_MODULES.decoder) for name in files.tensors) else _FILES
        text = {**_TEXT_DEFAULTS, **(config.get("text_config") or config), "model_type": "qwen2"}
        return cls(decoder=files.decoder(text, names, mrope_section=(16, 24, 24)), tower=tower), FileMap(names, {})
