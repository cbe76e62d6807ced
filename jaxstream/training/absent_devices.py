"""H100s that are not there: enough of a description for XLA to compile for them on any machine."""

import importlib.util
from typing import Any

from jax.experimental import topologies

from jaxstream.hardware import CARDS

_PER_HOST = 8

# The H100 SXM's published limits, by their names in XLA's GpuDeviceInfoProto.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": CARDS["h100"].memory,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def h100s(count: int) -> list[Any]:
    """Devices that a step can be compiled for, but not run on. Needs the CUDA extra."""
    from jax._src.lib import cuda_versions

    assert cuda_versions is not None
    major, rest = divmod(cuda_versions.cudnn_get_version(), 10_000)
    minor = rest // 100
    limits = " ".join(f"{name}: {value}" for name, value in _H100.items())
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {CARDS["h100"].kinds[0]}"
        dnn_version_info {{ major: {major} minor: {minor} }}
        gpu_device_info {{ {limits} dnn_version: "{major}.{minor}.0" cuda_compute_capability {{ major: 9 }} }}
    """
    topology = f"1x{-(-count // _PER_HOST)}x{min(count, _PER_HOST)}"
    return topologies.get_topology_desc(platform="cuda", topology=topology, target_config=description).devices[:count]
