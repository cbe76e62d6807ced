"""The sizes and choices that fix a model's function, and all that a backbone must say about its family."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from flax import nnx
from pydantic import ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from jaxstream.config import HeadKind, Lora, Settings, validated
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.geometry import FrameGeometry, Size
from jaxstream.errors import UserError
from jaxstream.files import read_object
from jaxstream.model.weight_names import LM_HEAD, WeightNames

HubConfig = Mapping[str, Any]
"""The contents of a config.json, or a part of them."""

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

_DECODER_DEFAULTS: dict[str, HubConfig] = {
    "qwen2": {},
    "llama": {"vocab_size": 32_000, "intermediate_size": 11_008, "num_key_value_heads": None},
    "qwen3": {"head_dim": 128},
}
"""These are the decoders that we compute, each with transformers' defaults where they differ from Qwen2's."""


def require(config: HubConfig, origin: object, **allowed: tuple) -> None:
    """Refuses a key that is present with a value other than those allowed."""
    for key, values in allowed.items():
        if config.get(key) is not None and config[key] not in values:
            allowed_text = " or ".join(map(repr, values))
            raise UserError(f"{origin}: {key} = {config[key]!r} is not implemented; use {allowed_text}")


class TransformerSpec(Settings):
    """The sizes of a transformer. Stored models spell some of the fields in their own way."""

    model_config = ConfigDict(
        alias_generator=lambda name: _STORED_NAMES.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
        loc_by_alias=False,
    )

    config_keys: ClassVar[dict[str, tuple[str, Any]]]
    """For each field, its key in config.json and transformers' default, which a nested config leaves out."""

    @classmethod
    def from_keys(cls, config: HubConfig, origin: object, **more: Any) -> Self:
        fields = {field: config.get(key, default) for field, (key, default) in cls.config_keys.items()}
        return validated(cls, fields | more, origin, lambda field: cls.config_keys.get(field, [field])[0])

    def to_keys(self) -> dict[str, Any]:
        return {key: getattr(self, field) for field, (key, _) in self.config_keys.items()}


