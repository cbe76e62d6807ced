"""The three compiled programs of inference: see frames, advance rows, and generate replies."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.model.attention import Kernel
from jaxstream.model.kv_cache import Access, Cursor, KVCache, Slots
from jaxstream.model.layers import Weights, bind, is_unstacked, select, unstack
from jaxstream.model.network import StreamingModel, encode_frames
from jaxstream.model.spec import ModelSpec


class Setup(NamedTuple):
    """What a program is compiled for, beside its shapes."""

    spec: ModelSpec
    slots: Slots
    dtype: np.dtype
    kernel: Kernel
    fused: bool


class Tokens(NamedTuple):
    """What each row reads next."""

    ids: jax.Array
    """[rows, length], padded at the end."""
    counts: jax.Array
    """[rows]. A row with none is left as it is."""
    cursor: Cursor


class Chooser(Protocol):
    """A pytree that picks the token at `index` of each row's reply from [rows, vocabulary] logits."""

    def __call__(self, logits: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tokens and their log-probabilities."""


class Greedy(NamedTuple):
    penalties: jax.Array | None = None
    """[rows, vocabulary], 1 where a token is not penalised."""

    def __call__(self, logits: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.penalties is not None:
            logits = jnp.where(logits > 0, logits / self.penalties, logits * self.penalties)
        return logits.argmax(axis=-1), logits.max(axis=-1) - jax.nn.logsumexp(logits, axis=-1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def see(spec: ModelSpec, kernel: Kernel, tower: Weights, pixels: jax.Array) -> list[jax.Array]:
    """An array for each frame, so that any rows can share it, and it is freed when the last has read it."""
    return list(encode_frames(spec, kernel, tower, pixels))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def advance(
    setup: Setup,
    weights: Mapping[str, Any],
    cache: KVCache,
    tokens: Tokens,
    features: Sequence[jax.Array],
    frame_ends: jax.Array,
) -> tuple[KVCache, jax.Array]:
    """Reads tokens, and gives the [rows, frames, heads] scores at `frame_ends`. Features go row by row."""
    model = bind(StreamingModel(setup.spec, fused=setup.fused), weights)
    frames = jnp.stack(features).reshape(*frame_ends.shape, *setup.spec.feature_shape) if features else None
    hidden, cache = _decode(setup, model, cache, tokens, frames, frame_ends)
    scores = list(model.scores(model.head_values(hidden)).values())
    return cache, jnp.stack(scores, axis=-1) if scores else jnp.zeros((*frame_ends.shape, 0))


class Generated(NamedTuple):
    ids: jax.Array
    log_probabilities: jax.Array
    """Both are [rows, longest]."""
    counts: jax.Array
    """[rows], a stop token included. Each row's last token is not yet in the cache."""


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def generate(
    setup: Setup,
    longest: int,
    stops: tuple[int, ...],
    weights: Mapping[str, Any],
    cache: KVCache,
    prompt: Tokens,
    choose: Chooser,
) -> tuple[KVCache, Generated]:
    """A reply from each row that has a prompt, in one loop on the device."""
    model = bind(StreamingModel(setup.spec, fused=setup.fused), weights)

    def extend(state: tuple[KVCache, Tokens, Generated, jax.Array]) -> tuple[KVCache, Tokens, Generated, jax.Array]:
        cache, tokens, so_far, index = state
        last = jnp.maximum(tokens.counts - 1, 0)[:, None]
        hidden, cache = _decode(setup, model, cache, tokens, None, last)
        chosen, log_probability = choose(model.logits(hidden[:, 0]), index)
        speaking = tokens.counts > 0
        so_far = Generated(
            so_far.ids.at[:, index].set(chosen),
            so_far.log_probabilities.at[:, index].set(log_probability),
            so_far.counts + speaking,
        )
        goes_on = speaking & ~jnp.isin(chosen, np.array(stops)) & (index + 1 < longest)
        following = Tokens(chosen[:, None], goes_on.astype(jnp.int32), tokens.cursor.after(tokens.counts))
        return cache, following, so_far, index + 1

    shape = (len(prompt.ids), longest)
    nothing = Generated(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros_like(prompt.counts))
    first = extend((cache, prompt, nothing, jnp.int32(0)))
    cache, _, generated, _ = jax.lax.while_loop(lambda state: state[1].counts.any(), extend, first)
    return cache, generated


def _decode(
    setup: Setup,
    model: StreamingModel,
    cache: KVCache,
    tokens: Tokens,
    features: jax.Array | None,
    wanted: jax.Array,
) -> tuple[jax.Array, KVCache]:
    """The final normed states at the [rows, count] offsets that are wanted."""
    spec, decoder = setup.spec.decoder, model.decoder
    access = Access(spec, setup.slots, setup.kernel, tokens.cursor, tokens.counts)
    x = model.embed(tokens.ids, features, setup.dtype)
    if not is_unstacked(decoder.layers):
        return decoder(x, access.attend, cache, wanted=wanted)

    *layers, last = unstack(decoder.layers, spec.num_layers)
    for index, layer in enumerate(layers):
        x, cache = layer(x, access.attend, index, cache)

    def attend_at_wanted(q: jax.Array, k: jax.Array, v: jax.Array, index: int, cache: KVCache) -> tuple[Any, KVCache]:
        """Of the other tokens, the last layer needs only keys and values."""
        cache = access.write(k, v, index, cache)
        attended = access.read(select(q, wanted), wanted, index, cache)
        return jnp.zeros_like(q).at[jnp.arange(len(q))[:, None], wanted].set(attended), cache

    x, cache = last(x, attend_at_wanted, len(layers), cache, wanted=wanted)
    return decoder.norm(x), cache
