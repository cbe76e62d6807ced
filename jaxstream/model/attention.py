"""One attention function over three kernels, none of which holds a length × length matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

Kernel = Literal["cudnn", "splash", "blocked"]

SAVED = "saved"
"""Marks an activation that would take a matrix product to compute again."""

MASKED = -1e30
contract = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

_SCORES_PER_BLOCK = 2**19  # 2 MB of float32 for each key head, which stays in a CPU's cache


def choose_kernel(device: Any, dtype: DTypeLike) -> Kernel:
    if device.platform == "tpu":
        return "splash"
    has_cudnn = device.platform == "gpu" and float(getattr(device, "compute_capability", "9.0")) >= 8
    return "cudnn" if has_cudnn and dtype == jnp.bfloat16 else "blocked"


def keep_products() -> Callable[..., bool]:
    """The `jax.checkpoint` policy under which only elementwise work is done twice."""
    policies = jax.checkpoint_policies
    # cuDNN's log-sum-exp is out of reach of `checkpoint_name`, so its primitive is matched.
    return policies.save_from_both_policies(
        policies.save_only_these_names(SAVED),
        lambda primitive, *_, **__: primitive.name == "dot_product_attention_fwd_wrapper",
    )


def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, kernel: Kernel) -> jax.Array:
    """Queries are [rows, length, heads, size]. Keys and values may have fewer heads.

    Causal rows are padded at their end, where no real token looks, so no mask is taken.
    """
    if kernel == "cudnn":
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")
    q = q * (q.shape[-1] ** -0.5)
    if kernel == "splash":
        return splash(q, k, v, causal=causal)
    return _causal_in_blocks(q, k, v) if causal else _head_by_head(q, k, v)


def _pad_length(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple), (0, 0), (0, 0)))


def splash(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, interpret: bool = False) -> jax.Array:
    """The TPU kernel, for scaled queries."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    queries, keys = q.shape[1], k.shape[1]
    block = 512 if queries > 1024 else 128
    q, k, v = (_pad_length(x, block).swapaxes(1, 2) for x in (q, k, v))
    shape = (q.shape[2], k.shape[2])
    mask = tpu.CausalMask(shape) if causal else tpu.NumpyMask(np.tile(np.arange(shape[1]) < keys, (shape[0], 1)))
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * q.shape[1]),
        block_sizes=tpu.BlockSizes(
            block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
        ),
        residual_checkpoint_name=SAVED,
        interpret=interpret,
    )
    return jax.vmap(kernel)(q, k, v).swapaxes(1, 2)[:, :queries]


def _head_by_head(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Full attention for the tower, one head of one frame at a time so that its scores stay in cache."""

    def one(head: tuple[jax.Array, ...]) -> jax.Array:
        q, k, v = head
        scores = contract("qd,kd->qk", q, k)
        weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        return ((weights.astype(v.dtype) @ v) / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)

    rows, length, heads, size = q.shape
    out = jax.lax.map(one, tuple(x.swapaxes(1, 2).reshape(rows * heads, -1, size) for x in (q, k, v)))
    return out.reshape(rows, heads, length, size).swapaxes(1, 2)


def _causal_in_blocks(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    rows, length, heads, size = q.shape
    key_heads = k.shape[2]
    longest = math.isqrt(_SCORES_PER_BLOCK * key_heads // heads)
    blocks = math.ceil(length / longest)
    block = math.ceil(length / blocks)

    def split(x: jax.Array) -> jax.Array:
        """To [blocks, rows × key heads, block × group, size]: a group's heads share one product."""
        x = _pad_length(x, block * blocks).reshape(rows, blocks, block, key_heads, -1, size)
        return x.transpose(1, 0, 3, 2, 4, 5).reshape(blocks, rows * key_heads, -1, size)

    out = _flash(split(q), split(k), split(v)).reshape(blocks, rows, key_heads, block, -1, size)
    return out.transpose(1, 0, 3, 2, 4, 5).reshape(rows, -1, heads, size)[:, :length]


def _block_scores(q: jax.Array, k: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    block, group = k.shape[2], q.shape[2] // k.shape[2]
    query_position = i * block + jnp.arange(block * group)[:, None] // group
    visible = query_position >= j * block + jnp.arange(block)
    return jnp.where(visible, contract("bqd,bkd->bqk", q[i], k[j]), MASKED)


def _flash_forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Online softmax over the blocks on and below the diagonal."""

    def visit(carry: tuple[jax.Array, ...], pair: Any) -> tuple[Any, None]:
        (out, peak, total), (i, j) = carry, pair
        scores = _block_scores(q, k, i, j)
        new_peak = jnp.maximum(peak[i], scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak[i] - new_peak)
        out = out.at[i].set(out[i] * decay + contract("bqk,bkd->bqd", weights.astype(v.dtype), v[j]))
        total = total.at[i].set(total[i] * decay + weights.sum(axis=-1, keepdims=True))
        return (out, peak.at[i].set(new_peak), total), None

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = (jnp.zeros(q.shape, jnp.float32), column + MASKED, column)
    (out, peak, total), _ = jax.lax.scan(visit, start, np.tril_indices(len(q)))
    out, log_total = checkpoint_name(((out / total).astype(q.dtype), peak + jnp.log(total)), SAVED)
    return out, (q, k, v, out, log_total)


def _flash_backward(saved: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, out, log_total = saved
    baseline = jnp.sum(g.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def visit(carry: tuple[jax.Array, ...], pair: Any) -> tuple[Any, None]:
        (dq, dk, dv), (i, j) = carry, pair
        weights = jnp.exp(_block_scores(q, k, i, j) - log_total[i])
        dscores = (weights * (contract("bqd,bkd->bqk", g[i], v[j]) - baseline[i])).astype(q.dtype)
        dq = dq.at[i].set(dq[i] + contract("bqk,bkd->bqd", dscores, k[j]))
        dk = dk.at[j].set(dk[j] + contract("bqk,bqd->bkd", dscores, q[i]))
        dv = dv.at[j].set(dv[j] + contract("bqk,bqd->bkd", weights.astype(q.dtype), g[i]))
        return (dq, dk, dv), None

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
    gradients, _ = jax.lax.scan(visit, start, np.tril_indices(len(q)))
    return tuple(x.astype(q.dtype) for x in gradients)


@jax.custom_vjp
def _flash(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _flash_forward(q, k, v)[0]


_flash.defvjp(_flash_forward, _flash_backward)