class DecoderSpec(TransformerSpec):
    """A Qwen2, Qwen3 or Llama decoder."""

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
    qk_norm: bool = False
    """Whether each head of q and k has an RMS norm before RoPE."""
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    """Under M-RoPE, this many frequencies follow a token's time, its row and its column."""
    mrope_interleaved: bool = False
    """Whether the three axes take turns along the frequencies, or each has one run of them."""

    config_keys: ClassVar = {
        "vocab_size": ("vocab_size", 151_936),
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("intermediate_size", 22_016),
        "num_heads": ("num_attention_heads", 32),
        "num_kv_heads": ("num_key_value_heads", 32),
        "num_layers": ("num_hidden_layers", 32),
        "rope_theta": ("rope_theta", 10_000.0),
        "eps": ("rms_norm_eps", 1e-6),
    }

    @classmethod
    def from_config(cls, config: HubConfig, origin: object, *, tied: bool, **mrope: Any) -> Self:
        """Refuses each setting that would make transformers compute another function than we do.

        A family with M-RoPE gives its two fields. Its configs may then call the type of RoPE `mrope`.
        """
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        plain = ("default", "mrope") if mrope else ("default",)
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) not in plain:
            raise UserError(f"{origin}: RoPE scaling (rope_scaling or rope_parameters = {rope}) is not implemented")
        kind = str(config.get("model_type") or "qwen2")
        config = {**_DECODER_DEFAULTS.get(kind, {}), **config, **rope}
        require(
            config,
            origin,
            model_type=tuple(_DECODER_DEFAULTS),
            hidden_act=("silu",),
            use_sliding_window=(False,),
            attention_bias=(False,),
            mlp_bias=(False,),
            attention_dropout=(0,),
            rope_interleaved=(False,),
            partial_rotary_factor=(1,),
            quantization_config=(None,),
        )
        if not config.get("num_key_value_heads", 32):
            config["num_key_value_heads"] = config.get("num_attention_heads", 32)
        if mrope and rope.get("mrope_section"):
            mrope["mrope_section"] = rope["mrope_section"]
        layers = {"qkv_bias": kind == "qwen2", "qk_norm": kind == "qwen3", "head_dim": config.get("head_dim") or 1}
        spec = cls.from_keys(config, origin, tied=tied, **layers, **mrope)
        spec = spec if config.get("head_dim") else spec.replace(head_dim=spec.hidden_size // spec.num_heads)
        if spec.mrope_section and 2 * sum(spec.mrope_section) != spec.head_dim:
            raise UserError(f"{origin}: mrope_section = {list(spec.mrope_section)} should sum to half of head_dim")
        return spec

    @property
    def model_type(self) -> str:
        return "qwen3" if self.qk_norm else "qwen2" if self.qkv_bias else "llama"

    def to_config(self) -> dict[str, Any]:
        config = {"model_type": self.model_type, "head_dim": self.head_dim, "tie_word_embeddings": self.tied}
        if self.mrope_section:
            rope = {"rope_type": "default", "mrope_section": list(self.mrope_section)}
            config["rope_scaling"] = rope | ({"mrope_interleaved": True} if self.mrope_interleaved else {})
        return config | self.to_keys()

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The input and output size of each projection in a layer."""
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return {
            "q_proj": (self.hidden_size, queries),
            "k_proj": (self.hidden_size, keys),
            "v_proj": (self.hidden_size, keys),
            "o_proj": (queries, self.hidden_size),
            "gate_proj": (self.hidden_size, self.intermediate_size),
            "up_proj": (self.hidden_size, self.intermediate_size),
            "down_proj": (self.intermediate_size, self.hidden_size),
        }


class BaseFiles(NamedTuple):
    """What a backbone may look at in order to open a Hugging Face folder."""

    path: Path
    config: HubConfig
    """The folder's config.json, by its path and its contents."""
    tensors: Collection[str]
    """The names in its weight files. There are none when a run is only being planned."""
    vocab_size: Callable[[], int]
    """Finds the size for a config that does not give it."""
    locate: Callable[[str], Path]
    """Gives the folder of another model that the config names."""
    strict: bool
    """Whether to refuse settings that we would ignore. A run that began in format 1 was allowed to ignore them."""

    def decoder(self, text_config: HubConfig, names: WeightNames, **mrope: Any) -> DecoderSpec:
        may_tie = self.config.get("tie_word_embeddings") or text_config.get("tie_word_embeddings")
        tied = bool(may_tie) and names.file_name(LM_HEAD) not in self.tensors
        if text_config.get("vocab_size") is None:
            text_config = {**text_config, "vocab_size": self.vocab_size()}
        return DecoderSpec.from_config(text_config, self.path, tied=tied, **mrope)

    def processor(self, mean: Sequence[float], deviation: Sequence[float], resample: int) -> HubConfig:
        """Gives the settings of the folder's image processor. It refuses one that would make other pixels than we do.

        Frames are still images here, so the video processor does not count.
        """
        found: HubConfig = {}
        for name, key in (("preprocessor_config.json", None), ("processor_config.json", "image_processor")):
            if (path := self.path.with_name(name)).exists():
                part = read_object(path).get(key) if key else read_object(path)
                found = part if isinstance(part, dict) else found
                for setting, wanted in (("image_mean", mean), ("image_std", deviation), ("rescale_factor", 1 / 255)):
                    if not _is_close(found.get(setting, wanted), wanted):
                        require(found, path, **{setting: (wanted,)})
                require(found, path, resample=(resample,), do_normalize=(True,), do_rescale=(True,))
        return found


def _is_close(given: Any, wanted: Any) -> bool:
    try:
        return np.allclose(given, wanted)
    except (TypeError, ValueError):
        return False


class FileMap(NamedTuple):
    """How the tensors in a folder become parameters."""

    names: WeightNames
    unused: Mapping[str, str | None]
    """The tensors that video does not need, each with the name that exports keep it under, or None to drop it."""


class FrameCosts(NamedTuple):
    """What one frame costs before it reaches the decoder. The MFU and the memory plan are computed from this."""

    patches: int = 0
    tower_flops: int = 0
    tower_activations: int = 0
    projector_flops: int = 0
    """The projector trains, so this includes its backward pass."""
    projector_activations: int = 0
    """Activations are counted in values, not bytes."""
    deepstack: int = 0
    """This many of the decoder's layers get an input of their own from the projector."""


class ModelSpec(Settings):
    """A whole model. Each backbone is a subclass, and nothing outside its file asks which one a model has."""

    family: str
    """The name that stored models know the subclass by."""
    decoder: DecoderSpec
    tower: TransformerSpec | None = None
    """This is None in a text-only model."""
    heads: tuple[tuple[str, HeadKind], ...] = ()
    lora: Lora | None = None

    model_types: ClassVar[dict[str, str]]
    """The values of `model_type` in config.json that the backbone opens, each with the name that users know."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields that a run may choose with `model.NAME` settings. A trained model keeps them."""
    template: ClassVar[type[ChatTemplate]]
    stored_names: ClassVar[WeightNames]
    """Converted folders and fingerprints use these names, so they may never change."""
    adapter_names: ClassVar[tuple[WeightNames, ...]]
    """The ways in which loaded PyTorch models name their modules, and so the ways in which PEFT adapters do."""
    unused_in_adapters: ClassVar[Mapping[str, str]] = {}
    """The tensors that an adapter may hold and video does not need, each with the name that exports keep it under."""
    normalization: ClassVar[tuple[Sequence[float], Sequence[float]]] = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
    """The tower takes each channel, from 0 to 1, less this mean and over this standard deviation."""
    config_tokens: ClassVar[Mapping[str, str]] = {}
    """The keys of config.json that hold a token's id, each with that token."""
    score_code: ClassVar[str] = ""
    """The PyTorch functions `resize` and `final_states` of an export's score.py. It can read the spec's own fields."""
    score_renames: ClassVar[Sequence[tuple[str, str | None]]] = ((r"model\.", "model."),)
    """For score.py, how the names in any base or adapter may begin, and how they begin in `export_names`.

    The first of these regular expressions that matches is used. A tensor with none, or with None, is left out.
    """

    # The computation.

    @abstractmethod
    def build_tower(self) -> nnx.Module:
        """The module takes uint8 [frames, height, width, 3] and an attention kernel, and gives their features."""

    @abstractmethod
    def build_projector(self) -> nnx.Module:
        """The module takes [..., *geometry.features] to [..., geometry.tokens, the decoder's hidden_size].

        With DeepStack it gives a list of such arrays: the decoder's inputs, and then what is added after each of its
        first layers.
        """

    @property
    @abstractmethod
    def geometry(self) -> FrameGeometry: ...

    @abstractmethod
    def costs_at(self, size: Size) -> FrameCosts: ...

    @property
    def costs(self) -> FrameCosts:
        """These are the costs of the largest frame."""
        return max(map(self.costs_at, self.geometry.sizes)) if self.tower else FrameCosts()

    @property
    def feature_key(self) -> str:
        """All that decides the tower's features apart from its weights. The feature cache is keyed by it."""
        return self.model_dump_json(exclude={"decoder", "heads", "lora"})

    # The files of Hugging Face.

    @classmethod
    @abstractmethod
    def from_files(cls, files: BaseFiles) -> tuple[Self, FileMap]: ...

    @abstractmethod
    def to_config(self, original: HubConfig, unused: Collection[str]) -> dict[str, Any]:
        """Gives an export's config.json. `original` is that of the base, and `unused` are the tensors kept from it."""

    @property
    def export_names(self) -> WeightNames:
        return self.stored_names

    @property
    def stock_difference(self) -> str:
        """The model card says with this where transformers alone would compute something else."""
        return ""

    def processor_files(self) -> dict[str, HubConfig]:
        """Gives the files of a processor by name, for an export whose base has none that suits it."""
        return {}

    def stand_ins(self) -> dict[str, np.ndarray]:
        """Gives values for the tensors that video never reads, but that transformers expects to find."""
        return {}

    def with_tower(self, files: BaseFiles) -> tuple[Self, FileMap]:
        """Adds the vision model that `model.tower` names to a text-only model."""
        raise UserError(f"{files.path.parent} cannot be added to this base; unset model.tower")

    def with_adapter_config(self, config: HubConfig, path: Path) -> Self:
        """Gives the model that a config.json beside an adapter describes, so that it can be compared with this one."""
        return self

    def with_options_of(self, other: "ModelSpec") -> Self:
        return self.replace(**other.model_dump(include=set(self.options)))
