"""The one decoder. Training, prefill and decoding differ only in the `attend` function that they give it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxstream.config import Lora
from jaxstream.model.attention import SAVED
from jaxstream.model.layers import Embedding, Linear, RMSNorm, select, unstack
from jaxstream.model.lora import PROJECTIONS, Dropout, LoraLinear, project
from jaxstream.model.rope import Rope
from jaxstream.model.spec import DecoderSpec

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""For inference, LoRA is merged into the weights, and projections that share an input become one matmul."""

Attend = Callable[..., tuple[jax.Array, Any]]
"""It takes (q, k, v, segments, wanted, layer index, KV cache), and gives the output at `wanted` and the KV cache.

q, k and v are [rows, length, heads, head_dim]. RoPE has been applied to q and k, which leaves them in float32.
"""


class Context(NamedTuple):
    """What a layer is told beside its input. `Decoder.__call__` describes each field."""

    attend: Attend
    rope: Rope
    segments: jax.Array | None
    wanted: jax.Array | None
    layer: jax.Array
    dropout: Dropout | None

    @property
    def dropout_at_wanted(self) -> Dropout | None:
        if self.dropout is None or self.wanted is None:
            return self.dropout
        return self.dropout._replace(positions=self.wanted)


def _projection(spec: DecoderSpec, name: str, lora: Lora | None, *, bias: bool = False) -> LoraLinear:
    return LoraLinear(name, *spec.projections[name], bias=bias, lora=lora, stack=(spec.num_layers,))


def _fused_projection(spec: DecoderSpec, name: str, *, bias: bool = False) -> Linear:
    outputs = sum(spec.projections[part][1] for part in FUSED[name])
    return Linear(spec.hidden_size, outputs, bias=bias, stack=(spec.num_layers,))


class Attention(nnx.Module):
    """Grouped-query attention with RoPE."""

    def __init__(self, spec: DecoderSpec, lora: Lora | None, fused: bool) -> None:
        self.spec, self.fused = spec, fused
        if fused:
            self.qkv_proj = _fused_projection(spec, "qkv_proj", bias=spec.qkv_bias)
        else:
            self.q_proj = _projection(spec, "q_proj", lora, bias=spec.qkv_bias)
            self.k_proj = _projection(spec, "k_proj", lora, bias=spec.qkv_bias)
            self.v_proj = _projection(spec, "v_proj", lora, bias=spec.qkv_bias)
        self.o_proj = _projection(spec, "o_proj", lora)
        if spec.qk_norm:
            self.q_norm = RMSNorm(spec.head_dim, spec.eps, (spec.num_layers,))
            self.k_norm = RMSNorm(spec.head_dim, spec.eps, (spec.num_layers,))

    def __call__(self, x: jax.Array, rows: int, context: Context, cache: Any) -> tuple[jax.Array, Any]:
        if self.fused:
            queries, keys = self.spec.projections["q_proj"][1], self.spec.projections["k_proj"][1]
            qkv = jnp.split(self.qkv_proj(x), [queries, queries + keys], axis=1)
        else:
            qkv = project(x, [self.q_proj, self.k_proj, self.v_proj], context.dropout)
        q, k, v = (y.reshape(rows, len(x) // rows, -1, self.spec.head_dim) for y in qkv)
        if self.spec.qk_norm:  # A norm's gradient needs its input, so remat keeps q and k from here.
            q, k = self.q_norm(checkpoint_name(q, SAVED)), self.k_norm(checkpoint_name(k, SAVED))
        q, k = context.rope(q), context.rope(k)
        attended, cache = context.attend(q, k, v, context.segments, context.wanted, context.layer, cache)
        attended = jax.lax.collapse(jax.lax.collapse(attended, 2), 0, 2)
        return project(attended, [self.o_proj], context.dropout_at_wanted)[0], cache


class MLP(nnx.Module):
    """The gated SiLU feed-forward block."""

    def __init__(self, spec: DecoderSpec, lora: Lora | None, fused: bool) -> None:
        self.fused = fused
        if fused:
            self.gate_up_proj = _fused_projection(spec, "gate_up_proj")
        else:
            self.gate_proj = _projection(spec, "gate_proj", lora)
            self.up_proj = _projection(spec, "up_proj", lora)
        self.down_proj = _projection(spec, "down_proj", lora)

    def __call__(self, x: jax.Array, dropout: Dropout | None) -> jax.Array:
        if self.fused:
            gate, up = jnp.split(self.gate_up_proj(x), 2, axis=1)
        else:
            gate, up = checkpoint_name(project(x, [self.gate_proj, self.up_proj], dropout), SAVED)
        return project(jax.nn.silu(gate) * up, [self.down_proj], dropout)[0]


class DecoderLayer(nnx.Module):
    """It is built with the weights of all layers stacked, and is called with one layer's slice of them."""

    def __init__(self, spec: DecoderSpec, lora: Lora | None, fused: bool) -> None:
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.eps, (spec.num_layers,))
        self.self_attn = Attention(spec, lora, fused)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.eps, (spec.num_layers,))
        self.mlp = MLP(spec, lora, fused)

    def __call__(self, x: jax.Array, context: Context, cache: Any) -> tuple[jax.Array, Any]:
        # All rows' tokens lie along one axis. Around a reshape for each matmul, XLA would fuse less and copy more.
        tokens = jax.lax.collapse(x, 0, 2)
        residual = tokens if context.wanted is None else jax.lax.collapse(select(x, context.wanted), 0, 2)
        with jax.named_scope("attention"):
            attended, cache = self.self_attn(self.input_layernorm(tokens), len(x), context, cache)
            hidden = checkpoint_name(residual + attended, SAVED)
        with jax.named_scope("mlp"):
            hidden += self.mlp(self.post_attention_layernorm(hidden), context.dropout_at_wanted)
        return hidden.reshape(len(x), -1, x.shape[-1]), cache


