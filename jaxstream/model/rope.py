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
    def of(cls, frequencies: np.ndarray, axes: np.ndarray, positions: jax.Array) -> Self:
        """Gives the rotations for [rows, length, axes] positions, which count modulo 2³².

        Each frequency follows the position on its own axis.
        """
        steps = np.round(frequencies / _UNIT).astype(np.uint32)
        by_axis = [np.where(axes == axis, steps, 0).astype(np.uint32) for axis in range(axes.max() + 1)]
        phases = sum(positions[..., axis, None, None].astype(jnp.uint32) * own for axis, own in enumerate(by_axis))
        angles = jax.lax.bitcast_convert_type(phases, jnp.int32).astype(jnp.float32) * np.float32(_UNIT)
        return cls(jnp.cos(angles), jnp.sin(angles))

    @classmethod
    def at(cls, spec: DecoderSpec, positions: jax.Array) -> Self:
        """Gives the decoder's rotations. Positions have one axis, or under M-RoPE a time, a row and a column."""
        count = spec.head_dim // 2
        index, sections = np.arange(count), np.array(spec.mrope_section or [count])
        if spec.mrope_interleaved:
            axes = np.where(index < 3 * sections[index % 3], index % 3, 0)
        else:
            axes = np.repeat(np.arange(len(sections)), sections)
        return cls.of(spec.rope_theta ** -(index / count), axes, positions)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates [rows, length, heads, head_dim]. The result is float32, so that a second rotation loses nothing."""
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1)
