"""From Hugging Face's config.json to our specs, refusing each setting that we would not compute."""

from collections.abc import Mapping
from typing import Any, get_args

from jaxstream.config import Pooling, validated
from jaxstream.errors import UserError
from jaxstream.model.spec import DecoderSpec, TowerSpec

# Our field: (its key in config.json, transformers' default). Nested configs omit the defaults.
_DECODER_KEYS = {
    "vocab_size": ("vocab_size", 151_936),
    "hidden_size": ("hidden_size", 4096),
    "intermediate_size": ("intermediate_size", 22_016),
    "num_heads": ("num_attention_heads", 32),
    "num_kv_heads": ("num_key_value_heads", 32),
    "num_layers": ("num_hidden_layers", 32),
    "rope_theta": ("rope_theta", 10_000.0),
    "eps": ("rms_norm_eps", 1e-6),
}
_TOWER_KEYS = {
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 16),
    "hidden_size": ("hidden_size", 768),
    "intermediate_size": ("intermediate_size", 3072),
    "num_heads": ("num_attention_heads", 12),
    "num_layers": ("num_hidden_layers", 12),
    "eps": ("layer_norm_eps", 1e-6),
}


def require(config: Mapping[str, Any], origin: object, **allowed: tuple) -> None:
    """Refuses a key that is present with a value other than those allowed."""
    for key, values in allowed.items():
        if config.get(key) is not None and config[key] not in values:
            allowed_text = " or ".join(map(repr, values))
            raise UserError(f"{origin}: {key} = {config[key]!r} is not implemented; use {allowed_text}")


def _fields(config: Mapping[str, Any], keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    return {field: config.get(key, default) for field, (key, default) in keys.items()}


def decoder_spec(config: Mapping[str, Any], origin: object, *, tied: bool) -> DecoderSpec:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise UserError(f"{origin}: RoPE scaling (rope_scaling or rope_parameters = {rope}) is not implemented")
    require(
        {**config, **rope},
        origin,
        model_type=("qwen2", "llama"),
        hidden_act=("silu",),
        use_sliding_window=(False,),
        attention_bias=(False,),
        mlp_bias=(False,),
        attention_dropout=(0,),
        rope_interleaved=(False,),
        partial_rotary_factor=(1,),
        quantization_config=(None,),
    )
    is_llama = config.get("model_type") == "llama"
    llama_defaults = {"vocab_size": 32_000, "intermediate_size": 11_008, "num_key_value_heads": None}
    fields = _fields({**(llama_defaults if is_llama else {}), **config, **rope}, _DECODER_KEYS)
    fields["num_kv_heads"] = fields["num_kv_heads"] or fields["num_heads"]
    fields |= {"head_dim": config.get("head_dim") or 1, "qkv_bias": not is_llama, "tied": tied}
    spec = validated(DecoderSpec, fields, origin, lambda field: _DECODER_KEYS.get(field, ["head_dim"])[0])
    return spec if config.get("head_dim") else spec.model_copy(update={"head_dim": spec.hidden_size // spec.num_heads})


def is_lmms(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ("llava", "llava_qwen") and "mm_vision_tower" in config


def text_config(config: Mapping[str, Any], origin: object) -> Mapping[str, Any]:
    """The decoder's part of a config in any layout, once the settings around it are checked."""
    if config.get("model_type") == "llava_onevision":
        require(
            config,
            origin,
            vision_feature_layer=(-1,),
            vision_feature_select_strategy=("full",),
            projector_hidden_act=("gelu",),
            multimodal_projector_bias=(True,),
            quantization_config=(None,),
        )
        return config.get("text_config") or {}
    if is_lmms(config):
        require(config, origin, mm_projector_type=("mlp2x_gelu",), mm_spatial_pool_mode=get_args(Pooling))
        return {**config, "model_type": "qwen2"}
    return config


def tower_spec(config: Mapping[str, Any], origin: object) -> TowerSpec:
    require(config, origin, model_type=("siglip_vision_model",), hidden_act=("gelu_pytorch_tanh",), num_channels=(3,))
    return validated(TowerSpec, _fields(config, _TOWER_KEYS), origin, lambda field: _TOWER_KEYS[field][0])


def decoder_config(spec: DecoderSpec) -> dict[str, Any]:
    return {
        "model_type": "qwen2" if spec.qkv_bias else "llama",
        "head_dim": spec.head_dim,
        "tie_word_embeddings": spec.tied,
        **{key: getattr(spec, field) for field, (key, _) in _DECODER_KEYS.items()},
    }


def differences(first: DecoderSpec, second: DecoderSpec) -> dict[str, tuple[Any, Any]]:
    """By their keys in config.json."""
    one, other = decoder_config(first), decoder_config(second)
    return {key: (value, other[key]) for key, value in one.items() if value != other[key]}


def tower_config(spec: TowerSpec) -> dict[str, Any]:
    sizes = {key: getattr(spec, field) for field, (key, _) in _TOWER_KEYS.items()}
    return {"model_type": "siglip_vision_model", "vision_use_head": False, **sizes}


def onevision_config(decoder: DecoderSpec, tower: TowerSpec) -> dict[str, Any]:
    """The config.json of the transformers layout."""
    return {
        "model_type": "llava_onevision",
        "architectures": ["LlavaOnevisionForConditionalGeneration"],
        "text_config": decoder_config(decoder),
        "vision_config": tower_config(tower),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "tie_word_embeddings": decoder.tied,
    }
