"""The forward pass over whole rows of tokens, which every objective shares."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxstream import sharding
from jaxstream.model.attention import SAVED, Kernel, attention, save_matmuls
from jaxstream.model.layers import select
from jaxstream.model.network import StreamingModel

Remat = Literal["named", "full"]

TEXT_CHUNK = 512
"""Under full remat, the logits of at most this many positions of a row exist at once."""


@dataclass(frozen=True)
class Execution:
    """How a step is computed. Apart from rounding, none of this changes its result."""

    mesh: Mesh
    dtype: DTypeLike
    kernel: Kernel
    remat: Remat = "named"
    unrolled: bool = False
    """Whether the decoder's layers are written out one by one, each with frozen arrays of its own, or scanned."""

    def checkpointed(self, body: Callable, *, scanned: bool) -> Callable:
        """Wraps a function, so that its backward pass keeps only what the remat policy says."""
        policy = save_matmuls() if self.remat == "named" else None
        return jax.checkpoint(body, policy=policy, prevent_cse=not scanned)

    def by_rows(self, x: jax.Array) -> jax.Array:
        """Pins activations to their rows' devices. The compiler might otherwise move them to the weights."""
        return sharding.pin_rows(x, self.mesh)


def hidden_states(
    model: StreamingModel,
    execution: Execution,
    tokens: jax.Array,
    features: jax.Array | None,
    wanted: jax.Array | None = None,
    dropout_keys: jax.Array | None = None,
    segments: jax.Array | None = None,
) -> jax.Array:
    """Gives the final normed states at the [rows, count] `wanted` positions, or at all."""
    causal = functools.partial(attention, causal=True, kernel=execution.kernel)
    in_specs = (sharding.HEADS, sharding.HEADS, sharding.HEADS, P(sharding.ROWS))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, wanted: Any, *_: Any) -> tuple[jax.Array, None]:
        q, k, v = checkpoint_name((q.astype(v.dtype), k.astype(v.dtype), v), SAVED)
        attended = sharding.on_each_device(causal, execution.mesh, in_specs, sharding.HEADS)(q, k, v, segments)
        return attended if wanted is None else select(attended, wanted), None

    def remat(layer: Callable) -> Callable:
        def pinned(carry: tuple[jax.Array, None], inputs: Any) -> Any:
            return layer((execution.by_rows(carry[0]), None), inputs)

        return execution.checkpointed(pinned, scanned=not execution.unrolled)

    hidden, _ = model.decoder(
        execution.by_rows(model.embed(tokens, features, execution.dtype)),
        model.spec.positions(tokens),
        segments,
        attend,
        wanted=wanted,
        dropout_keys=dropout_keys,
        wrap_layer=remat,
        unrolled=execution.unrolled,
    )
    return execution.by_rows(hidden)


def next_token_log_probabilities(
    model: StreamingModel, execution: Execution, hidden: jax.Array, tokens: jax.Array, positions: jax.Array
) -> jax.Array:
    """Gives the log-probability of the token after each of [rows, count] positions, from their `hidden` states."""
    rows, count = positions.shape
    if not count:
        return jnp.zeros(positions.shape)
    chunks = math.ceil(count / TEXT_CHUNK)
    targets = jnp.maximum(jnp.take_along_axis(tokens, positions + 1, axis=1, mode="clip"), 0)

    def score(_: None, chunk: tuple[jax.Array, jax.Array]) -> tuple[None, jax.Array]:
        states, wanted = chunk
        logits = checkpoint_name(model.logits(execution.by_rows(states)), SAVED)
        return None, -optax.softmax_cross_entropy_with_integer_labels(logits, wanted)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -count % chunks), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    _, scores = jax.lax.scan(execution.checkpointed(score, scanned=True), None, (split(hidden), split(targets)))
    return scores.swapaxes(0, 1).reshape(rows, -1)[:, :count]
