"""jaxstream's side of the training benchmark: the real `train`, stopped after the timed steps."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax

from jaxstream.files import read_json
from jaxstream.recipes import load_config
from jaxstream.train import train
from jaxstream.training.dispatch import Dispatcher
from jaxstream.training.logging import Monitor
from jaxstream.weights.runs import STATE
from tools.benchmark.processes import peak_host_bytes
from tools.benchmark.sides import Measurement, Task
from tools.benchmark.weights import Base


class _Timed(Exception):
    """The timed steps are done."""


def train_until(
    base: Base, arguments: Sequence[str], last_step: int, warmup_steps: int = 1
) -> tuple[list[dict[str, Any]], float]:
    """The run's history, and the time of day at which its warm-up ended. It saves no checkpoint."""
    add, log_step, steps, ended = Dispatcher.add, Monitor.log_step, itertools.count(1), {}

    def add_and_wait(dispatcher: Dispatcher, result: Any, examples: Any = None) -> None:
        add(dispatcher, result, examples)
        if examples is None and (step := next(steps)) in (warmup_steps, last_step):
            # The host runs ahead of the device, so work would otherwise leak across the two ends.
            dispatcher.wait()
            ended[step] = time.time()

    def log_and_stop(monitor: Monitor, progress: Any, *logged: Any) -> None:
        log_step(monitor, progress, *logged)
        if progress.step == last_step:
            raise _Timed

    with (
        base.in_place_of_files(),
        mock.patch.object(Dispatcher, "add", add_and_wait),
        mock.patch.object(Monitor, "log_step", log_and_stop),
        contextlib.suppress(_Timed),
    ):
        train(*arguments)
    return read_json(load_config(*arguments).run_dir / STATE)["log_history"], ended[warmup_steps]


def measure(task: Task) -> Measurement:
    compiled_at = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("/backend_compile_duration"):
            compiled_at.append(time.time())

    jax.monitoring.register_event_duration_secs_listener(listen)
    history, warm_at = train_until(task.base, task.arguments, task.last_step, task.warmup_steps)
    timed, on_gpu = history[task.warmup_steps :], task.machine.platform == "gpu"
    return Measurement(
        losses=tuple(entry["loss"] for entry in history),
        frames=sum(entry["frames"] for entry in timed),
        seconds=sum(entry["seconds"] for entry in timed),
        warm_at=warm_at,
        peak_bytes=jax.devices()[0].memory_stats()["peak_bytes_in_use"] if on_gpu else peak_host_bytes(),
        late_compilations=sum(at > warm_at for at in compiled_at),
    )
