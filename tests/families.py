"""Small random SmolVLM2 and Qwen-VL models, made and saved by transformers. Needs torch.

They keep what sets the released sizes apart: grouped heads, a head size that is not width / heads, tied embeddings,
uneven M-RoPE sections, ragged windows, full layers among windowed ones, and three DeepStack taps.
"""

import json

import numpy as np
import torch
import transformers

from jaxstream.demo.random_model import learn_tokenizer
from jaxstream.model.backbones import backbones
from tests.hf_models import TEXTS, randomise

FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen3_vl")
VOCABULARY = 352
TOKENS_PER_FRAME = 40
SIZES = {"landscape": (320, 180), "portrait": (198, 264)}

_TEXT = {"vocab_size": VOCABULARY, "intermediate_size": 96, "num_hidden_layers": 4, "bos_token_id": None}
_TEXT |= {"eos_token_id": None, "pad_token_id": None}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 56, "num_heads": 2, "depth": 5, "patch_size": 4}
_CONFIGS = {
    "smolvlm": {
        "text_config": _TEXT
        | {"model_type": "llama", "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
        | {"rope_theta": 1e5, "rms_norm_eps": 1e-5},
        "vision_config": {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2}
        | {"image_size": 55, "patch_size": 6},
        "scale_factor": 3,
    },
    "qwen2_5_vl": {
        "text_config": _TEXT
        | {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1, "rms_norm_eps": 1e-6}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}},
        "vision_config": _QWEN_TOWER | {"out_hidden_size": 112, "window_size": 24, "fullatt_block_indexes": [2, 4]},
    },
    "qwen3_vl": {
        "text_config": _TEXT
        | {"hidden_size": 80, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5]}},
        "vision_config": _QWEN_TOWER
        | {"out_hidden_size": 80, "num_position_embeddings": 49, "deepstack_visual_indexes": [0, 2, 3]},
        "tie_word_embeddings": True,
    },
}


def random_model(family, dtype=torch.float32):
    """Gives the model and its tokenizer."""
    backbone = backbones()[family]
    tokenizer = learn_tokenizer([*TEXTS, "User: Assistant: Frame from seconds"] * 2, VOCABULARY, backbone)
    tokens = {key: tokenizer.marker_id(marker) for key, marker in backbone.config_tokens.items()}
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(_CONFIGS[family])), **tokens)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.lm_head.weight.data[list(tokens.values())] = 0  # transformers would take one in a reply for a frame.
    return model.to(dtype).eval(), tokenizer


def processor(config, tokens_per_frame=TOKENS_PER_FRAME):
    """Gives transformers' own processor for still images."""
    vision = config.vision_config
    if config.model_type == "smolvlm":
        sizes = {"size": {"longest_edge": 4 * vision.image_size}, "max_image_size": {"longest_edge": vision.image_size}}
        return transformers.SmolVLMImageProcessorPil(do_image_splitting=False, **sizes)
    half = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if config.model_type == "qwen3_vl" else {}
    areas = {"shortest_edge": 1, "longest_edge": tokens_per_frame * (2 * vision.patch_size) ** 2}
    return transformers.Qwen2VLImageProcessorPil(size=areas, patch_size=vision.patch_size, **half)


def pixels(config, frames, tokens_per_frame=TOKENS_PER_FRAME):
    found = processor(config, tokens_per_frame)([list(frames)], return_tensors="pt")
    return {name: found[name] for name in ("pixel_values", "image_grid_thw") if name in found}


def save(family, folder, dtype=torch.float32):
    model, tokenizer = random_model(family, dtype)
    model.save_pretrained(folder)
    processor(model.config).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def settings_of(family):
    return {} if family == "smolvlm" else {"tokens_per_frame": TOKENS_PER_FRAME}


def frames(count, size, seed=0):
    """Gives pictures with both coarse and fine detail, so that any other resizing shows."""
    random, (width, height) = np.random.default_rng(seed), size
    coarse = random.integers(0, 200, (count, -(-height // 16), -(-width // 16), 3)).repeat(16, 1).repeat(16, 2)
    return (coarse[:, :height, :width] + random.integers(0, 56, (count, height, width, 3))).astype(np.uint8)
