"""LoRA as PEFT computes it: `W x + (alpha / rank) · B A dropout(x)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxstream.config import Lora, Projection
from jaxstream.model.attention import SAVED
from jaxstream.model.layers import Linear, Shape, matmul, parameter
from jaxstream.model.rounding import dithered

PROJECTIONS: tuple[str, ...] = get_args(Projection)


def _scramble(x: jax.Array) -> jax.Array:
    """This is a bijection of uint32 in which each input bit flips each output bit half the time."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(multiplier)
    return x ^ (x >> 16)


class Dropout(NamedTuple):
    """All that decides which values are dropped, so that neither padding nor sharding can change it."""

    seeds: jax.Array
    """These are [rows, projections, 2] random words for one layer."""
    positions: jax.Array
    """This is [rows or 1, length], each token's place in its row."""

    def mask(self, projection: int, width: int, rate: float) -> jax.Array:
        """Gives [rows × length, width], true where a value is kept. Hashing takes a fraction of threefry's work."""
        position, column = self.positions[..., None].astype(jnp.uint32), jnp.arange(width, dtype=jnp.uint32)
        first, second = self.seeds[:, projection, 0, None, None], self.seeds[:, projection, 1, None, None]
        bits = _scramble(_scramble(position + first) ^ _scramble(column + second))
        return bits.reshape(-1, width) >= jnp.uint32(int(rate * 2**32))


class LoraLinear(Linear):
    def __init__(self, name: str, inputs: int, outputs: int, *, bias: bool, lora: Lora | None, stack: Shape) -> None:
        super().__init__(inputs, outputs, bias=bias, stack=stack)
        self.number = PROJECTIONS.index(name)
        self.lora = lora = lora if lora and name in lora.targets else None
        if lora:
            self.lora_A = parameter(*stack, lora.rank, inputs)
            self.lora_B = parameter(*stack, outputs, lora.rank)

    def lora_input(self, x: jax.Array, dropout: Dropout | None) -> tuple[jax.Array, float]:
        """Gives `x` after dropout, and the scale of LoRA's output, which makes up for what was dropped."""
        if self.lora and dropout and (rate := self.lora.dropout):
            return jnp.where(dropout.mask(self.number, x.shape[1], rate), x, 0), self.lora.scale / (1 - rate)
        return x, self.lora.scale if self.lora else 0

    def add_lora(self, y: jax.Array, x: jax.Array, scale: float) -> jax.Array:
        if self.lora is None:
            return y
        low_rank = checkpoint_name(matmul(x, self.lora_A[...]), SAVED)
        return y + matmul(low_rank, self.lora_B[...] * scale)


def project(x: jax.Array, linears: Sequence[LoraLinear], dropout: Dropout | None) -> list[jax.Array]:
    """Applies each of `linears` to the same [tokens, inputs].

    The order matters to a GPU's compiler. Like this, one kernel makes all the masked copies of `x`, and in the
    backward pass the base matmuls add to the gradient of `x` as they write their results.
    """
    inputs = [linear.lora_input(x, dropout) for linear in linears]
    outputs = [linear(x) for linear in linears]
    return [linear.add_lora(y, *own) for linear, y, own in zip(linears, outputs, inputs, strict=True)]


def merge(weight: Any, a: Any, b: Any, scale: float, dtype: DTypeLike) -> Any:
    """Merges float32 LoRA matrices into a weight, which is rounded once. It takes NumPy's arrays or JAX's."""
    with jax.default_matmul_precision("highest"):
        total = b @ a
    total *= scale
    total += weight
    return dithered(total, dtype)
