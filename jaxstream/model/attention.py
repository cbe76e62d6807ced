"""One attention function over four kernels, none of which holds a long row's length × length matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxstream.hardware import has_bfloat16

Kernel = Literal["cudnn", "splash", "batched", "blocked"]
"""The first two are fused kernels for GPUs and TPUs. The others are plain matmuls, sized for a GPU or a CPU."""

SAVED = "saved"
"""This name marks an activation that remat keeps, because it would take a matmul to compute again."""

MASKED = -1e30
contract = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

# Each KV head gets 2 MB of float32, which stays in a CPU's cache, or 64 MB, which takes a GPU longer than a launch.
_SCORES_PER_BLOCK = {"blocked": 2**19, "batched": 2**24}
_SPLASH_BLOCK = {True: 512, False: 1024}
"""The longest block is shorter for causal attention, because a block on the diagonal is half wasted."""
_MOST_DQ_COPIES = 16


def platform_kernel(platform: str, in_bfloat16: bool) -> Kernel:
    if platform == "gpu":
        return "cudnn" if in_bfloat16 else "batched"
    return "splash" if platform == "tpu" else "blocked"


def choose_kernel(device: Any, dtype: DTypeLike) -> Kernel:
    # Dtypes are compared by name, since NumPy swallows a Ctrl-C that comes while it compares one with `jnp.bfloat16`.
    return platform_kernel(device.platform, np.dtype(dtype).name == "bfloat16" and has_bfloat16(device))


def backward_workspace(kernel: Kernel, length: int, query_bytes: float, num_kv_heads: float) -> float:
    """Counts the bytes that causal attention's backward pass holds beside its inputs and gradients, for one row."""
    if kernel == "splash":
        copies = math.ceil(length / _splash_block(length, causal=True))
        return copies * query_bytes * (copies <= _MOST_DQ_COPIES)
    # The plain kernels hold scores, weights and the gradients of both, in float32.
    return 0 if kernel == "cudnn" else 16 * num_kv_heads * min(_SCORES_PER_BLOCK[kernel], 8 * length**2)


def save_matmuls() -> Callable[..., bool]:
    """Gives the remat policy under which only elementwise work is done twice."""
    policies = jax.checkpoint_policies
    # cuDNN's log-sum-exp is out of reach of `checkpoint_name`, so its primitive is matched.
    return policies.save_from_both_policies(
        policies.save_only_these_names(SAVED),
        lambda primitive, *_, **__: primitive.name == "dot_product_attention_fwd_wrapper",
    )


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None = None, *, causal: bool, kernel: Kernel
) -> jax.Array:
    """Queries are [rows, length, heads, head_dim]. Keys and values may have fewer heads.

    In causal attention, a token sees only those with its own number in the [rows, length] `segments`. Padding at the
    end of a row needs no segment of its own, since no real token looks there.
    """
    if kernel == "cudnn":
        mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, implementation="cudnn")
    q = q * (q.shape[-1] ** -0.5)
    if kernel == "splash":
        return splash(q, k, v, segments, causal=causal)
    if causal:
        return _causal_in_blocks(q, k, v, segments, _SCORES_PER_BLOCK[kernel])
    return _full(q, k, v, head_by_head=kernel == "blocked")


def _pad_length(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))


def _splash_block(length: int, *, causal: bool) -> int:
    """Gives the multiple of 128 that covers `length` in the fewest blocks, since each costs a step of the grid."""
    return 128 * math.ceil(length / math.ceil(length / _SPLASH_BLOCK[causal]) / 128)


def splash(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None = None,
    *,
    causal: bool,
    interpret: bool = False,
) -> jax.Array:
    """Runs the TPU kernel, which takes queries that are already scaled."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    queries, keys = q.shape[1], k.shape[1]
    block_q, block_kv = _splash_block(queries, causal=causal), _splash_block(keys, causal=causal)
    q, k, v = (_pad_length(x, block).swapaxes(1, 2) for x, block in ((q, block_q), (k, block_kv), (v, block_kv)))
    shape = (q.shape[2], k.shape[2])
    # The fused backward kernel writes a copy of dq for each block of keys, which is quadratic in the length.
    fused = shape[1] // block_kv <= _MOST_DQ_COPIES
    blocks: dict[str, Any] = {
        f"block_{side}{stage}": block
        for side, block in (("q", block_q), ("kv", block_kv))
        for stage in (("", "_dkv") if fused else ("", "_dkv", "_dq"))
    }
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([tpu.CausalMask(shape) if causal else tpu.FullMask(shape)] * q.shape[1]),
        block_sizes=tpu.BlockSizes(**blocks, use_fused_bwd_kernel=fused),
        residual_checkpoint_name=SAVED,
        interpret=interpret,
    )
    if segments is not None:
        own = tpu.SegmentIds(q=_pad_length(segments, block_q), kv=_pad_length(segments, block_kv))
        return jax.vmap(kernel)(q, k, v, own).swapaxes(1, 2)[:, :queries]
    is_padding = (jnp.arange(shape[1]) >= keys).astype(jnp.int32)
    padding = None if causal else tpu.SegmentIds(q=jnp.zeros(shape[0], jnp.int32), kv=is_padding)
    return jax.vmap(functools.partial(kernel, segment_ids=padding))(q, k, v).swapaxes(1, 2)[:, :queries]


def _full(q: jax.Array, k: jax.Array, v: jax.Array, *, head_by_head: bool) -> jax.Array:
    """This is the tower's attention. A CPU takes one head of one frame at a time, so that its scores stay in cache."""

    def one(head: tuple[jax.Array, ...]) -> jax.Array:
        q, k, v = head
        scores = contract("qd,kd->qk", q, k)
        weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        return ((weights.astype(v.dtype) @ v) / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)

    rows, length, heads, size = q.shape
    by_head = tuple(x.swapaxes(1, 2).reshape(rows * heads, -1, size) for x in (q, k, v))
    if head_by_head:  # A few heads in each turn let one's matmuls overlap another's softmax.
        _, out = jax.lax.scan(lambda _, head: (None, one(head)), None, by_head, unroll=4)
    else:
        out = jax.vmap(one)(by_head)
    return out.reshape(rows, heads, length, size).swapaxes(1, 2)


