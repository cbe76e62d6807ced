"""The whole model, with its heads. The tower is a module apart, because it runs as a stage of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxstream.config import HeadKind
from jaxstream.model.attention import Kernel
from jaxstream.model.decoder import Decoder
from jaxstream.model.layers import Linear, Shape, Weights, bind, matmul, named_parameters, select
from jaxstream.model.spec import ModelSpec
from jaxstream.model.weight_names import TOWER, is_stacked


class Head(Linear):
    """A linear map without bias that scores a frame from the hidden state at its last token."""

    def __init__(self, hidden_size: int, kind: HeadKind) -> None:
        super().__init__(hidden_size, 2 if kind == "softmax" else 1, bias=False)
        self.kind = kind

    def __call__(self, hidden: jax.Array) -> jax.Array:
        """Gives the head's value in float32: its logit, or for two logits the log-odds of the second."""
        logits = matmul(hidden, self.weight[...], jnp.float32)
        return logits[..., 1] - logits[..., 0] if self.kind == "softmax" else logits[..., 0]

    def score(self, value: jax.Array) -> jax.Array:
        if self.kind == "linear":
            return value
        return jnp.exp(value) if self.kind == "log_variance" else jax.nn.sigmoid(value)


class StreamingModel(nnx.Module):
    """Everything after the tower. `bind(StreamingModel(spec), weights)` makes one that can be called."""

    def __init__(self, spec: ModelSpec, *, fused: bool = False) -> None:
        self.spec = spec
        hidden_size = spec.decoder.hidden_size
        self.projector: Any = spec.build_projector() if spec.tower else None
        self.decoder = Decoder(spec.decoder, spec.lora, fused)
        self.lm_head = None if spec.decoder.tied else Linear(hidden_size, spec.decoder.vocab_size, bias=False)
        self.heads = nnx.Dict({name: Head(hidden_size, kind) for name, kind in spec.heads})

    def embed(self, tokens: jax.Array, features: jax.Array | None, dtype: DTypeLike) -> list[jax.Array]:
        """Gives the decoder's inputs for [rows, length] tokens, and then DeepStack's, which are 0 at text.

        The negative tokens of a row take, in order, the projections of its [frames, *geometry.features] features.
        """
        text = self.decoder.embed_tokens.weight[...][jnp.maximum(tokens, 0)].astype(dtype)
        if self.projector is None or features is None or not features.size:
            return [text]
        with jax.named_scope("projector"):
            projected = jax.tree.leaves(self.projector(features))
        is_frame, places = (tokens < 0)[..., None], self.spec.geometry.feature_places(tokens)
        frames, *deepstack = (select(x.reshape(len(tokens), -1, text.shape[-1]), places) for x in projected)
        return [jnp.where(is_frame, frames, text), *(jnp.where(is_frame, x, 0) for x in deepstack)]

    def head_values(self, hidden: jax.Array) -> dict[str, jax.Array]:
        with jax.named_scope("heads"):
            return {name: self.heads[name](hidden) for name, _ in self.spec.heads}

    def scores(self, values: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: self.heads[name].score(values[name]) for name, _ in self.spec.heads}

    def logits(self, hidden: jax.Array) -> jax.Array:
        weight = (self.lm_head or self.decoder.embed_tokens).weight[...]
        with jax.named_scope("lm_head"):
            if hidden.dtype.name == "float32" or hidden.size > hidden.shape[-1]:
                return matmul(hidden, weight, jnp.float32)
            # cuBLAS cannot take a lone bf16 row to float32, so XLA would cast the whole weight for it.
            padded = jax.lax.optimization_barrier(jnp.pad(hidden.reshape(1, -1), ((0, 7), (0, 0))))
            return jax.lax.optimization_barrier(matmul(padded, weight, jnp.float32))[0].reshape(*hidden.shape[:-1], -1)


def encode_frames(spec: ModelSpec, kernel: Kernel, weights: Weights, frames: jax.Array) -> jax.Array:
    """Gives the tower's features, [frames, *geometry.features], in the precision of its weights."""
    tower: Any = bind(spec.build_tower(), weights, TOWER)
    with jax.named_scope("tower"):
        return tower(frames, kernel)


def frames_per_block(spec: ModelSpec, platform: str) -> int:
    """The tower takes enough frames at once to fill an accelerator, or few enough to stay in a CPU's cache."""
    return min(32, max(1, (768 if platform == "cpu" else 6144) // spec.costs.patches))


def parameter_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Gives the shape of every parameter, the tower's included."""
    tower = named_parameters(spec.build_tower(), TOWER) if spec.tower else {}
    return {name: param.shape for name, param in (tower | named_parameters(StreamingModel(spec))).items()}


def described(name: str, shape: Shape, dtype: DTypeLike, sharding: Any, *, unrolled: bool) -> Any:
    """Describes a parameter to `ModelSource.load` and to the compiler. `unrolled` layers have an array each."""
    if unrolled and is_stacked(name):
        return (jax.ShapeDtypeStruct(shape[1:], dtype, sharding=sharding),) * shape[0]
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def tower_weights(spec: ModelSpec, dtype: DTypeLike, sharding: Any, platform: str) -> dict[str, Any]:
    """Describes the tower's parameters. Only on a GPU is unrolling its layers worth the longer compilation."""
    shapes = {name: shape for name, shape in parameter_shapes(spec).items() if name.startswith(TOWER)}
    return {name: described(name, shape, dtype, sharding, unrolled=platform == "gpu") for name, shape in shapes.items()}
