"""LLaVA-OneVision: a SigLIP tower, a two-layer projector with pooling, and a decoder that reads ChatML.

A Qwen2 or Llama model opens as one of these without a tower, and `model.tower` can give it one.
"""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import PositiveInt

from jaxstream.config import AdapterNames, Pooling
from jaxstream.data.chat_template import ChatML, ChatTemplate
from jaxstream.data.geometry import FrameGeometry, Size
from jaxstream.data.video.transforms import letterbox
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.backbones import unsupported
from jaxstream.model.layers import Linear
from jaxstream.model.siglip import SO400M, Siglip, SiglipSpec
from jaxstream.model.spec import BaseFiles, DecoderSpec, FileMap, FrameCosts, HubConfig, ModelSpec, require
from jaxstream.model.weight_names import WeightNames


def _names(style: AdapterNames, decoder: str, lm_head: str, tower: str, outer: str = "") -> WeightNames:
    linears = ("model.mm_projector.0.", "model.mm_projector.2.")
    if style == "transformers":
        linears = (f"{outer}multi_modal_projector.linear_1.", f"{outer}multi_modal_projector.linear_2.")
    vision = {
        "tower.layers.": tower + "encoder.layers.{layer}.",
        "tower.": tower + "embeddings.",
        "projector.linear_1.": linears[0],
        "projector.linear_2.": linears[1],
    }
    return WeightNames(style, decoder, lm_head, vision, "mm_projector|multi_modal_projector")


_LMMS_TOWER = "model.vision_tower.vision_tower.vision_model."
_TOWER = "vision_tower.vision_model."
LMMS = _names("lmms", "model.", "lm_head.", _LMMS_TOWER)
TRANSFORMERS = _names("transformers", "language_model.model.", "language_model.lm_head.", _TOWER)
"""These are the names of files in transformers' layout, and until its release 4.52 those of its modules too."""
TRANSFORMERS_MODULES = _names("transformers", "model.language_model.", "lm_head.", "model.vision_tower.", "model.")

_UNUSED = re.compile(
    r"(^|\.)(image_newline|position_ids|rotary_emb\.inv_freq|post_layernorm\.\w+)$"
    r"|(^|vision_model\.|vision_tower\.)head\."
)
_SIGLIP_TEXT = re.compile(r"text_model\.|logit_(scale|bias)$")
_KEPT_IMAGE_KEYS = ("image_token_index", "video_token_index", "image_grid_pinpoints", "vision_aspect_ratio")

_SCORE_CODE = '''
def resize(rgb):
    """Scales a frame's long side to the tower's size, and pads it with black to a square."""
    (height, width), side = rgb.shape[:2], SETTINGS["sizes"][0][0]
    width, height = (max(1, length * side // max(width, height)) for length in (width, height))
    top, left, square = (side - height) // 2, (side - width) // 2, np.zeros((side, side, 3), np.uint8)
    square[top : top + height, left : left + width] = cv2.resize(rgb, (width, height))
    return square


def final_states(model, ids, frames):
    """Runs the parts one by one, because the stock `forward` pools with a stride of 2 and adds a newline token."""
    stride, tokens, functions = SETTINGS["pool_stride"], [], torch.nn.functional
    for some in torch.stack(frames).split(8):
        patches = model.multi_modal_projector(model.vision_tower(some, output_hidden_states=True).hidden_states[-1])
        side = round(patches.shape[1] ** 0.5)
        image = patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        if SETTINGS["pooling"] == "bilinear":
            pooled = functions.interpolate(image, size=-(-side // stride), mode="bilinear")
        else:
            pooled = (functions.max_pool2d if SETTINGS["pooling"] == "max" else functions.avg_pool2d)(image, stride)
        tokens.append(pooled.flatten(2).transpose(1, 2).flatten(0, 1))
    inputs = model.language_model.embed_tokens(ids.clamp(min=0))
    inputs[ids == FRAME] = torch.cat(tokens)
    return model.language_model(inputs_embeds=inputs).last_hidden_state
'''


