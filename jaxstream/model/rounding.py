"""Rounds float32 weights to 16 bits without erasing a small update.

A base's weights are bf16 numbers, and most entries of a LoRA update are under half of the gap between two of those.
Rounding their sum to the nearest number would give the base back.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_GOLDEN_RATIO = np.uint32(0x9E3779B1)


def dithered(x: Any, dtype: DTypeLike) -> Any:
    """Rounds each value up or down, with the odds that keep its mean. It takes NumPy's arrays or JAX's.

    The draw is a hash of the value, so the result is the same in any shard. A value that `dtype` holds is not changed.
    """
    dropped = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    if x.dtype != np.float32 or dropped <= 0:
        return x.astype(dtype, copy=False)
    bits = x.view(np.uint32)
    noisy = bits * _GOLDEN_RATIO
    noisy >>= 32 - dropped
    noisy += bits
    noisy &= np.uint32(2**32 - 2**dropped)
    return noisy.view(np.float32).astype(dtype)
