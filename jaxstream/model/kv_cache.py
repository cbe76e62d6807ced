"""The decoder's memory of a stream: a sink of first tokens, and a ring of the latest ones.

Token `i` sees the sink's S tokens and the last W others, itself included. Window keys are at their true
distance, and sink key `j` at `min(i, S + W − 1) − j`.

The arrays hold no lengths. What a slot means follows from the `Cursor` alone, and the ring is longer than
the window, so moving the cursor back forgets the latest tokens and copies nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention as cudnn_attention

from jaxstream.model.attention import MASKED, Kernel, contract
from jaxstream.model.decoder import rotate
from jaxstream.model.spec import DecoderSpec

_CPU_BLOCK = 256
_FEWEST_FUSED_QUERIES = 128
"""In all rows together. cuDNN splits its work by rows and queries, so fewer would leave most of a card idle."""
_SHORTEST_FUSED_ROW = 16
"""cuDNN reads the keys again for each head of a group. A row that decodes a token is better off with one matmul."""


class Slots(NamedTuple):
    """A row's room, in tokens."""

    sink: int
    window: int
    spare: int
    """How many tokens may be written at once, or taken back."""

    @property
    def ring(self) -> int:
        return self.window + self.spare

    def shape(self, spec: DecoderSpec, rows: int) -> tuple[int, ...]:
        return spec.num_layers, rows, self.sink + self.ring, spec.num_kv_heads, spec.head_dim


class KVCache(NamedTuple):
    keys: jax.Array
    values: jax.Array
    """Each is [layers, rows, slots, key heads, size]."""

    def widened(self, old: Slots, new: Slots) -> "KVCache":
        """With more room. The ring may grow only if it has never wrapped."""

        def widen(x: jax.Array) -> jax.Array:
            parts = zip(jnp.split(x, [old.sink], axis=2), (new.sink, new.ring), strict=True)
            padded = [jnp.pad(y, ((0, 0), (0, 0), (0, n - y.shape[2]), (0, 0), (0, 0))) for y, n in parts]
            return jnp.concatenate(padded, axis=2)

        return KVCache(widen(self.keys), widen(self.values))


