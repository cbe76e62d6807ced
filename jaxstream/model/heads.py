"""The heads that score a frame, and how each kind's logits become a score."""

import jax
import jax.numpy as jnp

from jaxstream.config import HeadKind
from jaxstream.model.layers import Linear, matmul


class Head(Linear):
    """A linear map without bias, with float32 logits."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs, bias=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return matmul(x, self.weight[...], jnp.float32)


def logit_count(kind: HeadKind) -> int:
    return 2 if kind == "softmax" else 1


def value(logits: jax.Array) -> jax.Array:
    """A head's one number: its logit, or for two logits the log-odds of the second."""
    return logits[..., 0] if logits.shape[-1] == 1 else logits[..., 1] - logits[..., 0]


def score(kind: HeadKind, value: jax.Array) -> jax.Array:
    if kind == "linear":
        return value
    return jnp.exp(value) if kind == "log_variance" else jax.nn.sigmoid(value)