class Projector(nnx.Module):
    def __init__(self, spec: "LlavaOnevision") -> None:
        self.spec = spec
        self.linear_1 = Linear(spec.geometry.features[1], spec.decoder.hidden_size, bias=True)
        self.linear_2 = Linear(spec.decoder.hidden_size, spec.decoder.hidden_size, bias=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = jax.nn.gelu(self.linear_1(features), approximate=False)
        along_side = self.spec.pooling_matrix()[:, self.spec.pooled_lines()]
        if self.spec.pooling == "max":
            *frames, _, hidden_size = hidden.shape
            side, stride = len(along_side), self.spec.pool_stride
            windows = self.linear_2(hidden).reshape(*frames, side, stride, side, stride, hidden_size)
            return windows.max(axis=(-4, -2)).reshape(*frames, side * side, hidden_size)
        # The weights of each output sum to 1, so pooling commutes with the second layer and its bias.
        pool = jnp.asarray(np.kron(along_side, along_side), hidden.dtype)
        # With a copy of the small matrix for each frame, the large operand needs no transposing.
        return self.linear_2(jnp.broadcast_to(pool, (*hidden.shape[:-2], *pool.shape)) @ hidden)


class LlavaOnevision(ModelSpec):
    family: str = "llava_onevision"
    tower: SiglipSpec | None = None
    pooling: Pooling = "bilinear"
    pool_stride: PositiveInt = 4

    model_types: ClassVar = {
        **dict.fromkeys(("llava_onevision", "llava_qwen", "llava"), "LLaVA-OneVision, from lmms-lab or llava-hf"),
        **dict.fromkeys(("qwen2", "llama"), "Qwen2 and Llama with ChatML turns, alone or with a SigLIP model.tower"),
    }
    options: ClassVar = ("pooling", "pool_stride")
    template: ClassVar[type[ChatTemplate]] = ChatML
    stored_names: ClassVar = TRANSFORMERS
    adapter_names: ClassVar = (LMMS, TRANSFORMERS_MODULES, TRANSFORMERS)
    unused_in_adapters: ClassVar = {"model.image_newline": "image_newline"}
    config_tokens: ClassVar = {"image_token_index": "<image>", "video_token_index": "<video>"}
    score_code: ClassVar = _SCORE_CODE
    score_renames: ClassVar = (
        (_SIGLIP_TEXT.pattern, None),
        (r".*?(?=embeddings\.(patch|position)_embedding|encoder\.layers\.)", _TOWER),
        (r".*(mm_projector\.0|multi_modal_projector\.linear_1)", "multi_modal_projector.linear_1"),
        (r".*(mm_projector\.2|multi_modal_projector\.linear_2)", "multi_modal_projector.linear_2"),
        (r"(.*\.)?(?=embed_tokens\.|layers\.\d|norm\.weight)", TRANSFORMERS.decoder),
    )

    def pooling_matrix(self) -> np.ndarray:
        """Gives [pooled side, grid], the weights of each output along one side of the patch grid."""
        assert self.tower
        grid, stride = self.tower.grid, self.pool_stride
        if self.pooling != "bilinear":
            if stride > grid:
                raise UserError(f"model.pool_stride={stride} is more than the tower's {grid} patches")
            window = np.arange(grid) // stride == np.arange(grid // stride)[:, None]
            return window.astype(np.float32) / stride
        side = math.ceil(grid / stride)
        centres = np.clip(((2 * np.arange(side) + 1) * grid - side) / (2 * side), 0, grid - 1)
        return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(grid))).astype(np.float32)

    def pooled_lines(self) -> np.ndarray:
        """Gives the rows, and equally the columns, of the patch grid that pooling reads. The tower skips the rest."""
        return np.flatnonzero(self.pooling_matrix().any(axis=0))

    def build_tower(self) -> Siglip:
        assert self.tower
        lines = self.pooled_lines()
        return Siglip(self.tower, wanted=(lines[:, None] * self.tower.grid + lines).ravel().tolist())

    def build_projector(self) -> Projector:
        return Projector(self)

    @property
    def geometry(self) -> FrameGeometry:
        if not self.tower:
            return FrameGeometry(((0, 0),))
        size, features = self.tower.image_size, (len(self.pooled_lines()) ** 2, self.tower.hidden_size)
        return FrameGeometry(((size, size),), len(self.pooling_matrix()) ** 2, features, letterbox)

    def costs_at(self, size: Size) -> FrameCosts:
        assert self.tower
        (positions, inputs), hidden_size = self.geometry.features, self.decoder.hidden_size
        return FrameCosts(
            patches=self.tower.grid**2,
            tower_flops=self.tower.flops(positions),
            tower_activations=self.tower.activations,
            projector_flops=4 * positions * inputs * hidden_size + 6 * self.geometry.tokens * hidden_size**2,
            projector_activations=2 * positions * hidden_size,
        )

    @property
    def feature_key(self) -> str:
        """Stored caches know the tower by this spelling."""
        assert self.tower
        sizes = ", ".join(f"{name}={value!r}" for name, value in self.tower.model_dump().items())
        return f"TowerSpec({sizes}), {self.pooled_lines().tolist()}"

    @classmethod
    def from_files(cls, files: BaseFiles) -> tuple[Self, FileMap]:
        config, tower = files.config, None
        text_config = _text_config(config, files.path, files.strict)
        if config.get("model_type") == "llava_onevision":
            tower = SiglipSpec.from_config(config.get("vision_config") or {}, files.path)
        elif _is_lmms(config):
            tower = _named_tower(config["mm_vision_tower"], files)
        found = find_names(files.tensors, "transformers" if config.get("model_type") == "llava_onevision" else "lmms")
        pooling: Any = config.get("mm_spatial_pool_mode") or "bilinear"
        return cls(decoder=files.decoder(text_config, found.names), tower=tower, pooling=pooling), found

    def with_tower(self, files: BaseFiles) -> tuple[Self, FileMap]:
        """As LLaVA does, this leaves out SigLIP's last layer and its pooling head."""
        whole = SiglipSpec.from_model_config(files.config, files.path)
        if files.strict and (path := files.path.with_name("preprocessor_config.json")).exists():
            half = (0.5, [0.5] * 3)
            require(read_object(path), path, image_mean=half, image_std=half, do_normalize=(True,))
        names, unused = find_names([name for name in files.tensors if not _SIGLIP_TEXT.match(name)], "lmms")
        last_layer = names.vision["tower.layers."].format(layer=whole.num_layers - 1)
        dropped = [x for x in files.tensors if x in unused or x.startswith(last_layer) or _SIGLIP_TEXT.match(x)]
        kept = {name: stored for name, stored in unused.items() if "post_layernorm." in name}
        spec = self.replace(tower=whole.replace(num_layers=whole.num_layers - 1))
        return spec, FileMap(names, dict.fromkeys(dropped) | kept)

    def with_adapter_config(self, config: HubConfig, path: Path) -> Self:
        # QLoRA trains on a quantised base, and its adapters are meant for the plain one too.
        text = _text_config({**config, "quantization_config": None}, path, strict=True)
        text = {**self.decoder.to_config(), **text, "vocab_size": self.decoder.vocab_size}
        pooling = config.get("mm_spatial_pool_mode") if _is_lmms(config) else None
        decoder = DecoderSpec.from_config(text, path, tied=self.decoder.tied)
        return self.replace(decoder=decoder, pooling=pooling or self.pooling)

    @property
    def export_names(self) -> WeightNames:
        return TRANSFORMERS if self.tower else LMMS

    @property
    def stock_difference(self) -> str:
        assert self.tower
        return (
            "Given a video, the stock processor and `forward` compute other states than this model was run with, and "
            f"give no warning. They stretch each frame, pool it to {math.ceil(self.tower.grid / 2) ** 2} tokens, and "
            f"add a newline token after the last. This model pads each frame with black, and pools it to "
            f"{self.geometry.tokens} ({self.pooling}, stride {self.pool_stride})."
        )

    def processor_files(self) -> dict[str, HubConfig]:
        if not self.tower:
            return {}
        side, (mean, deviation), named = self.tower.image_size, self.normalization, "LlavaOnevision{}Processor".format
        processor = {"processor_class": named("")}
        pixels = processor | {"size": {"height": side, "width": side}, "image_mean": mean, "image_std": deviation}
        tokens = {"num_image_tokens": self.tower.grid**2, "vision_feature_select_strategy": "full"}
        return {
            "preprocessor_config.json": {"image_processor_type": named("Image"), **pixels, **self._tiles()},
            "video_preprocessor_config.json": {"video_processor_type": named("Video"), **pixels},
            "processor_config.json": {**processor, **tokens},
        }

    def _tiles(self) -> dict[str, Any]:
        """transformers cuts a still image into up to 6 × 6 tiles, whose size must be the tower's."""
        assert self.tower
        sides = [count * self.tower.image_size for count in range(1, 7)]
        return {"image_grid_pinpoints": [[height, width] for height in sides for width in sides]}

    def stand_ins(self) -> dict[str, np.ndarray]:
        if not self.tower:
            return {}
        return {
            "image_newline": np.zeros(self.decoder.hidden_size),
            f"{_TOWER}post_layernorm.weight": np.ones(self.tower.hidden_size),
            f"{_TOWER}post_layernorm.bias": np.zeros(self.tower.hidden_size),
        }

    def to_config(self, original: HubConfig, unused: Collection[str]) -> dict[str, Any]:
        if not self.tower:
            return self.decoder.to_config() | {"architectures": [f"{self.decoder.model_type.title()}ForCausalLM"]}
        return {
            "model_type": "llava_onevision",
            "architectures": ["LlavaOnevisionForConditionalGeneration"],
            "text_config": self.decoder.to_config(),
            "vision_config": self.tower.to_config() | {"vision_use_head": f"{_TOWER}head.probe" in unused},
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
            "tie_word_embeddings": self.decoder.tied,
            **self._tiles(),
            **{key: original[key] for key in _KEPT_IMAGE_KEYS if key in original and "text_config" in original},
        }


