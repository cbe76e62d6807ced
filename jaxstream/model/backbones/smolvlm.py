"""SmolVLM2: a whole SigLIP tower, a connector that joins blocks of patches, and a Llama decoder."""

import functools
from collections.abc import Collection
from typing import Any, ClassVar, Self

import jax
from pydantic import PositiveInt

from jaxstream.config import validated
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.geometry import FrameGeometry, Size
from jaxstream.data.video.transforms import lanczos_twice
from jaxstream.errors import UserError
from jaxstream.model.attention import Kernel
from jaxstream.model.layers import LayerNorm, Linear
from jaxstream.model.siglip import Siglip, SiglipSpec
from jaxstream.model.spec import BaseFiles, FileMap, FrameCosts, HubConfig, ModelSpec, require
from jaxstream.model.weight_names import WeightNames

_NAMES = WeightNames(
    "transformers",
    "model.text_model.",
    "lm_head.",
    {
        "tower.layers.": "model.vision_model.encoder.layers.{layer}.",
        "tower.post_layernorm.": "model.vision_model.post_layernorm.",
        "tower.": "model.vision_model.embeddings.",
        "projector.": "model.connector.modality_projection.proj.",
    },
    "connector",
)
_TOWER_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
"""These differ from SigLIP's own."""
_LANCZOS = 1
_LONGEST_EDGE = 4096
"""transformers never scales a picture past this."""

_SCORE_CODE = '''
def resize(rgb):
    """Scales a frame's long side to `longest_edge` and its short side to an even number, and then to a square."""
    (height, width), longest = rgb.shape[:2], SETTINGS["longest_edge"]
    short = int(longest / (width / height) if width >= height else longest * (width / height))
    short = max(1, short + short % 2)
    picture = Image.fromarray(rgb).resize((longest, short) if width >= height else (short, longest), Image.LANCZOS)
    return np.asarray(picture.resize(SETTINGS["sizes"][0], Image.LANCZOS))


def final_states(model, ids, frames):
    """Runs the stock model, with each frame as an image that is not split into tiles."""
    ids = ids.masked_fill(ids == FRAME, model.config.image_token_id)
    return model(input_ids=ids, pixel_values=torch.stack(frames)[None]).last_hidden_state
'''


class SmolVlmTemplate(ChatTemplate):
    """transformers opens a video with its length and its number of frames. A stream knows neither, so it does not."""

    start_of_text = ("<|im_start|>",)
    header = "{Role}: "
    end_of_turn = "<end_of_utterance>"
    timestamp = "\nFrame from {minutes:02d}:{seconds:02d}:"
    before_pixels = ("<fake_token_around_image>", "<global-img>")
    after_pixels = ("<fake_token_around_image>",)
    stream_role = "user"
    default_system = ""
    empty_system = None


class SmolVlmTower(Siglip):
    def __init__(self, spec: SiglipSpec, scale_factor: int) -> None:
        super().__init__(spec)
        self.scale_factor = scale_factor
        self.post_layernorm = LayerNorm(spec.hidden_size, spec.eps)

    def __call__(self, frames: jax.Array, kernel: Kernel) -> jax.Array:
        """Joins each square block of patches, by row, then column, then channel."""
        x, scale = self.post_layernorm(super().__call__(frames, kernel)), self.scale_factor
        side = self.spec.grid // scale
        return x.reshape(len(x), side, scale, side, -1).swapaxes(2, 3).reshape(len(x), side * side, -1)


class SmolVlm(ModelSpec):
    family: str = "smolvlm"
    tower: SiglipSpec
    scale_factor: PositiveInt
    """A block of this many patches a side becomes one token."""
    longest_edge: PositiveInt
    """The processor scales a picture to this before it makes it square."""

    model_types: ClassVar = {"smolvlm": "SmolVLM2"}
    template: ClassVar = SmolVlmTemplate
    stored_names: ClassVar = _NAMES
    adapter_names: ClassVar = (_NAMES,)
    config_tokens: ClassVar = {"image_token_id": "<image>"}
    score_code: ClassVar = _SCORE_CODE

    def build_tower(self) -> SmolVlmTower:
        return SmolVlmTower(self.tower, self.scale_factor)

    def build_projector(self) -> Linear:
        return Linear(self.geometry.features[1], self.decoder.hidden_size, bias=False)

    @property
    def geometry(self) -> FrameGeometry:
        side, tokens = self.tower.image_size, (self.tower.grid // self.scale_factor) ** 2
        features = (tokens, self.scale_factor**2 * self.tower.hidden_size)
        return FrameGeometry(((side, side),), tokens, features, functools.partial(lanczos_twice, self.longest_edge))

    def costs_at(self, size: Size) -> FrameCosts:
        patches = self.tower.grid**2
        projector_flops = 4 * patches * self.tower.hidden_size * self.decoder.hidden_size
        return FrameCosts(patches, self.tower.flops(patches), self.tower.activations, projector_flops)

    @classmethod
    def from_files(cls, files: BaseFiles) -> tuple[Self, FileMap]:
        config, text = files.config, {"model_type": "llama", **(files.config.get("text_config") or {})}
        require(config, files.path, quantization_config=(None,))
        require(text, files.path, use_resampler=(False,), qk_layer_norms=(False,))
        vision = {**_TOWER_DEFAULTS, **(config.get("vision_config") or {}), "model_type": None}
        tower = SiglipSpec.from_config(vision, files.path)
        processor = files.processor(*cls.normalization, _LANCZOS)
        require(processor, files.path.parent, do_resize=(True,), max_image_size=({"longest_edge": tower.image_size},))
        size = processor.get("size")
        fields = {
            "decoder": files.decoder({"rms_norm_eps": 1e-5, **text}, _NAMES),
            "tower": tower,
            "scale_factor": config.get("scale_factor", 2),
            "longest_edge": size.get("longest_edge") if isinstance(size, dict) else 4 * tower.image_size,
        }
        spec = validated(cls, fields, files.path.parent)
        if tower.grid % spec.scale_factor:
            raise UserError(f"{files.path}: scale_factor = {spec.scale_factor} should divide {tower.grid} patches")
        return spec.replace(longest_edge=min(spec.longest_edge, _LONGEST_EDGE)), FileMap(_NAMES, {})

    def to_config(self, original: HubConfig, unused: Collection[str]) -> dict[str, Any]:
        return {
            "model_type": "smolvlm",
            "architectures": ["SmolVLMForConditionalGeneration"],
            "text_config": self.decoder.to_config(),
            "vision_config": {"model_type": "smolvlm_vision"} | self.tower.to_keys(),
            "scale_factor": self.scale_factor,
            "tie_word_embeddings": self.decoder.tied,
        }

    def processor_files(self) -> dict[str, HubConfig]:
        (mean, deviation), square = self.normalization, {"longest_edge": self.tower.image_size}
        processor = {"processor_class": "SmolVLMProcessor"}
        pixels = {"size": {"longest_edge": self.longest_edge}, "max_image_size": square, "resample": _LANCZOS}
        video = {"video_size": square, "fps": 1, "max_frames": 64}
        pixels |= {"image_mean": mean, "image_std": deviation, "video_sampling": video}
        return {
            "preprocessor_config.json": {"image_processor_type": "SmolVLMImageProcessor", **processor, **pixels},
            "processor_config.json": {**processor, "image_seq_len": self.geometry.tokens},
        }

    @property
    def stock_difference(self) -> str:
        return (
            "The stock `forward` is exact, but the stock processor gives it other tokens than this model was run with: "
            "it opens a video with its length, chooses its own frames, and splits still images into tiles."
        )