def _causal_in_blocks(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, scores_per_block: int
) -> jax.Array:
    rows, length, heads, size = q.shape
    num_kv_heads = k.shape[2]
    longest = math.isqrt(scores_per_block * num_kv_heads // heads)
    blocks = math.ceil(length / longest)
    block = math.ceil(length / blocks)

    def split(x: jax.Array) -> jax.Array:
        """Gives [blocks, rows × KV heads, block × group, head_dim], so that a group's heads share one matmul."""
        x = _pad_length(x, block * blocks).reshape(rows, blocks, block, num_kv_heads, -1, x.shape[-1])
        return x.transpose(1, 0, 3, 2, 4, 5).reshape(blocks, rows * num_kv_heads, -1, x.shape[-1])

    if segments is not None:
        segments = split(jnp.repeat(segments[..., None, None], num_kv_heads, axis=2))[..., 0]
    out = _flash(split(q), split(k), split(v), segments).reshape(blocks, rows, num_kv_heads, block, -1, size)
    return out.transpose(1, 0, 3, 2, 4, 5).reshape(rows, -1, heads, size)[:, :length]


def _block_scores(q: jax.Array, k: jax.Array, segments: jax.Array | None, i: jax.Array, j: jax.Array) -> jax.Array:
    block, group = k.shape[2], q.shape[2] // k.shape[2]
    query_position = i * block + jnp.arange(block * group)[:, None] // group
    visible = query_position >= j * block + jnp.arange(block)
    if segments is not None:
        visible &= jnp.repeat(segments[i], group, axis=1)[..., None] == segments[j][:, None]
    return jnp.where(visible, contract("bqd,bkd->bqk", q[i], k[j]), MASKED)


def _flash_forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None) -> tuple[jax.Array, tuple]:
    """Computes an online softmax over the blocks on and below the diagonal."""

    def visit(carry: tuple[jax.Array, ...], pair: Any) -> tuple[Any, None]:
        (out, peak, total), (i, j) = carry, pair
        scores = _block_scores(q, k, segments, i, j)
        new_peak = jnp.maximum(peak[i], scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak[i] - new_peak)
        out = out.at[i].set(out[i] * decay + contract("bqk,bkd->bqd", weights.astype(v.dtype), v[j]))
        total = total.at[i].set(total[i] * decay + weights.sum(axis=-1, keepdims=True))
        return (out, peak.at[i].set(new_peak), total), None

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = (jnp.zeros(q.shape, jnp.float32), column + MASKED, column)
    (out, peak, total), _ = jax.lax.scan(visit, start, np.tril_indices(len(q)))
    out, log_total = checkpoint_name(((out / total).astype(q.dtype), peak + jnp.log(total)), SAVED)
    return out, (q, k, v, segments, out, log_total)


def _flash_backward(saved: tuple, g: jax.Array) -> tuple:
    q, k, v, segments, out, log_total = saved
    baseline = jnp.sum(g.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def visit(carry: tuple[jax.Array, ...], pair: Any) -> tuple[Any, None]:
        (dq, dk, dv), (i, j) = carry, pair
        weights = jnp.exp(_block_scores(q, k, segments, i, j) - log_total[i])
        dscores = (weights * (contract("bqd,bkd->bqk", g[i], v[j]) - baseline[i])).astype(q.dtype)
        dq = dq.at[i].set(dq[i] + contract("bqk,bkd->bqd", dscores, k[j]))
        dk = dk.at[j].set(dk[j] + contract("bqk,bqd->bkd", dscores, q[i]))
        dv = dv.at[j].set(dv[j] + contract("bqk,bqd->bkd", weights.astype(q.dtype), g[i]))
        return (dq, dk, dv), None

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
    gradients, _ = jax.lax.scan(visit, start, np.tril_indices(len(q)))
    return *(x.astype(q.dtype) for x in gradients), None


@jax.custom_vjp
def _flash(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None) -> jax.Array:
    return _flash_forward(q, k, v, segments)[0]


_flash.defvjp(_flash_forward, _flash_backward)
