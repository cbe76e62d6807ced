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
from jaxstream.model.layers import Embedding, RMSNorm, select, unstack
from jaxstream.model.lora import Dropout, LoraLinear, project
from jaxstream.model.spec import DecoderSpec

PROJECTIONS: tuple[str, ...] = get_args(Projection)
QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")
FUSED: dict[tuple[str, ...], str] = {QKV: "qkv_proj", GATE_UP: "gate_up_proj"}
"""The projections that share an input, and the one matmul that stands for them in a fused layer."""

Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, Any], tuple[jax.Array, Any]]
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
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    return {
        "q_proj": (spec.hidden_size, queries),
        "k_proj": (spec.hidden_size, keys),
        "v_proj": (spec.hidden_size, keys),
        "o_proj": (queries, spec.hidden_size),
        "gate_proj": (spec.hidden_size, spec.intermediate_size),
        "up_proj": (spec.hidden_size, spec.intermediate_size),
        "down_proj": (spec.intermediate_size, spec.hidden_size),
    }


class DecoderLayers(nnx.Module):
    """Every layer's weights, stacked. Calling takes one layer's slice of them.

    `fused` layers are for inference. They have LoRA merged into their weights, and the matmuls of `FUSED`.
    """

    def __init__(self, spec: DecoderSpec, lora: Lora | None, *, fused: bool = False) -> None:
        self.spec, self.fused = spec, fused
        stack, sizes = (spec.num_layers,), projection_sizes(spec)
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.eps, stack)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.eps, stack)
        for parts, whole in FUSED.items() if fused else ():
            sizes[whole] = spec.hidden_size, sum(sizes.pop(part)[1] for part in parts)
        for name, (inputs, outputs) in sizes.items():
            bias = spec.qkv_bias and name in (*QKV, FUSED[QKV])
            adapted = lora if lora and name in lora.targets and not fused else None
            setattr(self, name, LoraLinear(inputs, outputs, bias=bias, lora=adapted, stack=stack))

    def __call__(
        self,
        x: jax.Array,
        attend: Attend,
        index: jax.Array | int,
        memory: Any,
        seeds: jax.Array | None = None,
        wanted: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """With [rows, count] `wanted` positions, only those go on from attention and are returned."""
        rows, length, width = x.shape
        positions = jnp.arange(length)[None]

        def projected(x: jax.Array, *names: str) -> list[jax.Array]:
            if self.fused and names in FUSED:
                ends = np.cumsum([projection_sizes(self.spec)[name][1] for name in names])
                return jnp.split(getattr(self, FUSED[names])(x), ends[:-1], axis=1)
            dropouts = [None if seeds is None else Dropout(seeds[:, PROJECTIONS.index(n)], positions) for n in names]
            return project(x, [getattr(self, name) for name in names], dropouts)

        # Tokens lie along one axis. Around a reshape for each matmul, a GPU's compiler would fuse less and copy more.
        tokens = x.reshape(-1, width)
        heads = projected(self.input_layernorm(tokens), *QKV)
        q, k, v = (y.reshape(rows, length, -1, self.spec.head_dim) for y in heads)
        attended, memory = attend(q, k, v, index, memory)
        if wanted is not None:
            tokens, attended, positions = select(x, wanted).reshape(-1, width), select(attended, wanted), wanted
        attended = jax.lax.collapse(jax.lax.collapse(attended, 2), 0, 2)
        tokens = checkpoint_name(tokens + projected(attended, "o_proj")[0], SAVED)
        gate, up = checkpoint_name(projected(self.post_attention_layernorm(tokens), *GATE_UP), SAVED)
        tokens += projected(jax.nn.silu(gate) * up, "down_proj")[0]
        return tokens.reshape(rows, positions.shape[1], width), memory


class Decoder(nnx.Module):
    def __init__(self, spec: DecoderSpec, lora: Lora | None, *, fused: bool = False) -> None:
        self.spec = spec
        self.embed_tokens = Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = DecoderLayers(spec, lora, fused=fused)
        self.norm = RMSNorm(spec.hidden_size, spec.eps)

    def __call__(
        self,
        x: jax.Array,
        attend: Attend,
        memory: Any = None,
        *,
        wanted: jax.Array | None = None,
        dropout_keys: jax.Array | None = None,
        wrap_layer: Callable[[Callable], Callable] = lambda layer: layer,
        unrolled: bool = False,
    ) -> tuple[jax.Array, Any]:
        """From [rows, length, width] inputs to the final normed states, and `attend`'s memory.

        The states are those at the [rows, count] `wanted` positions, or at all. `dropout_keys` has one key for each
        row. `wrap_layer` is where training puts `jax.checkpoint`.

        A scan over the layers compiles quickly, but needs every parameter stacked, and copies each layer's weights
        and saved activations out of their stacks. `unrolled` layers do not, and the last works only for `wanted`.
        """
        layers, seeds = self.spec.num_layers, None
        if dropout_keys is not None:
            shape = (layers, len(PROJECTIONS), 2)
            seeds = jax.vmap(lambda key: jax.random.bits(key, shape), out_axes=1)(dropout_keys)

        @wrap_layer
        def run(carry: tuple[jax.Array, Any], inputs: tuple) -> tuple[tuple[jax.Array, Any], None]:
            (x, memory), (layer, index, seeds, wanted) = carry, inputs
            return layer(x, attend, index, memory, seeds, wanted), None

        if unrolled:
            traced_once = jax.jit(run)
            for index, layer in enumerate(unstack(self.layers, layers)):
                own = None if seeds is None else seeds[index]
                (x, memory), _ = traced_once((x, memory), (layer, index, own, wanted if index == layers - 1 else None))
        else:
            (x, memory), _ = jax.lax.scan(run, (x, memory), (self.layers, jnp.arange(layers), seeds, None))
            x = x if wanted is None else select(x, wanted)
        return self.norm(x), memory
