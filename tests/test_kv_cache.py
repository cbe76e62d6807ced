"""The cache against a plain statement of its rule, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream.model import kv_cache as cache_module
from jaxstream.model.kv_cache import Cursor, KVCache, Slots, attend_with_cache
from jaxstream.model.rope import Rope
from jaxstream.model.spec import DecoderSpec

SPEC = DecoderSpec(
    vocab_size=1, hidden_size=1, intermediate_size=1, num_heads=4, num_kv_heads=2, head_dim=8, num_layers=1
)


def turned(x, positions):
    size = x.shape[-1]
    angles = np.multiply.outer(positions, 1e6 ** -(np.arange(0, size, 2) / size))[..., None, :]
    z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
    return np.concatenate([z.real, z.imag], axis=-1)


def plain_attention(q, k, v, sink, window):
    """All are [length, heads, size]."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).astype(float) for x in (k, v))
    out = np.zeros(q.shape)
    for i in range(len(q)):
        seen = np.r_[0 : min(sink, i + 1), max(sink, i + 1 - window) : i + 1].astype(int)
        distance = np.where(seen < sink, min(i, sink + window - 1), i) - seen
        scores = np.einsum("hd,khd->hk", q[i], turned(k[seen], -distance)) / np.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        out[i] = np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), v[seen])
    return out


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(slots, kernel, cursor, counts, q, k, v, cache):
    offsets = jnp.arange(q.shape[1], dtype=jnp.uint32)
    positions, segments = (cursor.clock[:, None] + offsets)[..., None], offsets < counts[:, None]
    q, k = map(Rope.at(SPEC, positions), (q, k))
    return attend_with_cache(SPEC, slots, kernel, cursor, positions, q, k, v, segments, None, jnp.int32(0), cache)


def check(slots, sinks, length, kernel="blocked", skipped=0):
    """Rows read chunks of random sizes, and keep a random part. The rest of each chunk is noise."""
    random, rows = np.random.default_rng(0), len(sinks)
    streams = [random.normal(size=(rows, length, heads, 8)).astype(np.float32) for heads in (4, 2, 2)]
    cache = KVCache(*random.normal(size=(2, *slots.shape(SPEC, rows))).astype(np.float32))
    found, done = np.zeros(streams[0].shape), np.zeros(rows, int)
    while done.min() < length:
        counts = random.integers(0, slots.spare + 1, rows)
        kept = np.minimum(random.integers(counts // 2, counts + 1), length - done)
        if skipped:
            kept = counts = np.minimum(counts, np.where(done < sinks, sinks - done, length - done))
        chunks = [random.normal(size=(rows, slots.spare, *x.shape[2:])).astype(np.float32) for x in streams]
        for row in range(rows):
            for chunk, stream in zip(chunks, streams, strict=True):
                chunk[row, : kept[row]] = stream[row, done[row] : done[row] + kept[row]]
        lengths = done + skipped * (done >= sinks)
        cursor = Cursor.at(lengths, lengths, sinks, [[sink + slots.window - 1] * 3 for sink in sinks], slots)
        out, cache = attend(slots, kernel, cursor, counts.astype(np.int32), *chunks, cache)
        for row in range(rows):
            found[row, done[row] : done[row] + kept[row]] = np.asarray(out)[row, : kept[row]]
        done += kept
    for row, sink in enumerate(sinks):
        wanted = plain_attention(*(x[row] for x in streams), sink, slots.window)
        full = sink + slots.window if skipped else 0
        np.testing.assert_allclose(found[row, full:], wanted[full:], atol=1e-5)


@pytest.mark.parametrize("chunk", [1, 5, 16, 50])
def test_any_chunks_and_rollbacks_follow_the_rule_after_many_wraps(chunk):
    check(Slots(sink=8, window=16, spare=chunk), sinks=[8, 3, 0], length=400)


@pytest.mark.parametrize("kernel", ["blocked", "batched"])
def test_a_ring_of_several_blocks(kernel):
    check(Slots(sink=320, window=530, spare=70), sinks=[300, 5], length=1800, kernel=kernel)


def test_errors_do_not_build_up_as_positions_pass_two_to_the_32():
    check(Slots(sink=8, window=16, spare=5), sinks=np.array([6]), length=200, skipped=2**32 - 100)


def test_fused_attention_is_merged_with_the_sink_by_its_log_sum(monkeypatch):
    calls = []

    def portable(q, k, v, mask, scale, return_residual):
        """As cuDNN gives it: the log-sum is [rows, heads, queries], and a query that sees no key has no result."""
        calls.append(scale)
        out, log_total = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, return_residual=True)
        return jax.numpy.where(mask.any(axis=-1).swapaxes(1, 2)[..., None], out, np.nan), log_total.swapaxes(1, 2)

    monkeypatch.setattr(cache_module, "cudnn_attention", portable)
    check(Slots(sink=8, window=160, spare=128), sinks=[8, 3], length=700, kernel="cudnn")
    assert len(calls) == 1
