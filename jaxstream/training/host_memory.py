"""Lets training on a CPU use the same memory for every micro-batch's activations.

XLA allocates them anew for each call, and glibc hands so large a block back to the kernel as soon as it is freed.
Faulting those pages in again takes a tenth to a fifth of the step.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

# glibc's numbers for two of its settings, and their defaults.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIM_THRESHOLD, _MMAP_MAX = 128 * 1024, 65536

_SMALL_BYTES = 2**25
"""glibc already reuses blocks up to this size."""
_SPARE_BYTES = 2**28


def allocate_on_the_calling_thread() -> None:
    """Call before the backend starts. Only the main thread's heap can keep a large block."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextmanager
def kept(size: int) -> Iterator[None]:
    """Within this, a block of up to `size` bytes that is freed stays mapped for the next call."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc" or size <= _SMALL_BYTES:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # what the compiler has freed
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        # Small arrays fill the gap that `spare` leaves below `fence`, and so never split the large block above it.
        spare, fence = np.empty(_SPARE_BYTES, np.uint8), np.empty(2**20, np.uint8)
        np.ones(size + _SMALL_BYTES, np.uint8)
        del spare
        yield
        del fence
    finally:
        libc.mallopt(_M_MMAP_MAX, _MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)
        libc.malloc_trim(0)
