"""What a run shows of itself: the progress bar, TensorBoard and `trainer_state.json`. The first host keeps them."""

import math
import os
import shlex
import struct
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary as SummaryProto
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxstream import console, recipes, runtime
from jaxstream.data import plan
from jaxstream.data.example import Message
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.errors import counted
from jaxstream.files import read_json, replacing, write_json
from jaxstream.training.job import Job
from jaxstream.training.memory import Devices, Strategy
from jaxstream.training.objective import Summary
from jaxstream.weights.checkpoints import Progress
from jaxstream.weights.runs import STATE

_PREFIX = "events.out.tfevents."


class EventFile:
    def __init__(self, folder: Path, keep_bytes: int) -> None:
        """Starts with the first `keep_bytes` of the folder's file, under a new name that TensorBoard notices."""
        older = sorted(folder.glob(f"{_PREFIX}*.jaxstream"))
        path = folder / f"{_PREFIX}{time.time_ns() // 1000}.jaxstream"
        with replacing(path) as file:
            if older and older[-1].stat().st_size >= keep_bytes:
                with older[-1].open("rb") as before:
                    file.write(before.read(keep_bytes))
        for stale in older:
            stale.unlink()
        self._file = path.open("ab")
        self._records = RecordWriter(self._file)
        self.is_new = self._file.tell() == 0
        if self.is_new:
            self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [SummaryProto.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=SummaryProto(value=entries))

    def picture(self, step: int, tag: str, png: bytes) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = SummaryProto.Image(width=width, height=height, encoded_image_string=png)
        self._write(step=step, summary=SummaryProto(value=[SummaryProto.Value(tag=tag, image=image)]))

    def text(self, step: int, tag: str, text: str) -> None:
        """Indented as a code block, so that none of it is read as Markdown."""
        self._write(step=step, summary=text_pb(tag, "\n".join(f"    {line}" for line in text.splitlines())))

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        plain = {key: x if isinstance(x, bool | int | float) else str(x) for key, x in values.items()}
        self._write(summary=SummaryProto.FromString(hparams_pb(plain).SerializeToString()))

    def sync(self) -> int:
        """Puts the file on disk, and returns its length."""
        os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()


TENSORBOARD = "tensorboard"

_STATE_SECONDS = 30
_SPEED = ("frames_per_second", "tokens_per_second", "utilisation", "data_wait_seconds", "seconds", "frames", "tokens")


class Monitor:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._step = job, progress.step
        self._history: list[dict[str, Any]] = []
        self._events = None
        if runtime.is_first_host():
            folder = job.config.run_dir
            if progress.history_entries and (folder / STATE).exists():
                self._history = read_json(folder / STATE)["log_history"][: progress.history_entries]
            self._events = EventFile(folder / TENSORBOARD, progress.event_bytes)
            if self._events.is_new:
                self._events.text(0, "config", recipes.to_yaml(job.config))
                settings = recipes.flatten(job.config.model_dump(mode="json"))
                self._events.hyperparameters({key: value for key, value in settings if not recipes.is_free(key)})
        self._write_state()
        self._bar = console.progress(
            total=job.steps, initial=progress.step, desc="Training", unit="step", smoothing=0.05
        )

    def step(self, step: int, summary: Summary) -> None:
        self._step, scalars = step, summary.scalars
        self._log(step, summary, "", {_training_tag(name): value for name, value in scalars.items()})
        shown = "reward" if "reward" in scalars else "loss"
        unit = "frames" if scalars["frames"] else "tokens"
        self._bar.set_postfix_str(f"{shown} {scalars[shown]:.4g}, {scalars[f'{unit}_per_second']:,.1f} {unit}/s", False)
        self._bar.update()
        if time.monotonic() - self._written_at > _STATE_SECONDS:
            self._write_state()

    def validation(self, step: int, summary: Summary) -> None:
        tags = {f"validation{'_' if '/' in name else '/'}{name}": value for name, value in summary.scalars.items()}
        self._log(step, summary, "eval_", tags)
        overall = [(name, x) for name, x in sorted(summary.scalars.items()) if "/" not in name and "loss_" not in name]
        console.say(f"Validation at step {step}: " + ", ".join(f"{name} {value:.3f}" for name, value in overall))
        if summary.fit:
            weights = ", ".join(f"{name} {value:g}" for name, value in summary.fit["settings"].items())
            console.say(f"  These score weights rank the validation frames better than relevance alone: {weights}")

    def _log(self, step: int, summary: Summary, prefix: str, tags: Mapping[str, float]) -> None:
        if not self._events:
            return
        self._events.scalars(step, tags)
        for name, png in summary.pictures.items():
            self._events.picture(step, name, png)
        for name, text in summary.texts.items():
            self._events.text(step, name, text)
        # JSON has no NaN. Each data set's own training terms are left to TensorBoard, to keep this file small.
        kept = {
            name: x if math.isfinite(x) else None for name, x in summary.scalars.items() if prefix or "/" not in name
        }
        entry = {prefix + name: value for name, value in kept.items()}
        self._history.append({"step": step, "epoch": step / self._job.plan.steps_per_epoch, **entry})

    def positions(self) -> dict[str, int]:
        """Puts the logs on disk, and gives the lengths that a checkpoint stores to cut them back to."""
        self._write_state()
        return {"history_entries": len(self._history), "event_bytes": self._events.sync() if self._events else 0}

    def _write_state(self) -> None:
        self._written_at = time.monotonic()
        if not self._events:
            return
        job, per_epoch = self._job, self._job.plan.steps_per_epoch
        state = {
            "global_step": self._step,
            "max_steps": job.steps,
            "epoch": self._step / per_epoch,
            "num_train_epochs": math.ceil(job.steps / per_epoch),
            "train_batch_size": job.config.examples_per_step,
            "logging_steps": 1,
            "log_history": self._history,
        }
        write_json(job.config.run_dir / STATE, state)

    def close(self) -> None:
        self._bar.close()
        self._write_state()
        if self._events:
            self._events.close()


def _training_tag(name: str) -> str:
    if "/" in name:
        return f"train_{name}"
    return f"speed/{name}" if name in _SPEED else f"train/{name}"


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


def layout_lines(job: Job, layout: Strategy, devices: Devices, dtype: object) -> list[str]:
    rows = job.config.batch_rows(layout.mesh.slots)
    padding = plan.micro_batches(job.plan.order, job.sizes[:, 0], job.buckets, rows).padding(job.sizes[:, 0])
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
    needed = max(1, frames * math.prod(job.source.spec.geometry.features) * dtype.itemsize)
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
