"""The three compiled steps of inference: encode frames, prefill the KV cache, and decode replies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstream import sharding
from jaxstream.model.attention import Kernel
from jaxstream.model.decoder import FUSED
from jaxstream.model.kv_cache import Cursor, KVCache, Slots, attend_with_cache
from jaxstream.model.layers import Weights, bind, is_unstacked
from jaxstream.model.network import StreamingModel, encode_frames
from jaxstream.model.spec import ModelSpec
from jaxstream.model.weight_names import LAYERS

CACHE_PARTITION = P(None, sharding.ROWS, None, "tensor")


class Setup(NamedTuple):
    """What a step is compiled for, beside its shapes."""

    spec: ModelSpec
    slots: Slots
    dtype: np.dtype
    kernel: Kernel
    mesh: Mesh


class Tokens(NamedTuple):
    """What each row reads next."""

    ids: jax.Array
    """These are [rows, length], padded at the end."""
    counts: jax.Array
    """This is [rows]. A row with no tokens is left as it is."""
    cursor: Cursor


class Sampler(NamedTuple):
    """Picks the token at `index` of each row's reply from [rows, vocab_size] logits, and gives its log-probability."""

    penalties: Any = None
    """The repetition penalty is [rows, vocab_size], and 1 where a token is not penalised."""
    keys: Any = None
    """Each row has a random key of its own, so that its reply does not depend on the rows beside it."""
    temperatures: Any = None
    """A row with temperature 0 is greedy. Without keys and temperatures, all are."""

    def __call__(self, logits: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.penalties is not None:
            logits = jnp.where(logits > 0, logits / self.penalties, logits * self.penalties)
        if self.keys is None:
            return logits.argmax(axis=-1), logits.max(axis=-1) - jax.nn.logsumexp(logits, axis=-1)

        def noise(key: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), index)
            return jax.random.gumbel(key, logits.shape[1:])

        temperatures = self.temperatures[:, None]
        tokens = jnp.argmax(logits + temperatures * jax.vmap(noise)(self.keys), axis=-1)
        log_probabilities = jax.nn.log_softmax(logits / jnp.where(temperatures > 0, temperatures, 1))
        return tokens, jnp.take_along_axis(log_probabilities, tokens[:, None], axis=1)[:, 0]


class Decoded(NamedTuple):
    ids: jax.Array
    log_probabilities: jax.Array
    """Both are [rows, longest]."""
    counts: jax.Array
    """This is [rows], and includes a stop token. Each row's last token is not yet in the KV cache."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode(spec: ModelSpec, kernel: Kernel, tower: Weights, pixels: jax.Array) -> list[jax.Array]:
    """Gives an array for each frame, so that any rows can share it, and it is freed when the last has read it."""
    return list(encode_frames(spec, kernel, tower, pixels))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    setup: Setup,
    weights: Weights,
    cache: KVCache,
    tokens: Tokens,
    features: Sequence[jax.Array] | jax.Array,
    frame_ends: jax.Array,
) -> tuple[KVCache, jax.Array]:
    """Reads tokens, and gives the [rows, frames, heads] scores at `frame_ends`. The features go row by row."""
    model, frames = _bound(setup, weights), None
    if len(features):
        frames = jnp.stack(features).reshape(*frame_ends.shape, *setup.spec.geometry.features)
    hidden, cache = _forward(setup, model, cache, tokens, frames, frame_ends)
    scores = list(model.scores(model.head_values(hidden)).values())
    stacked = jnp.stack(scores, axis=-1) if scores else jnp.zeros((*frame_ends.shape, 0))
    return cache, _by_rows(stacked, setup.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def decode(
    setup: Setup,
    longest: int,
    stops: tuple[int, ...],
    weights: Weights,
    cache: KVCache,
    prompt: Tokens,
    sample: Sampler,
) -> tuple[KVCache, Decoded]:
    """Decodes a reply in each row that has a prompt, in one loop on the devices."""
    model = _bound(setup, weights)

    def extend(state: tuple[KVCache, Tokens, Decoded, jax.Array]) -> tuple[KVCache, Tokens, Decoded, jax.Array]:
        cache, tokens, so_far, index = state
        last = jnp.maximum(tokens.counts - 1, 0)[:, None]
        hidden, cache = _forward(setup, model, cache, tokens, None, last)
        chosen, log_probability = sample(model.logits(hidden[:, 0]), index)
        speaking = tokens.counts > 0
        so_far = Decoded(
            so_far.ids.at[:, index].set(chosen),
            so_far.log_probabilities.at[:, index].set(log_probability),
            so_far.counts + speaking,
        )
        goes_on = speaking & ~jnp.isin(chosen, np.array(stops)) & (index + 1 < longest)
        following = Tokens(chosen[:, None], goes_on.astype(jnp.int32), tokens.cursor.after(tokens.counts))
        return cache, following, so_far, index + 1

    shape = (len(prompt.ids), longest)
    nothing = Decoded(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros_like(prompt.counts))
    first = extend((cache, prompt, nothing, jnp.int32(0)))
    cache, _, decoded, _ = jax.lax.while_loop(lambda state: state[1].counts.any(), extend, first)
    return cache, _by_rows(decoded, setup.mesh)


def _bound(setup: Setup, weights: Weights) -> StreamingModel:
    """A loaded model's matmuls are fused, and those that a trainer lends are not."""
    fused = all(f"{LAYERS}{name}.weight" in weights for name in FUSED)
    return bind(StreamingModel(setup.spec, fused=fused), weights)


def _by_rows(results: Any, mesh: Mesh) -> Any:
    return results if mesh.size == 1 else sharding.pin_rows(results, mesh)


def _forward(
    setup: Setup, model: StreamingModel, cache: KVCache, tokens: Tokens, features: jax.Array | None, wanted: jax.Array
) -> tuple[jax.Array, KVCache]:
    """Gives the final normed states at the [rows, count] offsets that are wanted."""
    attend: Any = functools.partial(attend_with_cache, setup.spec.decoder, setup.slots, setup.kernel)
    if setup.mesh.size > 1:
        rows, heads = P(sharding.ROWS), sharding.HEADS
        in_specs = (rows, rows, heads, heads, heads, rows, rows, P(), CACHE_PARTITION)
        attend = sharding.on_each_device(attend, setup.mesh, in_specs, (heads, CACHE_PARTITION))

    def pinned(layer: Callable) -> Callable:
        return lambda carry, inputs: layer((_like_weights(carry[0], setup.mesh), carry[1]), inputs)

    inputs, *deepstack = model.embed(tokens.ids, features, setup.dtype)
    positions = tokens.cursor.clock[:, None, None] + setup.spec.geometry.positions(tokens.ids).astype(jnp.uint32)
    hidden, cache = model.decoder(
        inputs,
        positions,
        segments=(jnp.arange(tokens.ids.shape[1]) < tokens.counts[:, None]).astype(jnp.int32),
        attend=functools.partial(attend, tokens.cursor, positions),
        cache=cache,
        deepstack=deepstack,
        wanted=wanted,
        wrap_layer=pinned,
        unrolled=is_unstacked(model.decoder.layers),
    )
    return _like_weights(hidden, setup.mesh), cache


def _like_weights(hidden: jax.Array, mesh: Mesh) -> jax.Array:
    """Splits `hidden_size` over `fsdp`, as the weights split it, so that activations travel and weights stay put.

    XLA would otherwise gather the weights for every token, and keep a transposed copy of them to gather from.
    """
    if mesh.shape["fsdp"] == 1:
        return hidden
    return jax.lax.with_sharding_constraint(hidden, NamedSharding(mesh, P("data", None, "fsdp")))
