"""The KV cache of a stream: an attention sink of its first tokens, and a ring buffer of its latest ones.

Token `i` sees the sink's S tokens and the last W others, itself included. Window keys are at their true
distance, and sink key `j` at `min(i, S + W − 1) − j`. Under M-RoPE, S and W still count tokens, and each distance
is that between the two tokens' own positions, on each axis.

The arrays hold no lengths. What a slot means follows from the `Cursor` alone, and the ring is longer than
the window, so moving the cursor back forgets the latest tokens and copies nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxstream.model.attention import MASKED, Kernel, contract
from jaxstream.model.layers import select
from jaxstream.model.rope import Rope
from jaxstream.model.spec import DecoderSpec

_CPU_BLOCK = 256
_FEWEST_FUSED_QUERIES = 128
"""cuDNN splits its work by rows and queries, so fewer in all rows together would leave most of a card idle."""
_SHORTEST_FUSED_ROW = 16
"""cuDNN reads the keys again for each head of a group. A row that decodes a token is better off with one matmul."""


class Slots(NamedTuple):
    """How many tokens a row has room for."""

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
    """Each is [layers, rows, slots, KV heads, head_dim]."""

    def widened(self, old: Slots, new: Slots) -> "KVCache":
        """Gives a copy with more room. The ring may grow only if it has never wrapped."""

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
    """The token's RoPE position, modulo 2³²."""
    sink: jax.Array
    """How many of the row's first tokens form its sink."""
    anchor: jax.Array
    """The [rows, 3] RoPE position of token S + W − 1, from which all later tokens see the sink."""

    @classmethod
    def at(cls, lengths: ArrayLike, clocks: ArrayLike, sinks: ArrayLike, anchors: ArrayLike, slots: Slots) -> Self:
        length, clock, sink, anchor = (np.array(x, np.int64) for x in (lengths, clocks, sinks, anchors))
        position = length - np.maximum(0, (length - sink) // slots.ring - 1) * slots.ring
        signed, wrapping = np.int32, np.uint32
        return cls._make(
            (position.astype(signed), clock.astype(wrapping), sink.astype(signed), anchor.astype(wrapping))
        )

    def after(self, counts: jax.Array) -> "Cursor":
        """Moves on by this many tokens of text."""
        return self._replace(position=self.position + counts, clock=self.clock + counts.astype(jnp.uint32))


class _Partial(NamedTuple):
    """Attention over some of the keys: `weighted / total`, both scaled by `exp(−peak)`."""

    weighted: jax.Array
    peak: jax.Array
    total: jax.Array
    """All are [rows, KV heads, queries × group, ...]."""

    def merged(self, other: "_Partial") -> "_Partial":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _Partial(a * self.weighted + b * other.weighted, peak, a * self.total + b * other.total)


def _grouped(x: jax.Array, num_kv_heads: int) -> jax.Array:
    """Regroups [rows, length, heads, head_dim], so that the heads that share a KV head share one matmul."""
    rows, length, _, size = x.shape
    return x.reshape(rows, length, num_kv_heads, -1, size).swapaxes(1, 2).reshape(rows, num_kv_heads, -1, size)


def _plain(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> _Partial:
    scores = contract("bhqd,bkhd->bhqk", _grouped(q, k.shape[2]), k) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.repeat(visible, q.shape[2] // k.shape[2], axis=1)[:, None], scores, MASKED)
    peak = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    weighted = contract("bhqk,bkhd->bhqd", weights.astype(v.dtype), v)
    return _Partial(weighted, peak, weights.sum(axis=-1, keepdims=True))


def cudnn_attention(*arrays: Any, **options: Any) -> Any:
    """`jax.nn`'s wrapper rounds the log-sum-exp to bf16. With large logits that would misweigh the sink."""
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    return dot_product_attention(*arrays, **options)


def _fused(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> _Partial:
    out, log_total = cudnn_attention(q, k, v, mask=visible[:, None], scale=q.shape[-1] ** -0.5, return_residual=True)
    sees_any = visible.any(axis=-1)[..., None, None]
    out = jnp.where(sees_any, out.astype(jnp.float32), 0)
    peak = jnp.where(sees_any, log_total.swapaxes(1, 2)[..., None], MASKED)
    out, peak = (_grouped(x, k.shape[2]) for x in (out, peak))
    return _Partial(out, peak, jnp.ones_like(peak))


def attend_with_cache(
    spec: DecoderSpec,
    slots: Slots,
    kernel: Kernel,
    cursor: Cursor,
    rope_positions: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array,
    wanted: jax.Array | None,
    layer: jax.Array,
    cache: KVCache,
) -> tuple[jax.Array, KVCache]:
    """This is the decoder's `attend` for new tokens. Each row holds one segment, and then padding."""
    start, _, sink, anchor = (x[:, None] for x in cursor)
    offsets = jnp.arange(k.shape[1])
    position = start + offsets
    slot = jnp.where(position < sink, position, slots.sink + (position - sink) % slots.ring)
    slot = jnp.where(segments > 0, slot, slots.sink + slots.ring + offsets)  # Padding lands outside, and is dropped.
    at = layer, jnp.arange(len(k))[:, None], slot
    cache = KVCache._make(
        old.at[at].set(new.astype(old.dtype), mode="drop", unique_indices=True)
        for old, new in zip(cache, (k, v), strict=True)
    )

    if wanted is not None:
        q, rope_positions, position = select(q, wanted), select(rope_positions, wanted), start + wanted
    written = start + (segments > 0).sum(axis=1, keepdims=True) - sink

    def in_window(slot: jax.Array) -> jax.Array:
        held = (written - 1 - (written - 1 - slot) % slots.ring)[:, None]
        distance = (position - sink)[..., None] - held
        return (held >= 0) & (distance >= 0) & (distance < slots.window)

    def in_sink(slot: jax.Array) -> jax.Array:
        return slot <= jnp.minimum(position, sink - 1)[..., None]

    ring = range(slots.sink, slots.sink + slots.ring)
    found = _attend_over(ring, written.max(), in_window, q.astype(v.dtype), layer, cache, kernel)
    if slots.sink:
        # For the sink, each query is turned back to where it was when the window first filled.
        is_past = (position >= sink + slots.window)[..., None]
        turned = Rope.at(spec, jnp.where(is_past, anchor - rope_positions, 0))(q).astype(v.dtype)
        found = found.merged(_attend_over(range(slots.sink), sink.max(), in_sink, turned, layer, cache, kernel))
    out = (found.weighted / found.total).astype(v.dtype)
    return out.reshape(len(q), k.shape[2], q.shape[1], -1).swapaxes(1, 2).reshape(q.shape), cache


def _attend_over(
    region: range,
    filled: jax.Array,
    visible: Callable[[jax.Array], jax.Array],
    q: jax.Array,
    layer: jax.Array,
    cache: KVCache,
    kernel: Kernel,
) -> _Partial:
    """Attends over one region of slots, of which the first `filled` are in use."""
    count = len(region)
    block = min(count, _CPU_BLOCK) if kernel == "blocked" else count
    rows, length = q.shape[:2]
    fills_card = min(rows * length, count // 2) >= _FEWEST_FUSED_QUERIES and length >= _SHORTEST_FUSED_ROW
    attend = _fused if kernel == "cudnn" and fills_card else _plain

    def one_block(number: jax.Array | int) -> _Partial:
        start = jnp.minimum(number * block, count - block)  # The last block overlaps the one before it.
        corner, size = (layer, 0, region.start + start, 0, 0), (1, rows, block, *cache.keys.shape[3:])
        k, v = (jax.lax.dynamic_slice(x, corner, size)[0] for x in cache)
        slot = start + jnp.arange(block)
        return attend(q, k, v, visible(slot) & (slot >= number * block))

    if block == count:
        return one_block(0)
    # A block's scores stay in a CPU's cache, and empty blocks cost nothing. A GPU would wait for its host at each
    # turn of such a loop.
    empty = _Partial._make(jnp.full(x.shape, 0, x.dtype) for x in jax.eval_shape(one_block, 0))
    blocks = -(-jnp.clip(filled, 1, count) // block)
    nothing_seen = empty._replace(peak=empty.peak + MASKED)
    return jax.lax.fori_loop(0, blocks, lambda number, found: found.merged(one_block(number)), nothing_seen)
