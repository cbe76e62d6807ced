"""A model's weights as inference wants them: LoRA merged in, and matmuls that share an input joined."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxstream.model.decoder import FUSED
from jaxstream.model.network import LAYERS, described
from jaxstream.weights.source import Source, place


def read_weights(source: Source, names: Iterable[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """The named weights as training has them, but on one device and with arrays of their own for each layer."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    return source.load(
        {name: described(name, source.tensors[name].shape, dtype, sharding, unrolled=True) for name in names}
    )


def read_fused_layers(source: Source, names: Sequence[str], dtype: np.dtype, device: Any) -> dict[str, Any]:
    """The decoder's layers for `Model(spec, fused=True)`.

    Each stack is read to its end before the next, because a checkpoint restores a whole stack for any of its layers.
    """
    sharding, scale = jax.sharding.SingleDeviceSharding(device), source.spec.lora.scale if source.spec.lora else 0

    def read(name: str, dtype: DTypeLike) -> Iterator[jax.Array]:
        stack = source.tensors[name]
        like = jax.ShapeDtypeStruct(stack.shape[1:], dtype, sharding=sharding)
        return (place(stack.layer(index), like) for index in range(stack.shape[0]))

    def merged(name: str) -> list[jax.Array]:
        module, _, kind = name.rpartition(".")
        if kind != "weight" or f"{module}.lora_A" not in names:
            return list(read(name, dtype))
        a, b = (list(read(f"{module}.lora_{part}", np.float32)) for part in "AB")
        layers = zip(read(name, source.tensors[name].dtype), a, b, strict=True)
        return [_merge(*layer, scale, dtype).block_until_ready() for layer in layers]

    weights = {name: merged(name) for name in names if ".lora_" not in name}
    for parts, whole in FUSED.items():
        for kind in [kind for kind in ("weight", "bias") if f"{LAYERS}{parts[0]}.{kind}" in weights]:
            stacks = [weights.pop(f"{LAYERS}{part}.{kind}") for part in parts]
            # A layer's parts are let go as they are joined, so that only one layer is on the device twice.
            weights[f"{LAYERS}{whole}.{kind}"] = [
                jnp.concatenate([stack.pop(0) for stack in stacks]).block_until_ready()
                for _ in range(source.spec.decoder.layers)
            ]
    return {name: tuple(layers) for name, layers in weights.items()}


@functools.partial(jax.jit, static_argnums=4)
def _merge(weight: jax.Array, a: jax.Array, b: jax.Array, scale: float, dtype: np.dtype) -> jax.Array:
    """LoRA is merged in float32, so each weight is rounded once."""
    return (weight + scale * jnp.matmul(b, a, precision="highest")).astype(dtype)
