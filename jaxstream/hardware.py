"""This machine's cores, and the published specifications of the accelerators that a run can be planned for."""

import os
from typing import Any, NamedTuple

GIB = 2**30


class Card(NamedTuple):
    platform: str
    memory: int
    peak_flops: float
    """MFU is measured against this many dense bf16 FLOPs a second."""
    kinds: tuple[str, ...]
    """These are parts of the names that JAX gives this device."""


CARDS = {
    "h100": Card("gpu", 84_942_979_072, 989e12, ("H100 80GB HBM3",)),
    "h200": Card("gpu", 140 * GIB, 989e12, ("H200",)),
    "a100": Card("gpu", 80 * GIB, 312e12, ("A100",)),
    "a6000": Card("gpu", 48 * GIB, 155e12, ("RTX A6000",)),
    "rtx4090": Card("gpu", 24 * GIB, 165e12, ("RTX 4090",)),
    "v5e": Card("tpu", 16 * GIB, 197e12, ("v5 lite", "v5e")),
    "v6e": Card("tpu", 32 * GIB, 918e12, ("v6 lite", "v6e")),
}

MEMORY_FRACTION = 0.92
"""JAX takes this fraction of a card's memory. The rest is for the driver, cuDNN and NCCL."""


def card_of(device_kind: str) -> Card | None:
    return next((card for card in CARDS.values() if any(kind in device_kind for kind in card.kinds)), None)


def has_bfloat16(device: Any) -> bool:
    """Whether a JAX device has bf16 matmul units: every TPU, and NVIDIA's cards from Ampere on (not V100 or T4)."""
    if device.platform != "gpu":
        return device.platform == "tpu"
    return int(getattr(device, "compute_capability", "9.0").partition(".")[0]) >= 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
