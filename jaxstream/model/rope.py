"""Rotary position embeddings (RoPE), for training and for the KV cache alike."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstream.model.spec import DecoderSpec

_UNIT = 2 * np.pi / 2**32


class Rope(NamedTuple):
    """The rotation for each token. Angles are counted in 2⁻³² turns, so integer overflow wraps them exactly.

    Float32 angles drift as positions grow. These are as exact after a year of streaming as at the start, so a key is
    rotated once, as it is stored, and never again.
    """

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, spec: DecoderSpec, positions: jax.Array) -> Self:
        """Gives the rotations for [rows, length] positions, which count modulo 2³²."""
        frequencies = spec.rope_theta ** -(np.arange(0, spec.head_dim, 2) / spec.head_dim)
        phases = positions.astype(jnp.uint32)[..., None, None] * np.round(frequencies / _UNIT).astype(np.uint32)
        angles = jax.lax.bitcast_convert_type(phases, jnp.int32).astype(jnp.float32) * np.float32(_UNIT)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates [rows, length, heads, head_dim]. The result is float32, so that a second rotation loses nothing."""
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1)
