"""The whole model. The tower is a module apart, because it runs as a stage of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxstream.model import heads
from jaxstream.model.attention import Kernel
from jaxstream.model.decoder import Decoder
from jaxstream.model.layers import Shape, Weights, bind, matmul, named_parameters, select
from jaxstream.model.projector import Projector
from jaxstream.model.siglip import Tower
from jaxstream.model.spec import ModelSpec

TOWER = "tower."
LAYERS = "decoder.layers."
"""What the names of the tower's parameters start with, and those of the decoder's stacked ones."""


class StreamingModel(nnx.Module):
    """Everything after the tower. `bind(Model(spec), weights)` makes one that can be called."""

    def __init__(self, spec: ModelSpec, *, fused: bool = False) -> None:
        self.spec = spec
        width = spec.decoder.hidden_size
        self.projector = Projector(spec) if spec.tower else None
        self.decoder = Decoder(spec.decoder, spec.lora, fused=fused)
        self.lm_head = None if spec.decoder.tied else heads.Head(width, spec.decoder.vocab_size)
        self.heads = nnx.Dict({name: heads.Head(width, heads.logit_count(kind)) for name, kind in spec.heads})

    def embed(self, tokens: jax.Array, features: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        """The decoder's inputs for [rows, length] tokens.

        The negative tokens of a row take, in order, the projections of its [frames, positions, width] features.
        """
        text = self.decoder.embed_tokens.weight[...][jnp.maximum(tokens, 0)].astype(dtype)
        if self.projector is None or features is None or not features.size:
            return text
        frames = self.projector(features).reshape(len(tokens), -1, text.shape[-1])
        is_frame = tokens < 0
        place = jnp.maximum(jnp.cumsum(is_frame, axis=1) - 1, 0)
        return jnp.where(is_frame[..., None], select(frames, place), text)

    def head_values(self, hidden: jax.Array) -> dict[str, jax.Array]:
        return {name: heads.value(self.heads[name](hidden)) for name, _ in self.spec.heads}

    def scores(self, values: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: heads.score(kind, values[name]) for name, kind in self.spec.heads}

    def logits(self, hidden: jax.Array) -> jax.Array:
        weight = (self.lm_head or self.decoder.embed_tokens).weight[...]
        if hidden.dtype.name == "float32" or hidden.size > hidden.shape[-1]:
            return matmul(hidden, weight, jnp.float32)
        # cuBLAS cannot take a lone bf16 row to float32, so XLA would cast the whole weight for it.
        padded = jax.lax.optimization_barrier(jnp.pad(hidden.reshape(1, -1), ((0, 7), (0, 0))))
        return jax.lax.optimization_barrier(matmul(padded, weight, jnp.float32))[0].reshape(*hidden.shape[:-1], -1)


def encode_frames(spec: ModelSpec, kernel: Kernel, weights: Weights, frames: jax.Array) -> jax.Array:
    """The tower's features, [frames, *spec.feature_shape], in the precision of its weights."""
    assert spec.tower is not None
    return bind(Tower(spec.tower), weights, TOWER)(frames, spec.pooled_lines(), kernel)


def frames_per_block(spec: ModelSpec, platform: str) -> int:
    """How many frames the tower takes at once: enough to fill an accelerator, or few enough for a CPU's cache."""
    assert spec.tower is not None
    return min(32, max(1, (768 if platform == "cpu" else 6144) // spec.tower.grid**2))


def is_stacked(name: str) -> bool:
    return name.startswith((LAYERS, f"{TOWER}layers."))


def described(name: str, shape: Shape, dtype: DTypeLike, placement: Any, *, unrolled: bool) -> Any:
    """A parameter as `Source.load` and the compiler take it. For `unrolled` layers, each has an array of its own."""
    if unrolled and is_stacked(name):
        return (jax.ShapeDtypeStruct(shape[1:], dtype, sharding=placement),) * shape[0]
    return jax.ShapeDtypeStruct(shape, dtype, sharding=placement)


def tower_weights(spec: ModelSpec, dtype: DTypeLike, placement: Any, platform: str) -> dict[str, Any]:
    """Describes them. Only a GPU feels the copies of a loop over stacks enough to be worth the longer compilation."""
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(TOWER)}
    return {
        name: described(name, shape, dtype, placement, unrolled=platform == "gpu") for name, shape in shapes.items()
    }


def parameter_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Every parameter, the tower's included."""
    tower = named_parameters(Tower(spec.tower), TOWER) if spec.tower else {}
    return {name: param.shape for name, param in (tower | named_parameters(StreamingModel(spec))).items()}
