"""SmolVLM2 and the Qwen-VL families as transformers runs them: its whole model, with PEFT's LoRA and with heads."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor, nn

from jaxstream.config import ModelSettings, Usage
from jaxstream.data.chat_template import After, ChatTemplate
from jaxstream.data.example import Message
from jaxstream.inference.settings import WatchSettings
from tools.reference.model import Outputs, TorchExample
from tools.reference.stream import FrameLoop, head_score

Pixels = Mapping[str, Tensor]
"""The arguments of transformers' `forward` that describe some frames."""


class StockModel(nn.Module):
    """Its modules have transformers' own names, so PEFT saves adapters that fit the plain base."""

    base_model_prefix = "model"

    def __init__(self, base: Any, settings: ModelSettings) -> None:
        """Takes over the modules of `base`."""
        super().__init__()
        self.settings, self.config, self.model, self.lm_head = settings, base.config, base.model, base.lm_head
        self.is_qwen = hasattr(base.model, "visual")
        self.all_logits = True
        """transformers computes logits at every position in training, unless it is told otherwise."""
        self.head_names = [name for name, kind in settings.heads.items() if kind]
        for name in self.head_names:
            logits = 2 if settings.heads[name] == "softmax" else 1
            self.add_module(f"{name}_head", nn.Linear(self.lm_head.in_features, logits, bias=False, device=base.device))

    @property
    def tower(self) -> Any:
        return self.model.visual if self.is_qwen else self.model.vision_model

    def adapt(self) -> peft.PeftModel:
        """Adds LoRA in place, and leaves only `settings.train` trainable, in float32."""
        lora, taps = self.settings.lora, getattr(self.tower, "deepstack_merger_list", ())
        projector = (
            ["merger", *(f"deepstack_merger_list.{n}" for n in range(len(taps)))] if self.is_qwen else ["connector"]
        )
        whole = {"projector": projector, "lm_head": ["lm_head"], "heads": [f"{name}_head" for name in self.head_names]}
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=rf"model\.(language|text)_model\..*\.({'|'.join(lora.targets)})",
            modules_to_save=[module for part in self.settings.train for module in whole.get(part, [])],
        )
        adapted = peft.get_peft_model(self, config)
        for parameter in self.trained().values():
            parameter.data = parameter.data.float()
        return adapted

    def speed_up(self, *, compiled: bool) -> None:
        self.all_logits = False
        if compiled:
            blocks = self.tower.blocks if self.is_qwen else self.tower.encoder.layers
            for layer in (*self.model.get_decoder().layers, *blocks):
                layer.compile(dynamic=True)

    def trained(self) -> dict[str, nn.Parameter]:
        found = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        for wrapper in (".modules_to_save.default", ".default"):
            found = {name.replace(wrapper, ""): parameter for name, parameter in found.items()}
        return found

    def features(self, frames: Tensor) -> Pixels:
        """Does on the device what the processor does after resizing. The tower runs within `forward`."""
        pixels, vision = frames.permute(0, 3, 1, 2) / 255, self.config.vision_config
        if self.config.model_type == "qwen2_5_vl":
            clip = (transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD)
            mean, deviation = (pixels.new_tensor(values)[:, None, None] for values in clip)
        else:
            mean = deviation = 0.5
        pixels = ((pixels - mean) / deviation).to(self.tower.dtype)
        if not self.is_qwen:
            return {"pixel_values": pixels[None]}
        patch = vision.patch_size
        rows, columns = pixels.shape[2] // patch, pixels.shape[3] // patch
        blocks = pixels.reshape(-1, 3, rows // 2, 2, patch, columns // 2, 2, patch).permute(0, 2, 5, 3, 6, 1, 4, 7)
        grid = torch.tensor([[1, rows, columns]] * len(frames), device=frames.device)
        return {"pixel_values": torch.stack([blocks] * 2, dim=6).reshape(-1, 6 * patch**2), "image_grid_thw": grid}

    def states(self, tokens: Tensor, frame_places: Tensor, pixels: Pixels, **options: Any) -> Tensor:
        """Gives the final states, [length, hidden_size]."""
        ids = tokens.index_fill(0, frame_places, self.config.image_token_id)[None]
        if self.is_qwen:
            options["mm_token_type_ids"] = torch.zeros_like(ids).index_fill(1, frame_places, 1)
        return self.model(input_ids=ids, **pixels, **options).last_hidden_state[0]

    def head_logits(self, hidden: Tensor) -> dict[str, Tensor]:
        return {name: self.get_submodule(f"{name}_head")(hidden).float() for name in self.head_names}

    def forward(self, example: TorchExample, pixels: Pixels) -> Outputs:
        hidden, learned = (
            self.states(example.tokens, example.frame_places, pixels, use_cache=False),
            example.text_positions,
        )
        logits = self.lm_head(hidden).float()[learned] if self.all_logits else self.lm_head(hidden[learned]).float()
        return Outputs(hidden, self.head_logits(hidden[example.frame_ends]), logits)


class StockStream(FrameLoop):
    """Watches a frame at a time on transformers' cache, and keeps no reply in the context.

    Past the window it only drops old keys, which is less work than being exact.
    """

    def __init__(self, model: StockModel, template: ChatTemplate, usage: Usage, settings: WatchSettings) -> None:
        self.model, self.template, self.usage, self.settings = model, template, usage, settings
        self.device, self.cache = model.tower.device, transformers.DynamicCache()
        takes = inspect.signature(model.model.forward).parameters  # transformers has renamed it
        self.cache_argument = "cache" if "cache" in takes else "past_key_values"
        self.waiting, self.position, self.sink, self.last_reply = list(template.system_turn), 0, 0, -math.inf
        self.after: After = template.after_system

    def say(self, text: str) -> None:
        self.waiting += self.template.message(Message("user", text), self.after)
        self.after = "turn"

    def _read(self, ids: Sequence[int], pixels: Pixels) -> Tensor:
        """On a cache, transformers would give a frame 1-D positions unless it is told its own."""
        tokens = torch.tensor([ids], device=self.device)
        positions = torch.arange(len(ids), device=self.device)[None]
        if "image_grid_thw" in pixels:
            positions, _ = self.model.model.get_rope_index(tokens, (tokens < 0).int(), pixels["image_grid_thw"])
        elif self.model.is_qwen:
            positions = positions.expand(3, 1, -1)
        places = torch.tensor(np.flatnonzero(np.array(ids) < 0), device=self.device)
        options = {self.cache_argument: self.cache, "position_ids": self.position + positions, "use_cache": True}
        self.position += int(positions.max()) + 1 if pixels else len(ids)
        return self.model.states(tokens[0], places, pixels, **options)[-1]

    def _keep(self, *runs: slice) -> None:
        for layer in self.cache.layers:
            layer.keys, layer.values = (
                torch.cat([x[:, :, run] for run in runs], 2) for x in (layer.keys, layer.values)
            )

    @torch.no_grad()
    def push(self, time: float, picture: np.ndarray) -> dict[str, Any]:
        """`picture` is resized. Gives the heads' scores, and the tokens of a `reply` if there is one."""
        template, usage = self.template, self.usage
        ids = self.waiting + template.before_frame(self.after, usage.layout == "per-frame")
        self.waiting, self.after, self.sink = [], "frame", self.sink or len(ids)
        ids += template.stamp(time) + template.frame(picture.shape[1::-1])
        if (excess := self.cache.get_seq_length() + len(ids) - self.sink - usage.window) > 0:
            self._keep(slice(self.sink), slice(self.sink + excess, None))
        logits = self.model.head_logits(
            self._read(ids, self.model.features(torch.tensor(picture[None], device=self.device)))
        )
        scores = {name: head_score(self.model.settings.heads[name], logits[name]).item() for name in usage.heads}
        may_speak = usage.trigger_heads and time - self.last_reply >= usage.reply_gap
        if may_speak and sum(scores[name] for name in usage.trigger_heads) > usage.threshold:
            self.last_reply = time
            return {**scores, "reply": self.reply()}
        return scores

    @torch.no_grad()
    def reply(self) -> tuple[int, ...]:
        length, position = self.cache.get_seq_length(), self.position
        ids, tokens = self.waiting + self.template.before_reply(self.after), list[int]()
        while len(tokens) < self.settings.max_reply_tokens and not (tokens and tokens[-1] in self.template.stops):
            ids = [int(self.model.lm_head(self._read(ids, {})).argmax())]
            tokens += ids
        self._keep(slice(length))
        self.position = position
        return tuple(tokens)
