"""Checks a config and its data, and says what the run would be, without reading weights or writing a run."""

import importlib.util
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jaxstream import demo, runtime
from jaxstream.config import Config
from jaxstream.data.chat_template import PLACEHOLDER
from jaxstream.hardware import CARDS
from jaxstream.training import logging
from jaxstream.training.job import Job, prepare
from jaxstream.training.planner import Devices, Planner
from jaxstream.training.trainer import choose_objective

_PER_HOST = 8

# These are the H100 SXM's published limits, by their names in XLA's GpuDeviceInfoProto.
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


def dry_run(config: Config, card: str | None = None, count: int = 1) -> str:
    """Gives the report for this machine's devices or else for `count` of a card in `hardware.CARDS`."""
    runtime.start(None if card else config.cluster)
    if card:  # A cached program cannot be loaded without its card, so JAX compiles it again.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
    with tempfile.TemporaryDirectory() as folder:
        demo.make(config, Path(folder))
        job = prepare(config, Path(folder), weights=False)
    precision = config.model.dtype
    if card is None:
        capacity, devices = Devices.present(), jax.devices()
        dtype = runtime.compute_dtype(precision)
    else:
        capacity = Devices.of_card(card, count)
        devices = h100s(count) if card == "h100" and has_cuda_plugin() else []
        dtype = jnp.dtype("bfloat16" if precision == "auto" else precision)  # Every card in CARDS has bf16.
    planner = Planner(job, choose_objective(job), dtype, capacity)
    layout, method = planner.fitting_layouts()[0], "an estimate by arithmetic"
    try:
        if devices:
            layout, method = planner.place(devices).layout, "the compiler's, for the longest micro-batch"
    except jax.errors.JaxRuntimeError as error:
        if card is None:
            raise
        method += f", as JAX {jax.__version__} could not compile without the card ({str(error).splitlines()[0]})"
    left_out = [f"Left out: {', '.join(item.values())}" for item in job.corpus.left_out]
    lines = [*left_out, *logging.plan_lines(job), *logging.layout_lines(job, layout, capacity, dtype)]
    return "\n".join([*lines, f"The memory for activations is {method}.", "", *_first_example(job)])


def _first_example(job: Job) -> list[str]:
    example = job.examples[job.plan.order[0, 0]]
    template, text = job.template, job.template.render(example)
    if any(template.frame_markers):
        text = template.end_of_turn.join(map(_with_few_frames, text.split(template.end_of_turn)))
    frame = PLACEHOLDER * max(1, len(template.geometry.ids(template.size_of(example.clip))))
    text = re.sub(f"({frame})+", lambda run: f"[{len(run[0]) // len(frame)} frames]", text)
    text = re.sub(r"(\n[^\n]+\n\[1 frames\][^\n]+)\1+", lambda run: f"{run[1]} × {len(run[0]) // len(run[1])}", text)
    labels = [f"{name}: {' '.join(f'{x:.2g}' for x in values)}" for name, values in example.labels.items()]
    return [f"The first example, {example.dataset} {example.id}:", text.replace("[1 frames]", "[1 frame]"), *labels]


def _with_few_frames(turn: str) -> str:
    """Shows only the first and the last of a turn's frames, where each has markup of its own."""
    before, *between, after = [*re.split(f"((?:{PLACEHOLDER})+)", turn), ""]
    frames = len(between) // 2
    return turn if frames < 3 else f"{before}{between[0]} … {frames - 2} more frames … {''.join(between[-3:])}{after}"


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def h100s(count: int) -> list[Any]:
    """Gives devices that a step can be compiled for, but not run on. It needs the CUDA extra."""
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
