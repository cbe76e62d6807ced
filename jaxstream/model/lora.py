"""LoRA as PEFT computes it: `W x + (alpha / rank) · B A dropout(x)`."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxstream.config import Lora
from jaxstream.model.attention import SAVED
from jaxstream.model.layers import Linear, Shape, parameter, product


def _scramble(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which each input bit flips each output bit half the time."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(multiplier)
    return x ^ (x >> 16)


def dropout_mask(seeds: jax.Array, length: int, width: int, rate: float) -> jax.Array:
    """[rows, length, width], true where a value is kept, from two random words for each row.

    A value's fate depends on its row's words and its position alone, so padding and sharding cannot
    change it. Hashing the position takes a fraction of the work of drawing threefry bits for it.
    """
    position = jnp.arange(length, dtype=jnp.uint32)[:, None]
    column = jnp.arange(width, dtype=jnp.uint32)
    first, second = seeds[:, 0, None, None], seeds[:, 1, None, None]
    bits = _scramble(_scramble(position + first) ^ _scramble(column + second))
    return bits >= jnp.uint32(int(rate * 2**32))


class LoraLinear(Linear):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, lora: Lora | None, stack: Shape) -> None:
        super().__init__(inputs, outputs, bias=bias, stack=stack)
        self.lora = lora
        if lora:
            self.lora_A = parameter(*stack, lora.rank, inputs)
            self.lora_B = parameter(*stack, outputs, lora.rank)

    def __call__(self, x: jax.Array, seeds: jax.Array | None = None) -> jax.Array:
        """`x` is [rows, length, inputs]. Without `seeds` there is no dropout."""
        y = super().__call__(x)
        if self.lora is None:
            return y
        scale = self.lora.alpha / self.lora.rank
        if seeds is not None and self.lora.dropout:
            x = jnp.where(dropout_mask(seeds, x.shape[1], x.shape[2], self.lora.dropout), x, 0)
            scale /= 1 - self.lora.dropout
        low_rank = checkpoint_name(product(x, self.lora_A[...]), SAVED)
        return y + product(low_rank, self.lora_B[...] * scale)