def _is_lmms(config: HubConfig) -> bool:
    return config.get("model_type") in ("llava", "llava_qwen") and "mm_vision_tower" in config


def _text_config(config: HubConfig, path: Path, strict: bool) -> HubConfig:
    """Checks the settings around the decoder, and gives the decoder's own."""
    if strict:
        require(config, path, mm_resampler_type=(None,))
    if config.get("model_type") == "llava_onevision":
        require(
            config,
            path,
            vision_feature_layer=(-1,),
            vision_feature_select_strategy=("full",),
            projector_hidden_act=("gelu",),
            multimodal_projector_bias=(True,),
            quantization_config=(None,),
        )
        return config.get("text_config") or {}
    if _is_lmms(config):
        require(config, path, mm_projector_type=("mlp2x_gelu",), mm_spatial_pool_mode=get_args(Pooling))
        return {**config, "model_type": "qwen2"}
    if config.get("model_type") == "llava":  # LLaVA 1.5 in transformers' layout has this type too.
        raise unsupported("llava", path)
    return config


def _named_tower(name: str, files: BaseFiles) -> SiglipSpec:
    """An lmms-lab config names its tower and does not describe it."""
    if name.rstrip("/").endswith("siglip-so400m-patch14-384"):
        tower = SO400M.replace(num_layers=SO400M.num_layers - 1)
    else:
        path = files.locate(name) / "config.json"
        config = read_object(path)
        if config.get("model_type") in ("clip", "clip_vision_model"):  # This is LLaVA 1.5 as its authors saved it.
            raise unsupported(files.config["model_type"], f"{files.path}, with a CLIP tower")
        tower = SiglipSpec.from_model_config(config, path)
    # LLaVA removed the tower's last layer before it trained and saved the rest.
    held = sum(key.startswith(_LMMS_TOWER) and key.endswith("layer_norm1.weight") for key in files.tensors)
    return tower.replace(num_layers=held or tower.num_layers)


def find_names(tensors: Collection[str], style: AdapterNames) -> FileMap:
    """Releases of transformers nest the parts differently, so each prefix is found from a tensor that it holds."""

    def before(landmark: str, default: str) -> str:
        return next((name.removesuffix(landmark) for name in tensors if name.endswith(landmark)), default)

    default = LMMS if style == "lmms" else TRANSFORMERS
    decoder = before("embed_tokens.weight", default.decoder)
    lm_head = before("lm_head.weight", default.lm_head.removesuffix("lm_head.")) + "lm_head."
    tower = before("embeddings.patch_embedding.weight", _LMMS_TOWER if style == "lmms" else _TOWER)

    def stored_name(name: str) -> str:
        if name.endswith("image_newline"):
            return "image_newline"
        if name.startswith(tower):
            return _TOWER + name.removeprefix(tower)
        return TRANSFORMERS.decoder + name.removeprefix(decoder)

    names = _names(style, decoder, lm_head, tower, before("multi_modal_projector.linear_1.weight", ""))
    return FileMap(names, {name: stored_name(name) for name in tensors if _UNUSED.search(name)})
