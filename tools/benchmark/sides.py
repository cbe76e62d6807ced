"""The sides of the training benchmark. Each runs in a process of its own, which has the device to itself."""

import importlib
import time
from typing import NamedTuple

from jaxstream.config import Settings
from tools.benchmark.processes import Machine, alone
from tools.benchmark.weights import Base


class Side(NamedTuple):
    title: str
    module: str
    first_pass: str | None = None
    """For a side that reads a feature cache, the side that fills it."""


SIDES = {
    "jaxstream": Side("jaxstream", "jax_side"),
    "jaxstream-cached": Side("jaxstream, from its cache", "jax_side", "jaxstream"),
    "recipe": Side("PyTorch recipe", "torch_side"),
    "tuned": Side("tuned PyTorch", "torch_side"),
    "tuned-cached": Side("tuned PyTorch, from its cache", "torch_side", "tuned"),
}


class Task(NamedTuple):
    side: str
    arguments: tuple[str, ...]
    """The recipe and settings, as `jaxstream train` takes them."""
    base: Base
    machine: Machine
    warmup_steps: int
    last_step: int
    compiled: bool
    """Whether tuned PyTorch uses `torch.compile`."""


class Measurement(Settings):
    losses: tuple[float, ...]
    """Of every step, the warm-up included."""
    frames: int
    seconds: float
    """Both of the timed steps."""
    warm_at: float
    """The time of day at which the warm-up ended."""
    peak_bytes: int
    late_compilations: int = 0


def _measure(task: Task) -> Measurement:
    return importlib.import_module(f"tools.benchmark.{SIDES[task.side].module}").measure(task)


def run_side(task: Task) -> tuple[Measurement, float]:
    """Also gives the seconds from the start of its process to the end of its warm-up."""
    began = time.time()
    measurement = alone(_measure, task)
    return measurement, measurement.warm_at - began
