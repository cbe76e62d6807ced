"""The operations that an example needs, by arithmetic, and the rate that the devices could reach."""

import time
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.hardware import card_of
from jaxstream.model.decoder import QKV, projection_sizes
from jaxstream.model.spec import ModelSpec


def tower_flops(spec: ModelSpec) -> float:
    """For one frame. The last layer works only for the positions that pooling reads."""
    if spec.tower is None:
        return 0
    tower, patches = spec.tower, spec.tower.grid**2
    for_each_key = 4 * tower.hidden_size**2
    for_each_query = 4 * tower.hidden_size * (tower.hidden_size + tower.intermediate_size + patches)
    queries = (tower.num_layers - 1) * patches + spec.feature_shape[0]
    return (
        patches * (6 * tower.patch_size**2 * tower.hidden_size + tower.num_layers * for_each_key)
        + queries * for_each_query
    )


def step_flops(spec: ModelSpec, train: Collection[str], sizes: np.ndarray) -> np.ndarray:
    """Forward and backward, for rows of (tokens, frames, learned tokens), with nothing computed twice.

    After its attention, the last layer is needed only at each frame's last token and at the learned tokens.
    """
    tokens, frames, learned = sizes.astype(float).T
    decoder, projections = spec.decoder, 0.0
    for name, (inputs, outputs) in projection_sizes(decoder).items():
        rank = spec.lora.rank if spec.lora and name in spec.lora.targets else 0
        each = (6 if "decoder" in train else 4) * inputs * outputs + 6 * rank * (inputs + outputs)
        projections += each * ((decoder.num_layers - 1) * tokens + (tokens if name in QKV else frames + learned))
    # Half of the score matrix, in two products forward and five back, as fused kernels compute it.
    attention = 7 * tokens * decoder.num_heads * decoder.head_dim
    positions, width = spec.feature_shape
    projector = 4 * positions * width * decoder.hidden_size + 6 * spec.tokens_per_frame * decoder.hidden_size**2
    logits = (6 if "lm_head" in train else 4) * decoder.hidden_size * decoder.vocab_size
    return projections + decoder.num_layers * tokens * attention + frames * projector + learned * logits


def peak_flops(dtype: Any) -> float:
    """Operations a second over all devices: the published peak, or else that of one large product here."""
    device = jax.local_devices()[0]
    if card := card_of(device.device_kind):
        return card.peak * jax.device_count()
    side = 1536 if device.platform == "cpu" else 8192
    x = jax.device_put(np.ones((side, side), dtype), device)
    multiply, times = jax.jit(jnp.matmul), []
    for _ in range(4):
        began = time.perf_counter()
        multiply(x, x).block_until_ready()
        times.append(time.perf_counter() - began)
    sharing_cores = jax.local_device_count() if device.platform == "cpu" else 1
    return 2 * side**3 / min(times) * jax.device_count() / sharing_cores