class Decoder(nnx.Module):
    def __init__(self, spec: DecoderSpec, lora: Lora | None, fused: bool) -> None:
        self.spec = spec
        self.embed_tokens = Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = DecoderLayer(spec, None if fused else lora, fused)
        self.norm = RMSNorm(spec.hidden_size, spec.eps)

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        segments: jax.Array | None,
        attend: Attend,
        cache: Any = None,
        *,
        deepstack: Sequence[jax.Array] = (),
        wanted: jax.Array | None = None,
        dropout_keys: jax.Array | None = None,
        wrap_layer: Callable[[Callable], Callable] = lambda layer: layer,
        unrolled: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Takes [rows, length, hidden_size] inputs to the final normed states, and gives back the KV cache.

        `positions` are RoPE's [rows, length, axes]. `segments` number the sequences within each row from 1, with 0 for
        padding, and a token attends only within its own. With None, each row is one sequence with padding at its end.
        `deepstack` has an array shaped like the inputs for each of the first layers, which is added to its output.
        The states are those at the [rows, count] `wanted` places, or at all. `dropout_keys` has a key for each row.
        `wrap_layer` is where a caller adds remat and sharding constraints.

        A scan over the layers compiles quickly, but needs every parameter stacked, and copies each layer's weights and
        saved activations out of their stacks. `unrolled` layers do not, and the last computes only what is `wanted`.
        """
        num_layers, rope, seeds = self.spec.num_layers, Rope.at(self.spec, positions), None
        if dropout_keys is not None:
            shape = (num_layers, len(PROJECTIONS), 2)
            seeds = jax.vmap(lambda key: jax.random.bits(key, shape), out_axes=1)(dropout_keys)

        @wrap_layer
        def run_layer(carry: tuple[jax.Array, Any], inputs: tuple) -> tuple[tuple[jax.Array, Any], None]:
            (x, cache), (layer, index, seeds, wanted) = carry, inputs
            dropout = None if seeds is None else Dropout(seeds, jnp.arange(x.shape[1])[None])
            return layer(x, Context(attend, rope, segments, wanted, index, dropout), cache), None

        with jax.named_scope("decoder"):
            if unrolled:
                traced_once = jax.jit(run_layer)
                for index, layer in enumerate(unstack(self.layers, num_layers)):
                    own_seeds = None if seeds is None else seeds[index]
                    own_wanted = wanted if index == num_layers - 1 else None
                    (x, cache), _ = traced_once((x, cache), (layer, index, own_seeds, own_wanted))
                    if index < len(deepstack):
                        x += deepstack[index] if own_wanted is None else select(deepstack[index], own_wanted)
            else:
                body = _adding(run_layer, jnp.stack(deepstack)) if deepstack else run_layer
                (x, cache), _ = jax.lax.scan(body, (x, cache), (self.layers, jnp.arange(num_layers), seeds, None))
                x = x if wanted is None else select(x, wanted)
            return self.norm(x), cache


def _adding(run_layer: Callable, deepstack: jax.Array) -> Callable:
    """Adds DeepStack's inputs within a scan. A second scan for the first layers would copy the stacks of weights."""

    def body(carry: tuple[jax.Array, Any], inputs: tuple) -> tuple[tuple[jax.Array, Any], None]:
        (x, cache), index = run_layer(carry, inputs)[0], inputs[1]
        return (x + deepstack.at[index].get(mode="fill", fill_value=0), cache), None

    return body
