"""A model's weights as inference wants them: LoRA merged in, and matmuls that share an input joined."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.model.decoder import FUSED
from jaxstream.model.layers import Weights
from jaxstream.model.network import LAYERS, described
from jaxstream.weights.source import Source, place


def read_weights(source: Source, names: Iterable[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """The named weights as training has them, but on one device and with arrays of their own for each layer."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    return source.load(
        {name: described(name, source.tensors[name].shape, dtype, sharding, unrolled=True) for name in names}
    )


def read_fused_layers(source: Source, names: Iterable[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """The decoder's layers for `Model(spec, fused=True)`. Only one layer at a time is on the device twice."""
    sharding, lora = jax.sharding.SingleDeviceSharding(device), source.spec.lora
    stacks = {name.removeprefix(LAYERS): source.tensors[name] for name in names}
    layers = []
    for index in range(source.spec.decoder.layers):
        stored = {
            name: place(stack.layer(index), jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, sharding=sharding))
            for name, stack in stacks.items()
        }
        layers.append(jax.block_until_ready(_fuse(stored, lora.scale if lora else 0, dtype)))
    return {LAYERS + name: tuple(layer[name] for layer in layers) for name in layers[0]}


@functools.partial(jax.jit, static_argnums=2)
def _fuse(layer: Weights, lora_scale: float, dtype: np.dtype) -> Weights:
    """LoRA is merged in float32, so each weight is rounded once."""
    weights = dict(layer)
    for module in [name.removesuffix(".lora_A") for name in layer if name.endswith(".lora_A")]:
        b, a = (weights.pop(f"{module}.lora_{part}").astype(jnp.float32) for part in "BA")
        weights[f"{module}.weight"] += lora_scale * jnp.matmul(b, a, precision="highest")
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    for parts, whole in FUSED.items():
        for kind in [kind for kind in ("weight", "bias") if f"{parts[0]}.{kind}" in weights]:
            weights[f"{whole}.{kind}"] = jnp.concatenate([weights.pop(f"{part}.{kind}") for part in parts])
    return weights
