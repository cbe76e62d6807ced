"""Run with `pytest -m gpu`. Without a GPU these are skipped. The benchmark's precision stage checks whole runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxstream.model import kv_cache
from jaxstream.model.attention import attention, choose_kernel
from tests.closeness import attention_errors

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and `-m gpu`")


@pytest.fixture
def cudnn():
    if choose_kernel(jax.devices()[0], jnp.bfloat16) != "cudnn":
        pytest.skip("needs a GPU with bf16")


CUDNN = functools.partial(attention, kernel="cudnn")


@pytest.mark.parametrize("length", [96, 1152])
def test_cudnn_in_the_decoder(cudnn, length):
    errors = attention_errors(CUDNN, (2, length, 28, 128), (2, length, 4, 128), causal=True, dtype=jnp.bfloat16)
    assert max(errors) < 2e-2


@pytest.mark.parametrize("queries", [729, 169])
def test_cudnn_in_the_tower(cudnn, queries):
    shapes = (2, queries, 16, 72), (2, 729, 16, 72)
    assert max(attention_errors(CUDNN, *shapes, causal=False, dtype=jnp.bfloat16, gradients=False)) < 2e-2


@pytest.mark.parametrize(("patches", "head_dim"), [(240, 72), (240, 80), (64, 80), (16, 80), (4, 80)])
def test_cudnn_in_the_frames_and_the_windows_of_the_qwen_towers(cudnn, patches, head_dim):
    shape = (8, patches, 16, head_dim)
    assert max(attention_errors(CUDNN, shape, shape, causal=False, dtype=jnp.bfloat16, gradients=False)) < 2e-2


@pytest.mark.parametrize(("rows", "length", "offset"), [(1, 256, 0), (1, 256, 5), (8, 56, 0)])
def test_cudnn_over_the_cache_agrees_with_plain_attention_at_large_logits(cudnn, rows, length, offset):
    keys = jax.random.split(jax.random.key(0), 3)
    shapes = (rows, length, 28, 128), (rows, 512, 4, 128), (rows, 512, 4, 128)
    q, k, v = (jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True))
    visible = jnp.arange(512) <= 2 * jnp.arange(length)[:, None] + jnp.arange(rows)[:, None, None]
    fused, plain = (kernel(q + offset, k + offset, v, visible) for kernel in (kv_cache._fused, kv_cache._plain))
    assert jnp.abs(fused.weighted - plain.weighted / plain.total).max() < 5e-2
    assert jnp.abs(fused.peak - plain.peak - jnp.log(plain.total)).max() < 1e-2


@pytest.mark.parametrize(
    ("queries", "keys", "causal"),
    [((1, 3200, 28, 128), (1, 3200, 4, 128), True), ((2, 169, 16, 72), (2, 729, 16, 72), False)],
)
def test_attention_in_float32(queries, keys, causal):
    with jax.default_matmul_precision("highest"):
        errors = attention_errors(functools.partial(attention, kernel="batched"), queries, keys, causal=causal)
    assert max(errors) < 1e-4
