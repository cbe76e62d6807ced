"""Small random transformers models, saved in each layout that published weights come in. Needs torch."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from jaxstream.demo.random_model import learn_tokenizer

LAYOUTS = ("lmms", "transformers", "transformers-nested", "separate")
"""`transformers` has the names of the llava-hf files, and `transformers-nested` a leading `model.`."""

VOCABULARY = 320
IMAGE_SIZE = 55
"""27 patches of 2 pixels and one pixel over, as 384 is 27 patches of 14 and six over."""
TEXTS = ("Find the red ball.", "A blue square comes and goes.", "What happens in this video?")


class Saved(NamedTuple):
    """The values of `model.base` and `model.tower`."""

    base: Path
    tower: Path | None = None


@torch.no_grad()
def randomise(module, seed=0):
    """Leaves no bias at 0 and no norm at 1, where a mistake in using them would not show."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(noise * parameter[0].numel() ** -0.5)
        else:
            parameter.copy_(0.2 * noise + ("norm" in name and name.endswith("weight")))
    return module


def random_model(family="qwen2", *, tied=False, dtype=torch.float32, seed=0, vocab_size=VOCABULARY):
    """A LlavaOnevision whose decoder is a `qwen2`, or a `llama`, which only the `separate` layout holds."""
    is_llama = family == "llama"
    text = transformers.AutoConfig.for_model(
        family,
        vocab_size=vocab_size,
        hidden_size=112,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=14,
        num_key_value_heads=2,
        rope_theta=1e5 if is_llama else 1e6,
        rms_norm_eps=1e-5 if is_llama else 1e-6,
        tie_word_embeddings=tied,
    )
    vision = transformers.SiglipVisionConfig(
        image_size=IMAGE_SIZE,
        patch_size=2,
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=2,
        vision_use_head=False,
    )
    config = transformers.LlavaOnevisionConfig(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    return randomise(transformers.LlavaOnevisionForConditionalGeneration(config), seed).to(dtype).eval()


def save(model, folder, layout="transformers", texts=TEXTS):
    """Writes `model` with a tokenizer. The `separate` layout has no projector."""
    folder.mkdir(parents=True, exist_ok=True)
    learn_tokenizer(texts, model.config.text_config.vocab_size).save(folder)
    if layout == "separate":
        _language_model(model).save_pretrained(folder)
        _whole_siglip(model).save_pretrained(folder / "siglip")
        return Saved(folder, folder / "siglip")
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    renamed = {_rename(name, layout): tensor.contiguous() for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    if layout == "lmms":
        _write_lmms_config(model, folder)
    else:
        model.config.save_pretrained(folder)
    return Saved(folder)


_PREFIXES = {
    "lmms": {
        "model.language_model.": "model.",
        "model.vision_tower.": "model.vision_tower.vision_tower.vision_model.",
        "model.multi_modal_projector.linear_1.": "model.mm_projector.0.",
        "model.multi_modal_projector.linear_2.": "model.mm_projector.2.",
    },
    "transformers": {
        "model.language_model.": "language_model.model.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "lm_head.": "language_model.lm_head.",
        "model.": "",
    },
    "transformers-nested": {},
}


def _rename(name, layout):
    for ours, theirs in _PREFIXES[layout].items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name


def _write_lmms_config(model, folder):
    """It names its tower, whose own config has one layer more than these files hold."""
    _siglip_config(model).save_pretrained(folder / "siglip")
    config = model.config.text_config.to_dict()
    config |= {
        "model_type": "llava",
        "architectures": ["LlavaQwenForCausalLM"],
        "rope_theta": config.pop("rope_parameters")["rope_theta"],
        "mm_vision_tower": "siglip",
        "mm_projector_type": "mlp2x_gelu",
    }
    (folder / "config.json").write_text(json.dumps(config))


def _language_model(model):
    language = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config.text_config))
    language.model, language.lm_head = model.model.language_model, model.lm_head
    return language


def _siglip_config(model):
    vision = model.config.vision_config.to_dict()
    vision |= {"num_hidden_layers": vision["num_hidden_layers"] + 1, "vision_use_head": True}
    text = {"vocab_size": 8, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    return transformers.SiglipConfig(text_config=text, vision_config=vision)


def _whole_siglip(model):
    """As Google publishes it: with a text tower, a pooling head and the layer that LLaVA drops."""
    siglip = transformers.SiglipModel(_siglip_config(model)).to(model.dtype)
    siglip.vision_model.load_state_dict(model.model.vision_tower.state_dict(), strict=False)
    return siglip
