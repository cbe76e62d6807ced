"""From tower features to decoder tokens: two linear layers and pooling."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxstream.model.layers import Linear
from jaxstream.model.spec import ModelSpec


class Projector(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.linear_1 = Linear(spec.feature_shape[1], spec.decoder.hidden_size, bias=True)
        self.linear_2 = Linear(spec.decoder.hidden_size, spec.decoder.hidden_size, bias=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        """From [..., positions that pooling reads, tower width] to [..., tokens a frame, decoder width]."""
        hidden = jax.nn.gelu(self.linear_1(features), approximate=False)
        along_side = self.spec.pooling_matrix()[:, self.spec.pooled_lines()]
        if self.spec.pooling == "max":
            *frames, _, width = hidden.shape
            side, stride = len(along_side), self.spec.pool_stride
            windows = self.linear_2(hidden).reshape(*frames, side, stride, side, stride, width)
            return windows.max(axis=(-4, -2)).reshape(*frames, side * side, width)
        # The weights of each output sum to 1, so pooling commutes with the second layer and its bias.
        pool = jnp.asarray(np.kron(along_side, along_side), hidden.dtype)
        # With a copy of the small matrix for each frame, the large operand needs no transposing.
        return self.linear_2(jnp.broadcast_to(pool, (*hidden.shape[:-2], *pool.shape)) @ hidden)
