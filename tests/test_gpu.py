"""Run with `JAX_PLATFORMS=cuda pytest -m gpu`. Everywhere else these are skipped."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

from jaxstream.model import cache
from jaxstream.model.attention import attention, choose_kernel
from jaxstream.train import train
from tests.closeness import attention_errors
from tools.benchmark.workload import Files, Workload, write_data, write_weights

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_cudnn():
    if choose_kernel(jax.devices()[0], jnp.bfloat16) != "cudnn":
        pytest.skip("needs a GPU with cuDNN attention, and JAX_PLATFORMS=cuda")


CUDNN = functools.partial(attention, kernel="cudnn")


@pytest.mark.parametrize("length", [96, 1152])
def test_cudnn_in_the_decoder(length):
    errors = attention_errors(CUDNN, (2, length, 28, 128), (2, length, 4, 128), causal=True, dtype=jnp.bfloat16)
    assert max(errors) < 2e-2


@pytest.mark.parametrize("queries", [729, 169])
def test_cudnn_in_the_tower(queries):
    shapes = (2, queries, 16, 72), (2, 729, 16, 72)
    assert max(attention_errors(CUDNN, *shapes, causal=False, dtype=jnp.bfloat16, gradients=False)) < 2e-2


@pytest.mark.parametrize("offset", [0, 5])
def test_cudnn_over_the_cache_agrees_with_plain_attention_at_large_logits(offset):
    keys = jax.random.split(jax.random.key(0), 3)
    shapes = (1, 256, 28, 128), (1, 512, 4, 128), (1, 512, 4, 128)
    q, k, v = (jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True))
    visible = (jnp.arange(512) <= 2 * jnp.arange(256)[:, None])[None]
    fused, plain = (kernel(q + offset, k + offset, v, visible) for kernel in (cache._fused, cache._plain))
    assert jnp.abs(fused.weighted - plain.weighted / plain.total).max() < 5e-2
    assert jnp.abs(fused.peak - plain.peak - jnp.log(plain.total)).max() < 1e-2


def test_a_bfloat16_step_is_near_a_float32_one(tmp_path):
    sizes = {"frames": 6, "examples_per_step": 2, "warmup_steps": 1, "steps": 1, "workers": 0}
    files, workload = Files(tmp_path), Workload(shape="tiny", codec="h264", fps=2, **sizes)
    write_weights(files, workload, jnp.dtype(jnp.bfloat16))
    write_data(files, workload, 36)

    def first_step(dtype):
        settings = [f"run_dir={tmp_path / dtype}", f"model.dtype={dtype}", "steps=1", "cache.gigabytes=0"]
        run_dir = train(*files.arguments(workload, 36), *settings)
        return json.loads((run_dir / "trainer_state.json").read_text())["log_history"][0]

    try:
        low, high = first_step("bfloat16"), first_step("float32")
    finally:  # asking for float32 sets the precision of the whole process
        jax.config.update("jax_default_matmul_precision", None)
    assert low["loss"] == pytest.approx(high["loss"], rel=2e-2)
    assert low["grad_norm"] == pytest.approx(high["grad_norm"], rel=5e-2)
