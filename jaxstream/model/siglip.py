"""The SigLIP vision transformer, up to the input of its `post_layernorm`. Backbones build their towers from it."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from jaxstream.model.attention import Kernel, attention
from jaxstream.model.layers import Embedding, LayerNorm, Linear, matmul, parameter, run_layers
from jaxstream.model.spec import HubConfig, TransformerSpec, require


class SiglipSpec(TransformerSpec):
    image_size: PositiveInt
    patch_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    eps: PositiveFloat = 1e-6

    config_keys: ClassVar = {
        "image_size": ("image_size", 224),
        "patch_size": ("patch_size", 16),
        "hidden_size": ("hidden_size", 768),
        "intermediate_size": ("intermediate_size", 3072),
        "num_heads": ("num_attention_heads", 12),
        "num_layers": ("num_hidden_layers", 12),
        "eps": ("layer_norm_eps", 1e-6),
    }

    @classmethod
    def from_config(cls, config: HubConfig, origin: object) -> Self:
        require(
            config, origin, model_type=("siglip_vision_model",), hidden_act=("gelu_pytorch_tanh",), num_channels=(3,)
        )
        return cls.from_keys(config, origin)

    @classmethod
    def from_model_config(cls, config: HubConfig, origin: object) -> Self:
        """Reads the config of a SigLIP model, with or without its text tower."""
        require(config, origin, model_type=("siglip", "siglip_vision_model"))
        return cls.from_config(config.get("vision_config", config), origin)

    def to_config(self) -> dict[str, Any]:
        return {"model_type": "siglip_vision_model", "vision_use_head": False} | self.to_keys()

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    def flops(self, wanted: int) -> int:
        """Counts the FLOPs for one frame, of whose patches the last layer computes only `wanted`."""
        patches = self.grid**2
        for_each_patch = 6 * self.patch_size**2 * self.hidden_size + self.num_layers * 4 * self.hidden_size**2
        for_each_query = 4 * self.hidden_size * (self.hidden_size + self.intermediate_size + patches)
        return patches * for_each_patch + ((self.num_layers - 1) * patches + wanted) * for_each_query

    @property
    def activations(self) -> int:
        return self.grid**2 * (2 * self.intermediate_size + 6 * self.hidden_size)


SO400M = SiglipSpec(
    image_size=384, patch_size=14, hidden_size=1152, intermediate_size=4304, num_heads=16, num_layers=27
)


class PatchEmbedding(nnx.Module):
    """The unpadded, strided convolution over pixels in [−1, 1], as one matmul."""

    def __init__(self, spec: SiglipSpec) -> None:
        self.spec = spec
        self.weight = parameter(spec.hidden_size, 3, spec.patch_size, spec.patch_size)
        self.bias = parameter(spec.hidden_size)

    def __call__(self, frames: jax.Array) -> jax.Array:
        grid, patch, weight = self.spec.grid, self.spec.patch_size, self.weight[...]
        patches = frames[:, : grid * patch, : grid * patch].reshape(-1, grid, patch, grid, patch, 3)
        patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(len(frames), grid * grid, -1)
        pixels = (patches.astype(jnp.float32) / 127.5 - 1).astype(weight.dtype)
        return matmul(pixels, weight.reshape(len(weight), -1)) + self.bias[...]


class SiglipLayer(nnx.Module):
    """It is built with the weights of all layers stacked, and is called with one layer's slice of them."""

    def __init__(self, spec: SiglipSpec) -> None:
        self.num_heads = spec.num_heads
        size, stack = spec.hidden_size, (spec.num_layers,)
        self.layer_norm1 = LayerNorm(size, spec.eps, stack)
        self.q_proj = Linear(size, size, bias=True, stack=stack)
        self.k_proj = Linear(size, size, bias=True, stack=stack)
        self.v_proj = Linear(size, size, bias=True, stack=stack)
        self.out_proj = Linear(size, size, bias=True, stack=stack)
        self.layer_norm2 = LayerNorm(size, spec.eps, stack)
        self.fc1 = Linear(size, spec.intermediate_size, bias=True, stack=stack)
        self.fc2 = Linear(spec.intermediate_size, size, bias=True, stack=stack)

    def __call__(self, x: jax.Array, kernel: Kernel, wanted: np.ndarray | slice = slice(None)) -> jax.Array:
        with jax.named_scope("attention"):
            normed = self.layer_norm1(x)
            projected = self.q_proj(normed[:, wanted]), self.k_proj(normed), self.v_proj(normed)
            q, k, v = (y.reshape(*y.shape[:2], self.num_heads, -1) for y in projected)
            x = x[:, wanted]
            x += self.out_proj(attention(q, k, v, causal=False, kernel=kernel).reshape(x.shape))
        with jax.named_scope("mlp"):
            return x + self.fc2(jax.nn.gelu(self.fc1(self.layer_norm2(x)), approximate=True))


class Siglip(nnx.Module):
    def __init__(self, spec: SiglipSpec, wanted: Sequence[int] = ()) -> None:
        """If some patches are `wanted`, only they leave the last layer, so only they are its queries."""
        self.spec, self.wanted = spec, tuple(wanted)
        self.patch_embedding = PatchEmbedding(spec)
        self.position_embedding = Embedding(spec.grid**2, spec.hidden_size)
        self.layers = SiglipLayer(spec)

    def __call__(self, frames: jax.Array, kernel: Kernel) -> jax.Array:
        """Takes uint8 [frames, size, size, 3] to [frames, wanted patches, hidden_size]."""
        x = self.patch_embedding(frames) + self.position_embedding.weight[...]
        last = self.spec.num_layers - bool(self.wanted)
        x = run_layers(self.layers, range(last), lambda layer, x: layer(x, kernel), x)
        remaining = range(last, self.spec.num_layers)
        return run_layers(self.layers, remaining, lambda layer, x: layer(x, kernel, np.array(self.wanted)), x)
