"""A small update survives being rounded into a base's 16-bit weights, wherever that happens."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.rounding import dithered
from jaxstream.weights import export
from jaxstream.weights.load import open_model
from jaxstream.weights.tensors import LazyTensor
from tests.test_session import tiny_source


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_it_goes_to_a_neighbour_with_the_right_mean_in_numpy_and_jax(dtype):
    gap = float(jnp.finfo(dtype).eps)
    exact = (np.random.default_rng(0).normal(0, 1, 100_000).astype(dtype)).astype(np.float32)
    np.testing.assert_array_equal(dithered(exact, dtype), exact)
    values = exact * np.random.default_rng(1).uniform(1, 1 + gap / 4, exact.shape).astype(np.float32)
    np.testing.assert_array_equal(values.astype(dtype), exact)
    found = dithered(values, dtype)
    np.testing.assert_array_equal(jax.jit(dithered, static_argnums=1)(values, dtype), found)
    np.testing.assert_allclose(np.float32(found), values, rtol=gap)
    assert np.mean(np.float64(found) / exact - 1) == pytest.approx(gap / 8, rel=0.05)


@pytest.mark.parametrize("route", ["run", "float32", "bfloat16"])
def test_a_model_in_bfloat16_keeps_its_small_lora(route, tmp_path):
    """The weights move along the update by as much as it asks. Rounded to the nearest, they would go under half way."""
    source, module = tiny_source().cast("bfloat16"), "decoder.layers.v_proj"
    weight, a, b = (np.float32(source.tensors[f"{module}.{x}"].read(())) for x in ("weight", "lora_A", "lora_B"))
    b = (b * 1e-3 * weight.std() / (source.spec.lora.scale * b @ a).std()).astype(jnp.bfloat16)
    update = source.spec.lora.scale * np.float32(b) @ a
    source = replace(source, tensors=source.tensors | {f"{module}.lora_B": LazyTensor.of(b)})
    if route != "run":
        export.write(source.cast(route), "hf", tmp_path / "hf", "model")
        source = open_model(tmp_path / "hf")
    model = LoadedModel.load(source, WatchSettings(dtype="bfloat16", window=64, max_reply_tokens=2))
    moved = np.float32(model.weights["decoder.layers.qkv_proj.weight"])[:, -weight.shape[1] :] - weight
    assert np.vdot(moved, update) / np.vdot(update, update) == pytest.approx(1, abs=0.2)
