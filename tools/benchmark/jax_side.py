"""jaxstream's side of the training benchmark: the real `train`, stopped after the timed steps."""

import contextlib
import time
from unittest import mock

import jax

from jaxstream import runtime
from jaxstream.files import read_json
from jaxstream.recipes import load_config
from jaxstream.train import train
from jaxstream.training.loop import Loop
from jaxstream.training.work import peak_rate
from jaxstream.weights.runs import STATE
from tools.benchmark.sides import Machine, Measurement, Task, peak_host_bytes


class _Timed(Exception):
    """The timed steps are done."""


def machine() -> Machine:
    runtime.start()
    device, dtype = jax.devices()[0], runtime.compute_dtype("auto")
    return Machine(platform=device.platform, device=device.device_kind, dtype=dtype.name, peak_rate=peak_rate(dtype))


def measure(task: Task) -> Measurement:
    real_step, ended = Loop._step, {}

    def step(loop: Loop, number: int) -> None:
        real_step(loop, number)
        if number in (task.warmup_steps, task.last_step):
            # The host runs ahead of the device, so work would otherwise leak across the two ends.
            loop._flight.drain()
            ended[number] = time.time()
        if number == task.last_step:
            raise _Timed

    with mock.patch.object(Loop, "_step", step), contextlib.suppress(_Timed):
        train(*task.arguments)
    history = read_json(load_config(*task.arguments).run_dir / STATE)["log_history"]
    timed = history[task.warmup_steps :]
    return Measurement(
        losses=tuple(entry["loss"] for entry in history),
        frames=sum(entry["frames"] for entry in timed),
        seconds=sum(entry["seconds"] for entry in timed),
        warm_at=ended[task.warmup_steps],
        peak_bytes=jax.devices()[0].memory_stats()["peak_bytes_in_use"] if task.on_gpu else peak_host_bytes(),
    )
