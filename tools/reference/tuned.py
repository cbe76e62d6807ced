"""The same function with every saving that jaxstream makes, so that a benchmark compares frameworks."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import LlavaOnevisionForConditionalGeneration

from jaxstream.config import ModelSettings
from tools.reference.model import Outputs, TorchExample, TorchModel


class TunedModel(TorchModel):
    """Its features are only the patches that pooling reads, and its logits only those that are learned.

    After its attention, the decoder's last layer works only for the positions that the heads and the logits read.
    """

    def __init__(self, base: LlavaOnevisionForConditionalGeneration, settings: ModelSettings) -> None:
        if settings.pooling == "max":
            raise ValueError("max pooling is not linear, so it cannot move before the projector's last layer")
        super().__init__(base, settings)
        matrix = self.pool(torch.eye(self.tower.embeddings.num_patches)[None])[0]
        # Interpolating in float32 leaves crumbs of weight beside a centre that falls on a patch.
        read = (matrix.amax(0) > 1e-4).nonzero()[:, 0]
        self._read, self._pooling = read.to(base.device), matrix[:, read].to(base.device)
        # Enough frames to fill a GPU, or few enough to stay in a CPU's cache.
        self._block = 2 if base.device.type == "cpu" else 64

    def speed_up(self, *, compiled: bool) -> None:
        """Call after `adapt`. Layers are compiled one by one, so all of a stack share one graph."""
        for module in self.modules():
            if isinstance(module, LoraLayer):
                module.cast_input_dtype_enabled = False  # autocast would only cast it back
        last = self.model.layers[-1]
        last.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: inputs[0][:, self._wanted])
        last.forward = self._last_decoder_layer
        if compiled:
            for layer in (*self.model.layers[:-1], *self.tower.encoder.layers[:-1]):
                layer.compile(dynamic=True)

    @torch.no_grad()
    def features(self, frames: Tensor) -> Tensor:
        *layers, last = self.tower.encoder.layers
        done = []
        # Blocks of near-equal size, since a block of one frame would be compiled apart.
        for block in frames.tensor_split(max(1, len(frames) // self._block)):
            x = self.embed_patches(block).contiguous()
            for layer in layers:
                x = layer(x, None)
            done.append(self._last_layer(last, x))
        return torch.cat(done).to(self.tower.dtype)

    def _last_layer(self, layer: nn.Module, x: Tensor) -> Tensor:
        attention, normed = layer.self_attn, layer.layer_norm1(x)
        projected = (attention.q_proj(normed[:, self._read]), attention.k_proj(normed), attention.v_proj(normed))
        q, k, v = (y.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for y in projected)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x[:, self._read] + attention.out_proj(attended)
        return x + layer.mlp(layer.layer_norm2(x))

    def frame_tokens(self, features: Tensor) -> Tensor:
        first, activation, second = self.model.mm_projector.modules_to_save["default"]
        return second(self._pooling @ activation(first(features)))

    def _last_decoder_layer(self, hidden_states: Tensor, **options: Any) -> Tensor:
        layer = self.model.layers[-1]
        x = hidden_states[:, self._wanted] + layer.self_attn(layer.input_layernorm(hidden_states), **options)[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def forward(self, example: TorchExample, features: Tensor | None, **decoder_options: Any) -> Outputs:
        """Call after `speed_up`. The hidden states are those of the frames' ends and then of the learned tokens."""
        self._wanted = torch.cat([example.frame_ends, example.text_positions])
        # Given no mask, transformers would wait for the device to learn that the row is not packed.
        options = {"use_cache": False, "attention_mask": {"full_attention": None}} | decoder_options
        hidden = self.model(inputs_embeds=self.embed(example, features)[None], **options).last_hidden_state[0]
        at_frames, at_text = hidden.tensor_split([len(example.frame_ends)])
        return Outputs(hidden, self.head_logits(at_frames), self.lm_head(at_text).float() if len(at_text) else at_text)
