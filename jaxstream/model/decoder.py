"""The Qwen2 and Llama decoder. Training, scoring and generation differ only in how they attend."""

from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxstream.config import Lora, Projection
from jaxstream.model.attention import SAVED
from jaxstream.model.layers import Embedding, RMSNorm
from jaxstream.model.lora import LoraLinear
from jaxstream.model.spec import DecoderSpec

PROJECTIONS: tuple[str, ...] = get_args(Projection)

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
"""(q, k, v, layer index, memory) → (output, memory). Heads come unrotated: [rows, length, heads, size]."""


def rotation(spec: DecoderSpec, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """RoPE's cosines and sines for [..., length] positions, ready for `rotate`."""
    angles = positions[..., None, None].astype(jnp.float32) * spec.rope_frequencies().astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def projection_sizes(spec: DecoderSpec) -> dict[str, tuple[int, int]]:
    """Each projection's (inputs, outputs)."""
    queries, keys = spec.heads * spec.head_size, spec.key_heads * spec.head_size
    return {
        "q_proj": (spec.width, queries),
        "k_proj": (spec.width, keys),
        "v_proj": (spec.width, keys),
        "o_proj": (queries, spec.width),
        "gate_proj": (spec.width, spec.mlp_width),
        "up_proj": (spec.width, spec.mlp_width),
        "down_proj": (spec.mlp_width, spec.width),
    }


class DecoderLayers(nnx.Module):
    """Every layer's weights, stacked. Calling takes one layer's slice of them."""

    def __init__(self, spec: DecoderSpec, lora: Lora | None) -> None:
        self.head_size = spec.head_size
        stack = (spec.layers,)
        self.input_layernorm = RMSNorm(spec.width, spec.eps, stack)
        self.post_attention_layernorm = RMSNorm(spec.width, spec.eps, stack)
        for name, (inputs, outputs) in projection_sizes(spec).items():
            bias = spec.qkv_bias and name in ("q_proj", "k_proj", "v_proj")
            adapted = lora if lora and name in lora.targets else None
            setattr(self, name, LoraLinear(inputs, outputs, bias=bias, lora=adapted, stack=stack))

    def __call__(
        self, x: jax.Array, attend: Attend, index: jax.Array, memory: Any, seeds: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        def project(name: str, x: jax.Array) -> jax.Array:
            return getattr(self, name)(x, None if seeds is None else seeds[:, PROJECTIONS.index(name)])

        tokens = x.shape[:2]
        normed = self.input_layernorm(x)
        q, k, v = (project(f"{name}_proj", normed).reshape(*tokens, -1, self.head_size) for name in "qkv")
        attended, memory = attend(q, k, v, index, memory)
        x = checkpoint_name(x + project("o_proj", attended.reshape(*tokens, -1)), SAVED)
        normed = self.post_attention_layernorm(x)
        gate, up = checkpoint_name((project("gate_proj", normed), project("up_proj", normed)), SAVED)
        return x + project("down_proj", jax.nn.silu(gate) * up), memory


class Decoder(nnx.Module):
    def __init__(self, spec: DecoderSpec, lora: Lora | None) -> None:
        self.spec = spec
        self.embed_tokens = Embedding(spec.vocabulary, spec.width)
        self.layers = DecoderLayers(spec, lora)
        self.norm = RMSNorm(spec.width, spec.eps)

    def __call__(
        self,
        x: jax.Array,
        attend: Attend,
        memory: Any = None,
        *,
        dropout_keys: jax.Array | None = None,
        wrap_layer: Callable[[Callable], Callable] = lambda layer: layer,
    ) -> tuple[jax.Array, Any]:
        """From [rows, length, width] inputs to the final normed states, and `attend`'s memory.

        `dropout_keys` has one key for each row. `wrap_layer` is where training puts `jax.checkpoint`.
        """
        seeds = None
        if dropout_keys is not None:
            shape = (self.spec.layers, len(PROJECTIONS), 2)
            seeds = jax.vmap(lambda key: jax.random.bits(key, shape), out_axes=1)(dropout_keys)

        def run(carry: tuple[jax.Array, Any], inputs: tuple) -> tuple[tuple[jax.Array, Any], None]:
            (x, memory), (layer, index, seeds) = carry, inputs
            return layer(x, attend, index, memory, seeds), None

        inputs = (self.layers, jnp.arange(self.spec.layers), seeds)
        (x, memory), _ = jax.lax.scan(wrap_layer(run), (x, memory), inputs)
        return self.norm(x), memory
