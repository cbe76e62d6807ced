"""Sets JAX up before its first use: flags, memory, the compile cache, precision and the other hosts."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxstream import console
from jaxstream.config import Cluster, Precision
from jaxstream.errors import UserError
from jaxstream.files import cache_home
from jaxstream.hardware import MEMORY_FRACTION, card_of, has_bfloat16

_XLA_FLAGS = {
    # Overlap the exchange of weights and gradients with compute.
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    # Use cuBLAS for matmuls, which also spares each shape Triton's autotuning.
    "xla_gpu_enable_triton_gemm": "false",
    # Hosts that share out autotuning wait for ever for one that found the program in its compile cache.
    "xla_gpu_shard_autotuning": "false",
    # To merge matmuls that share an input, XLA concatenates their weights anew on every call.
    "xla_gpu_dot_merger_threshold_mb": "0",
}
_HEARTBEAT_SECONDS = 60

# glibc's numbers for two of its settings, and their defaults.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIM_THRESHOLD, _MMAP_MAX = 128 * 1024, 65536

_SMALL_BYTES = 2**25
"""glibc already reuses blocks up to this size."""
_SPARE_BYTES = 2**28


def set_xla_flags() -> None:
    """XLA reads its flags once, when the first backend starts."""
    theirs = os.environ.get("XLA_FLAGS", "").strip()
    if not theirs or theirs.startswith("--"):  # Otherwise it names a file of flags.
        ours = [f"--{flag}={value}" for flag, value in _XLA_FLAGS.items() if flag not in theirs]
        os.environ["XLA_FLAGS"] = " ".join([*ours, theirs]).strip()


def start(cluster: Cluster | None = None) -> None:
    """Call before anything touches a device. Whatever the user's environment sets stays as it is."""
    set_xla_flags()
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if cluster and cluster != Cluster() and not jax.distributed.is_initialized():
        _join(cluster)
        if jax.default_backend() == "cpu" and jax.process_count() > 1:
            # In JAX 0.12.1 a CPU host that takes a program from the cache and one that compiles it wait on
            # each other for ever.
            jax.config.update("jax_enable_compilation_cache", False)
        if not is_first_host():
            console.silence()


def _join(cluster: Cluster) -> None:
    if not cluster.launcher and None in (cluster.coordinator, cluster.processes, cluster.process_id):
        raise UserError("set cluster.launcher, or all of cluster.coordinator, .processes and .process_id")
    if cluster.launcher == "slurm" and "SLURM_PROCID" not in os.environ:
        raise UserError("cluster.launcher=slurm, but this process was not started by srun")
    if cluster.processes and (cluster.process_id or 0) >= cluster.processes:
        raise UserError(f"cluster.process_id counts from 0, so it must be below {cluster.processes}")
    # JAX's own SIGTERM handler would keep the signal from the training loop.
    jax.config.update("jax_enable_preemption_service", False)
    gpus = len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    alone_on_node = os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ.get("SLURM_STEP_NUM_NODES")
    owns_its_gpus = cluster.launcher == "slurm" and gpus and (alone_on_node or gpus == 1)
    is_loopback = (cluster.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    if cluster.coordinator:
        console.say(f"Waiting for the other hosts at {cluster.coordinator}")
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.processes,
        cluster.process_id,
        # Under Slurm JAX would take just one GPU, by the task's number on its node.
        local_device_ids=list(range(gpus)) if owns_its_gpus else None,
        cluster_detection_method={None: "deactivate", "slurm": "slurm", "tpu": None}[cluster.launcher],
        coordinator_bind_address=cluster.coordinator if is_loopback else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def is_first_host() -> bool:
    return jax.process_index() == 0


def broadcast(value: int) -> int:
    """Returns the first host's `value`. Every host waits here for all the others."""
    return value if jax.process_count() == 1 else int(multihost_utils.broadcast_one_to_all(np.int32(value)))


def all_gather(value: np.ndarray) -> np.ndarray:
    """Returns every host's `value`, stacked. Every host waits here for all the others."""
    return value[None] if jax.process_count() == 1 else multihost_utils.process_allgather(value)


def compute_dtype(precision: Precision, device: Any = None) -> np.dtype:
    """`auto` is bf16 on a device that has it. float32 means float32 in matmuls too."""
    device = device or jax.local_devices()[0]
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16(device) else "float32"
    if precision == "float32" and device.platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
    return jnp.dtype(precision)


def dispatch_on_the_calling_thread() -> None:
    """Call before the backend starts. Only the main thread's heap can keep a large block for `reusing_host_memory`."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextmanager
def reusing_host_memory(size: int) -> Iterator[None]:
    """Within this, a freed block of up to `size` bytes stays mapped, so a CPU's micro-batches all use the same pages.

    XLA allocates the activations anew for each call, and glibc hands so large a block back to the kernel as soon as it
    is freed. The page faults that bring it in again take a tenth to a fifth of the step.
    """
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc" or size <= _SMALL_BYTES:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # This gives back what the compiler has freed.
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