class Cursor(NamedTuple):
    """Where each row's next token goes."""

    position: jax.Array
    """The row's length, less whole turns of a ring that is full, so that it cannot overflow."""
    clock: jax.Array
    """The row's length modulo 2³²."""
    sink: jax.Array
    """How many of the row's first tokens form its sink."""

    @classmethod
    def at(cls, lengths: Sequence[int], sinks: Sequence[int], slots: Slots) -> Self:
        length, sink = np.array(lengths, np.int64), np.array(sinks, np.int64)
        position = length - np.maximum(0, (length - sink) // slots.ring - 1) * slots.ring
        return cls._make((position.astype(np.int32), length.astype(np.uint32), sink.astype(np.int32)))

    def after(self, counts: jax.Array) -> "Cursor":
        return Cursor(self.position + counts, self.clock + counts.astype(jnp.uint32), self.sink)


def exact_rotation(spec: DecoderSpec, clock: jax.Array) -> tuple[jax.Array, jax.Array]:
    """RoPE with angles counted in 2⁻³² turns, where overflow is the very wrap of the circle.

    Float32 angles drift as positions grow. These are as exact after a year as at the start, so a key is
    rotated once, as it is stored, and never again.
    """
    unit = 2 * np.pi / 2**32
    phases = clock.astype(jnp.uint32)[..., None, None] * np.round(spec.rope_frequencies() / unit).astype(np.uint32)
    angles = jax.lax.bitcast_convert_type(phases, jnp.int32).astype(jnp.float32) * np.float32(unit)
    return jnp.cos(angles), jnp.sin(angles)


class _Partial(NamedTuple):
    """Attention over some of the keys: `weighted / total`, both scaled by `exp(−peak)`."""

    weighted: jax.Array
    peak: jax.Array
    total: jax.Array
    """All are [rows, key heads, queries × group, ...]."""

    def merged(self, other: "_Partial") -> "_Partial":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _Partial(a * self.weighted + b * other.weighted, peak, a * self.total + b * other.total)


def _grouped(x: jax.Array, num_kv_heads: int) -> jax.Array:
    """From [rows, length, heads, size], so that the heads of a group share one product."""
    rows, length, _, size = x.shape
    return x.reshape(rows, length, num_kv_heads, -1, size).swapaxes(1, 2).reshape(rows, num_kv_heads, -1, size)


def _plain(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> _Partial:
    scores = contract("bhqd,bkhd->bhqk", _grouped(q, k.shape[2]), k) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.repeat(visible, q.shape[2] // k.shape[2], axis=1)[:, None], scores, MASKED)
    peak = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    weighted = contract("bhqk,bkhd->bhqd", weights.astype(v.dtype), v)
    return _Partial(weighted, peak, weights.sum(axis=-1, keepdims=True))


def _fused(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> _Partial:
    # Not `jax.nn`'s wrapper, which rounds the log-sum to bf16. With large logits that would misweigh the sink.
    out, log_total = cudnn_attention(q, k, v, mask=visible[:, None], scale=q.shape[-1] ** -0.5, return_residual=True)
    sees_any = visible.any(axis=-1)[..., None, None]
    out = jnp.where(sees_any, out.astype(jnp.float32), 0)
    peak = jnp.where(sees_any, log_total.swapaxes(1, 2)[..., None], MASKED)
    out, peak = (_grouped(x, k.shape[2]) for x in (out, peak))
    return _Partial(out, peak, jnp.ones_like(peak))


class Access:
    """One pass of the decoder over [rows, length] new tokens, of which each row's first `counts` are real."""

    def __init__(self, spec: DecoderSpec, slots: Slots, kernel: Kernel, cursor: Cursor, counts: jax.Array) -> None:
        self._spec, self._slots, self._kernel = spec, slots, kernel
        self._position, self._clock, self._sink, self._counts = (x[:, None] for x in (*cursor, counts))

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, layer: jax.Array | int, cache: KVCache
    ) -> tuple[jax.Array, KVCache]:
        cache = self.write(k, v, layer, cache)
        return self.read(q, jnp.arange(q.shape[1]), layer, cache), cache

    def write(self, k: jax.Array, v: jax.Array, layer: jax.Array | int, cache: KVCache) -> KVCache:
        slots, offsets = self._slots, jnp.arange(k.shape[1])
        position = self._position + offsets
        slot = jnp.where(position < self._sink, position, slots.sink + (position - self._sink) % slots.ring)
        slot = jnp.where(offsets < self._counts, slot, slots.sink + slots.ring + offsets)  # padding is dropped
        k = rotate(k, *exact_rotation(self._spec, self._clock + offsets.astype(jnp.uint32)))
        at = layer, jnp.arange(len(k))[:, None], slot
        return KVCache._make(
            old.at[at].set(new, mode="drop", unique_indices=True) for old, new in zip(cache, (k, v), strict=True)
        )

    def read(self, q: jax.Array, offsets: jax.Array, layer: jax.Array | int, cache: KVCache) -> jax.Array:
        """Attention for the new tokens at `offsets`, once their keys are written."""
        slots, sink = self._slots, self._sink
        position = self._position + offsets
        written = self._position + self._counts - sink

        def in_window(slot: jax.Array) -> jax.Array:
            held = (written - 1 - (written - 1 - slot) % slots.ring)[:, None]
            distance = (position - sink)[..., None] - held
            return (held >= 0) & (distance >= 0) & (distance < slots.window)

        def in_sink(slot: jax.Array) -> jax.Array:
            return slot <= jnp.minimum(position, sink - 1)[..., None]

        turned = rotate(q, *exact_rotation(self._spec, self._clock + offsets.astype(jnp.uint32)))
        found = self._over(turned, layer, cache, slots.sink, slots.ring, written.max(), in_window)
        if slots.sink:
            turned = rotate(q, *exact_rotation(self._spec, jnp.minimum(position, sink + slots.window - 1)))
            found = found.merged(self._over(turned, layer, cache, 0, slots.sink, sink.max(), in_sink))
        out = (found.weighted / found.total).astype(q.dtype)
        return out.reshape(len(q), self._spec.num_kv_heads, q.shape[1], -1).swapaxes(1, 2).reshape(q.shape)

    def _over(
        self,
        q: jax.Array,
        layer: jax.Array | int,
        cache: KVCache,
        first: int,
        count: int,
        filled: jax.Array,
        visible: Callable[[jax.Array], jax.Array],
    ) -> _Partial:
        """Attention over `count` slots from `first`, of which the first `filled` are in use."""
        block = min(count, _CPU_BLOCK) if self._kernel == "blocked" else count
        rows, length = q.shape[:2]
        fills_card = min(rows * length, count // 2) >= _FEWEST_FUSED_QUERIES and length >= _SHORTEST_FUSED_ROW
        fuses = self._kernel == "cudnn" and fills_card

        def one(number: jax.Array | int) -> _Partial:
            start = jnp.minimum(number * block, count - block)  # the last block overlaps the one before
            corner, size = (layer, 0, first + start, 0, 0), (1, len(q), block, *cache.keys.shape[3:])
            k, v = (jax.lax.dynamic_slice(x, corner, size)[0] for x in cache)
            slot = start + jnp.arange(block)
            return (_fused if fuses else _plain)(q, k, v, visible(slot) & (slot >= number * block))

        if block == count:
            return one(0)
        # A block's scores stay in a CPU's cache, and empty blocks cost nothing. A GPU would wait for its
        # host at each turn of such a loop.
        empty = _Partial._make(jnp.full(x.shape, 0, x.dtype) for x in jax.eval_shape(one, 0))
        blocks = -(-jnp.clip(filled, 1, count) // block)
        start = empty._replace(peak=empty.peak + MASKED)
        return jax.lax.fori_loop(0, blocks, lambda number, found: found.merged(one(number)), start)
