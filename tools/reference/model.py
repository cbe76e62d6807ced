"""The streaming model in PyTorch. It takes its settings from jaxstream, and none of its arithmetic.

Modules have the names of the lmms-lab layout, so PEFT saves adapters with the published keys.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlavaOnevisionForConditionalGeneration

from jaxstream.config import ModelSettings


@dataclass(frozen=True)
class TorchExample:
    """One unpadded conversation. Places are indices, since a boolean mask would make a GPU wait."""

    tokens: Tensor
    frame_places: Tensor
    frame_ends: Tensor
    text_positions: Tensor
    """The positions whose next token is learned."""
    labels: Mapping[str, tuple[Tensor, Tensor]]
    """By head: the frames that have a label, and those labels."""

    @classmethod
    def of(
        cls,
        tokens: np.ndarray,
        frame_ends: np.ndarray,
        text_positions: np.ndarray,
        labels: Mapping[str, np.ndarray],
        device: torch.device | str = "cpu",
    ) -> Self:
        """Frame tokens are negative, and a frame without a label has NaN."""

        def put(array: np.ndarray, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.tensor(array, dtype=dtype).to(device, non_blocking=True)

        known = {head: np.flatnonzero(~np.isnan(values)) for head, values in labels.items()}
        return cls(
            put(np.maximum(tokens, 0)),
            put(np.flatnonzero(tokens < 0)),
            put(frame_ends),
            put(text_positions),
            {head: (put(at), put(labels[head][at], torch.float32)) for head, at in known.items() if len(at)},
        )


@dataclass(frozen=True)
class Outputs:
    hidden: Tensor
    """[length, width], after the final norm."""
    heads: dict[str, Tensor]
    """By head, float32 [frames, logits]."""
    text_logits: Tensor
    """float32, at the example's `text_positions`."""


class TorchModel(nn.Module):
    """Computes as the reference does: the projector on every patch, and logits at every position."""

    def __init__(self, base: LlavaOnevisionForConditionalGeneration, settings: ModelSettings) -> None:
        """Takes over the modules of `base`."""
        super().__init__()
        self.settings = settings
        projector = base.model.multi_modal_projector
        self.tower = base.model.vision_tower
        self.model = base.model.language_model
        self.model.mm_projector = nn.Sequential(projector.linear_1, nn.GELU(), projector.linear_2)
        self.lm_head = base.lm_head
        self.head_names = [name for name, kind in settings.heads.items() if kind]
        for name in self.head_names:
            logits = 2 if settings.heads[name] == "softmax" else 1
            head = nn.Linear(self.lm_head.in_features, logits, bias=False, device=base.device)
            nn.init.normal_(head.weight, std=0.02)
            self.add_module(f"{name}_head", head)

    @classmethod
    def load(
        cls, folder: Path, settings: ModelSettings, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> Self:
        """From a folder in the transformers layout."""
        base, found = LlavaOnevisionForConditionalGeneration.from_pretrained(
            folder, dtype=dtype, device_map=device, output_loading_info=True
        )
        unused = ("image_newline", "post_layernorm")
        if missing := [key for key in found["missing_keys"] if not any(part in key for part in unused)]:
            raise ValueError(f"{folder} lacks {', '.join(sorted(missing))}")
        return cls(base, settings)

    def adapt(self) -> peft.PeftModel:
        """Adds LoRA in place, and leaves only `settings.train` trainable, in float32."""
        lora, train = self.settings.lora, self.settings.train
        heads = [f"{name}_head" for name in self.head_names]
        whole = {"projector": ["mm_projector"], "lm_head": ["lm_head"], "heads": heads}
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,  # type: ignore[arg-type]
            lora_dropout=lora.dropout,
            target_modules=rf"model\.layers.*\.({'|'.join(lora.targets)})",
            modules_to_save=[module for part in train for module in whole.get(part, [])],
        )
        adapted = peft.get_peft_model(self, config)
        for name, parameter in self.model.named_parameters():
            if not name.startswith("mm_projector"):
                part = "lora" if "lora_" in name else "embeddings" if "embed_tokens" in name else "decoder"
                parameter.requires_grad_(part in train)
        for parameter in self.trained().values():
            parameter.data = parameter.data.float()
        return adapted

    def trained(self) -> dict[str, nn.Parameter]:
        """By their names in the lmms-lab layout."""
        found = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        for wrapper in (".modules_to_save.default", ".default", ".base_layer", "._orig_mod"):
            found = {name.replace(wrapper, ""): parameter for name, parameter in found.items()}
        return found

    def embed_patches(self, frames: Tensor) -> Tensor:
        pixels = frames.permute(0, 3, 1, 2).float() / 127.5 - 1
        return self.tower.embeddings(pixels)

    @torch.no_grad()
    def features(self, frames: Tensor) -> Tensor:
        """From uint8 [frames, size, size, 3] to the input of the tower's `post_layernorm`."""
        return self.tower.encoder(inputs_embeds=self.embed_patches(frames)).last_hidden_state

    def pool(self, patches: Tensor) -> Tensor:
        """From [frames, grid², width] to [frames, side², width]."""
        grid, stride = math.isqrt(patches.shape[1]), self.settings.pool_stride
        image = patches.unflatten(1, (grid, grid)).permute(0, 3, 1, 2).contiguous()
        if self.settings.pooling in ("auto", "bilinear"):
            pooled = F.interpolate(image, size=math.ceil(grid / stride), mode="bilinear")
        else:
            pooled = (F.max_pool2d if self.settings.pooling == "max" else F.avg_pool2d)(image, stride)
        return pooled.flatten(2).transpose(1, 2)

    def frame_tokens(self, features: Tensor) -> Tensor:
        return self.pool(self.model.mm_projector(features))

    def embed(self, example: TorchExample, features: Tensor | None) -> Tensor:
        inputs = self.model.embed_tokens(example.tokens)
        if features is None:
            return inputs
        frames = self.frame_tokens(features).flatten(0, 1).to(inputs.dtype)
        return inputs.index_copy(0, example.frame_places, frames)

    def head_logits(self, hidden: Tensor) -> dict[str, Tensor]:
        hidden = hidden.detach() if self.settings.detach_heads else hidden
        return {name: self.get_submodule(f"{name}_head")(hidden).float() for name in self.head_names}

    def text_logits(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.lm_head(hidden).float()[positions]

    def forward(self, example: TorchExample, features: Tensor | None, **decoder_options: Any) -> Outputs:
        inputs = self.embed(example, features)[None]
        options = {"use_cache": False} | decoder_options
        hidden = self.model(inputs_embeds=inputs, **options).last_hidden_state[0]
        heads = self.head_logits(hidden[example.frame_ends])
        return Outputs(hidden, heads, self.text_logits(hidden, example.text_positions))
