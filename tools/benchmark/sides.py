"""The sides of the training benchmark. Each runs in a process of its own, which has the device to itself."""

import importlib
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from jaxstream.config import Settings
from jaxstream.errors import UserError

ROOT = Path(__file__).resolve().parents[2]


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


class Task(Settings):
    side: str
    arguments: tuple[str, ...]
    """The recipe and settings, as `jaxstream train` takes them."""
    new_parts: Path
    on_gpu: bool
    tokens_per_frame: int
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


class Machine(Settings):
    platform: str
    device: str
    dtype: str
    peak_rate: float


def peak_host_bytes() -> int:
    status = Path("/proc/self/status")
    # Linux carries `ru_maxrss` over from the parent process. macOS does not, and counts it in bytes.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _in_process(module: str, function: str, log: Path, task: Task | None = None) -> str:
    answer = log.with_suffix(".json")
    command = [sys.executable, "-m", __name__, module, function, str(answer)]
    # One device for every side.
    devices = {
        "JAX_NUM_CPU_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    }
    with log.open("w") as output:
        command += [task.model_dump_json()] if task else []
        done = subprocess.run(command, cwd=ROOT, env=os.environ | devices, stdout=output, stderr=output)
    if done.returncode:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
        raise UserError(f"{log.stem} ended with status {done.returncode}:\n{ending}")
    return answer.read_text()


def find_machine(folder: Path) -> Machine:
    return Machine.model_validate_json(_in_process("jax_side", "machine", folder / "machine.log"))


def run_side(task: Task, folder: Path) -> tuple[Measurement, float]:
    """Also gives the seconds from the start of its process to the end of its warm-up."""
    began = time.time()
    answer = _in_process(SIDES[task.side].module, "measure", folder / f"{task.side}.log", task)
    measurement = Measurement.model_validate_json(answer)
    return measurement, measurement.warm_at - began


def _answer(module: str, function: str, answer: str, *tasks: str) -> None:
    work: Callable[..., Any] = getattr(importlib.import_module(f"tools.benchmark.{module}"), function)
    result: pydantic.BaseModel = work(*map(Task.model_validate_json, tasks))
    Path(answer).write_text(result.model_dump_json())


if __name__ == "__main__":
    _answer(*sys.argv[1:])
