"""Checks a config and its data, and says what the run would be, without reading weights or writing a run."""

import re
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxstream import demo, runtime
from jaxstream.config import Config
from jaxstream.data.chat_template import PLACEHOLDER
from jaxstream.hardware import CARDS, MEMORY_SHARE
from jaxstream.training import logging, memory, planner
from jaxstream.training.job import Job, prepare
from jaxstream.training.planner import demand_of, place
from jaxstream.training.trainer import choose_objective


def dry_run(config: Config, card: str | None = None, count: int = 1) -> str:
    """The report, for this machine's devices or else for `count` of a card in `hardware.CARDS`."""
    runtime.start(None if card else config.cluster)
    if card:  # A cached program cannot be loaded without its card, so JAX compiles it again.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
    with tempfile.TemporaryDirectory() as folder:
        demo.make(config, Path(folder))
        job = prepare(config, Path(folder), weights=False)
    objective = choose_objective(job)
    if card is None:
        capacity, devices = memory.present_devices(), jax.devices()
    else:
        capacity = memory.Devices(count, int(CARDS[card].memory * MEMORY_SHARE), CARDS[card].platform)
        devices = planner.h100s(count) if card == "h100" and planner.has_cuda_plugin() else []
    precision = config.model.dtype  # every card that can be planned for has bf16
    dtype = jnp.dtype("bfloat16" if precision == "auto" else precision) if card else runtime.compute_dtype(precision)
    layout = memory.fitting_layouts(job.config, demand_of(job, objective, dtype), capacity)[0]
    method = "an estimate by arithmetic"
    try:
        if devices:
            layout = place(job, objective, dtype, devices, capacity).layout
            method = "the compiler's, for the longest batch"
    except jax.errors.JaxRuntimeError as error:
        if card is None:
            raise
        method += f", as JAX {jax.__version__} could not compile without the card ({str(error).splitlines()[0]})"
    left_out = [f"Left out: {', '.join(item.values())}" for item in job.corpus.left_out]
    lines = [*left_out, *logging.plan_lines(job), *logging.layout_lines(job, layout, capacity, dtype)]
    return "\n".join([*lines, f"The figure for activations is {method}.", "", *_first_example(job)])


def _first_example(job: Job) -> list[str]:
    example = job.examples[job.plan.order[0, 0]]
    frame = PLACEHOLDER * len(job.template.frame)
    text = re.sub(f"({frame})+", lambda run: f"[{len(run[0]) // len(frame)} frames]", job.template.render(example))
    text = re.sub(r"(\n[^\n]+\n\[1 frames\][^\n]+)\1+", lambda run: f"{run[1]} × {len(run[0]) // len(run[1])}", text)
    labels = [f"{name}: {' '.join(f'{x:.2g}' for x in values)}" for name, values in example.labels.items()]
    return [f"The first example, {example.dataset} {example.id}:", text.replace("[1 frames]", "[1 frame]"), *labels]
