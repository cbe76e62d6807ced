"""The two sides of MFU: the FLOPs that an example needs, and the rate that the devices could reach."""

import time
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.hardware import card_of
from jaxstream.model.decoder import FUSED
from jaxstream.model.spec import ModelSpec


def step_flops(spec: ModelSpec, train: Collection[str], sizes: np.ndarray) -> np.ndarray:
    """Counts the forward and backward pass, without remat, for rows of (tokens, frames, learned tokens).

    After its attention, the last layer is needed only at each frame's last token and at the learned tokens.
    """
    tokens, frames, learned = sizes.astype(float).T
    decoder, projections = spec.decoder, 0.0
    for name, (inputs, outputs) in decoder.projections.items():
        rank = spec.lora.rank if spec.lora and name in spec.lora.targets else 0
        each = (6 if "decoder" in train else 4) * inputs * outputs + 6 * rank * (inputs + outputs)
        in_last_layer = tokens if name in FUSED["qkv_proj"] else frames + learned
        projections += each * ((decoder.num_layers - 1) * tokens + in_last_layer)
    # Fused kernels compute half of the score matrix, in two matmuls forward and five back.
    attention = 7 * decoder.num_layers * tokens**2 * decoder.num_heads * decoder.head_dim
    logits = (6 if "lm_head" in train else 4) * decoder.hidden_size * decoder.vocab_size
    return projections + attention + frames * spec.costs.projector_flops + learned * logits


def peak_flops(dtype: Any) -> float:
    """Gives the FLOPs a second of all devices: the published peak, or else that of one large matmul here."""
    device = jax.local_devices()[0]
    if card := card_of(device.device_kind):
        return card.peak_flops * jax.device_count()
    side = 1536 if device.platform == "cpu" else 8192
    x = jax.device_put(np.ones((side, side), dtype), device)
    multiply, times = jax.jit(jnp.matmul), []
    for _ in range(4):
        began = time.perf_counter()
        multiply(x, x).block_until_ready()
        times.append(time.perf_counter() - began)
    sharing_cores = jax.local_device_count() if device.platform == "cpu" else 1
    return 2 * side**3 / min(times) * jax.device_count() / sharing_cores
