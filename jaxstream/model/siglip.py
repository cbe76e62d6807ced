"""The SigLIP vision tower, up to the input of its `post_layernorm`."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxstream.model.attention import Kernel, attention
from jaxstream.model.layers import Embedding, LayerNorm, Linear, is_unstacked, matmul, parameter, unstack
from jaxstream.model.spec import TowerSpec


class PatchEmbedding(nnx.Module):
    """The unpadded, strided convolution, as one product."""

    def __init__(self, spec: TowerSpec) -> None:
        self.spec = spec
        self.weight = parameter(spec.hidden_size, 3, spec.patch_size, spec.patch_size)
        self.bias = parameter(spec.hidden_size)

    def __call__(self, frames: jax.Array) -> jax.Array:
        grid, patch, weight = self.spec.grid, self.spec.patch_size, self.weight[...]
        patches = frames[:, : grid * patch, : grid * patch].reshape(-1, grid, patch, grid, patch, 3)
        patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(len(frames), grid * grid, -1)
        pixels = (patches.astype(jnp.float32) / 127.5 - 1).astype(weight.dtype)
        return matmul(pixels, weight.reshape(len(weight), -1)) + self.bias[...]


class TowerLayers(nnx.Module):
    """Every layer's weights, stacked. Calling takes one layer's slice of them."""

    def __init__(self, spec: TowerSpec) -> None:
        self.heads = spec.num_heads
        stack = (spec.num_layers,)
        self.layer_norm1 = LayerNorm(spec.hidden_size, spec.eps, stack)
        self.q_proj = Linear(spec.hidden_size, spec.hidden_size, bias=True, stack=stack)
        self.k_proj = Linear(spec.hidden_size, spec.hidden_size, bias=True, stack=stack)
        self.v_proj = Linear(spec.hidden_size, spec.hidden_size, bias=True, stack=stack)
        self.out_proj = Linear(spec.hidden_size, spec.hidden_size, bias=True, stack=stack)
        self.layer_norm2 = LayerNorm(spec.hidden_size, spec.eps, stack)
        self.fc1 = Linear(spec.hidden_size, spec.intermediate_size, bias=True, stack=stack)
        self.fc2 = Linear(spec.intermediate_size, spec.hidden_size, bias=True, stack=stack)

    def __call__(self, x: jax.Array, kernel: Kernel, wanted: np.ndarray | slice = slice(None)) -> jax.Array:
        normed = self.layer_norm1(x)
        projected = self.q_proj(normed[:, wanted]), self.k_proj(normed), self.v_proj(normed)
        q, k, v = (y.reshape(*y.shape[:2], self.heads, -1) for y in projected)
        x = x[:, wanted]
        x += self.out_proj(attention(q, k, v, causal=False, kernel=kernel).reshape(x.shape))
        return x + self.fc2(jax.nn.gelu(self.fc1(self.layer_norm2(x)), approximate=True))


class Tower(nnx.Module):
    def __init__(self, spec: TowerSpec) -> None:
        self.spec = spec
        self.patch_embedding = PatchEmbedding(spec)
        self.position_embedding = Embedding(spec.grid**2, spec.hidden_size)
        self.layers = TowerLayers(spec)

    def __call__(self, frames: jax.Array, lines: np.ndarray, kernel: Kernel) -> jax.Array:
        """From uint8 [frames, size, size, 3] to [frames, len(lines)², width].

        Only the patches on the given rows and columns leave the last layer, so only they are its queries.
        """
        x = self.patch_embedding(frames) + self.position_embedding.weight[...]
        *layers, last = unstack(self.layers, self.spec.num_layers)
        if is_unstacked(self.layers):
            traced_once = jax.jit(lambda layer, x: layer(x, kernel))
            for layer in layers:
                x = traced_once(layer, x)
        else:  # This compiles sooner, and copies each layer's weights out of their stacks.
            x = jax.lax.fori_loop(0, len(layers), lambda i, x: jax.tree.map(lambda w: w[i], self.layers)(x, kernel), x)
        return last(x, kernel, (lines[:, None] * self.spec.grid + lines).ravel())
