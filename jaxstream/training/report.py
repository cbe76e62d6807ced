"""What a run says about itself before its first step, and after its last."""

import math
import shlex
from collections import defaultdict

import numpy as np

from jaxstream.data import schedule
from jaxstream.data.conversation import Message
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.errors import counted
from jaxstream.training.job import Job
from jaxstream.training.memory import Devices, Layout
from jaxstream.training.monitor import TENSORBOARD


def plan_lines(job: Job) -> list[str]:
    trained = sum(math.prod(job.shapes[name]) for name in job.trained)
    total = sum(map(math.prod, job.shapes.values()))
    tokens, frames, _ = (int(job.sizes[job.plan.order, column].sum()) for column in range(3))
    width, epoch = job.config.examples_per_step, job.plan.examples_per_epoch
    return [
        *job.corpus.summary,
        f"Plan: {counted(job.steps, 'step')} of {counted(width, 'example')} "
        f"({job.steps / job.plan.steps_per_epoch:.3g} epochs), {frames:,} frames, {tokens:,} tokens",
        *[f"  an epoch has only {counted(epoch, 'example')}, repeated to fill one step"] * (epoch < width),
        f"Trained values: {trained:,} of {total:,} ({', '.join(job.config.model.train)})",
    ]


def layout_lines(job: Job, layout: Layout, devices: Devices, dtype: object) -> list[str]:
    rows = job.config.batch_rows(layout.mesh.slots)
    padding = schedule.cut(job.plan.order, job.sizes[:, 0], job.buckets, rows).padding(job.sizes[:, 0])
    lines = [
        f"Devices: {devices.count} {devices.platform}, {dtype}, {layout}",
        f"Memory for each device: {layout.memory}, of {devices.memory / 2**30:.1f} GiB",
        f"Lengths: {', '.join(str(bucket.tokens) for bucket in job.buckets)} tokens; {padding:.1%} is padding",
    ]
    if spare := -job.config.examples_per_step % rows:
        lines.append(
            f"{spare} slots of each step stay empty; a multiple of {rows} for examples_per_step would fill them"
        )
    return lines


def cache_line(job: Job, cache: FeatureCache | None, dtype: np.dtype) -> str:
    if cache is None:
        return "Feature cache: off"
    ranges = defaultdict(list)
    for number in (*np.unique(job.plan.order).tolist(), *job.held_out.tolist()):
        if clip := job.examples[number].clip:
            ranges[clip.path, clip.fps, clip.degradations].append((clip.first, clip.first + clip.count))
    frames = 0
    for spans in ranges.values():
        reached = 0
        for first, stop in sorted(spans):
            frames, reached = frames + max(0, stop - max(first, reached)), max(reached, stop)
    needed = max(1, frames * math.prod(job.source.spec.feature_shape) * dtype.itemsize)
    return (
        f"Feature cache: {cache.folder} holds {cache.used() / 1e9:.3g} of {cache.budget / 1e9:g} GB. This run's "
        f"{frames:,} frames take {needed / 1e9:.3g} GB, so up to {min(1, cache.budget / needed):.0%} of them fit"
    )


def next_commands(job: Job) -> list[str]:
    run_dir = job.config.run_dir
    lines = [
        f"Done. The run is in {run_dir}",
        f"  {shlex.join(['tensorboard', '--logdir', str(run_dir / TENSORBOARD)])}",
    ]
    for example in sorted(job.corpus.validation, key=lambda example: not example.query):
        asked = example.query or next((turn.text for turn in example.turns if isinstance(turn, Message)), None)
        if example.clip and asked:
            command = ["python", "-m", "jaxstream.watch", str(run_dir), example.clip.path, "--query", asked]
            return [*lines, f"  {shlex.join([*command, '--plot', str(run_dir / 'scores.png')])}"]
    return lines
