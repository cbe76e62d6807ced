"""What a run shows of itself: its plan, the progress bar, TensorBoard's events and `trainer_state.json`."""

import math
import shlex
import struct
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary as summaries
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2, summary_pb2

from jaxstream import console, recipes, runtime
from jaxstream.config import Config
from jaxstream.data import plan
from jaxstream.data.example import Message
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.errors import counted
from jaxstream.files import read_json, write_json
from jaxstream.training.dispatch import StepResult
from jaxstream.training.job import Job
from jaxstream.training.objective import Summary
from jaxstream.training.planner import Devices, Layout
from jaxstream.training.step import learning_rate
from jaxstream.weights.checkpoints import Progress
from jaxstream.weights.runs import STATE

TENSORBOARD = "tensorboard"

_FLUSH_SECONDS = 30
_MFU = "utilisation"  # This is its released spelling, in TensorBoard and in `trainer_state.json`.
_SPEED = ("frames_per_second", "tokens_per_second", _MFU, "data_wait_seconds", "seconds", "frames", "tokens")


class TensorBoardWriter(EventsWriter):
    """A new event file. TensorBoard drops what the folder's older files hold from `purge_step` on.

    tensorboardX's `SummaryWriter` does not fit. It writes from a thread, so its `flush` can return with events still
    queued, and a full disk ends that thread and blocks the run for ever. It also respells tags.
    """

    def __init__(self, folder: Path, purge_step: int, config: Config) -> None:
        if purge_step == 0:  # A purge would leave the hyperparameters of the abandoned start on show.
            for path in folder.glob("*tfevents*"):
                path.unlink()
        is_new = not any(folder.glob("*tfevents*"))
        folder.mkdir(exist_ok=True)
        # Files are read in the order of their names, which would otherwise hold only whole seconds.
        super().__init__(str(folder.absolute() / "events"), f".{time.time_ns()}")
        # The reader purges at every START but a run's first, and release 0.1.0 wrote none.
        for _ in range(2):
            self._write(purge_step, session_log={"status": event_pb2.SessionLog.START})
        if is_new:
            self.add(0, Summary({}, texts={"config": recipes.to_yaml(config)}))
            settings = recipes.flatten(config.model_dump(mode="json"))
            fixed = {
                key: x if isinstance(x, int | float) else str(x) for key, x in settings if not recipes.is_free(key)
            }
            _, session_start, _ = summaries.hparams(fixed, {})
            self._write(0, summary=session_start)

    def add(self, step: int, summary: Summary) -> None:
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in summary.scalars.items()]
        for tag, png in summary.pictures.items():
            width, height = struct.unpack(">II", png[16:24])
            image = {"width": width, "height": height, "encoded_image_string": png}
            values.append(summary_pb2.Summary.Value(tag=tag, image=image))
        for tag, text in summary.texts.items():
            # The indent makes it a code block, so that none of it is read as Markdown.
            (value,) = summaries.text(tag, "\n".join(f"    {line}" for line in text.splitlines())).value
            value.tag = tag
            values.append(value)
        self._write(step, summary={"value": values})

    def _write(self, step: int, **fields: Any) -> None:
        self.write_event(event_pb2.Event(wall_time=time.time(), step=step, **fields))


class Monitor:
    """Logs steps and validations, going on from `progress`. Only the first host writes files."""

    def __init__(self, job: Job, progress: Progress, peak_flops: float) -> None:
        self._job, self._step, self._peak_flops = job, progress.step, peak_flops
        self._history: list[dict[str, Any]] = []
        self._events = None
        if runtime.is_first_host():
            folder = job.config.run_dir
            if progress.history_entries and (folder / STATE).exists():
                self._history = read_json(folder / STATE)["log_history"][: progress.history_entries]
            purge_step = progress.step + 1 if progress.history_entries else 0
            self._events = TensorBoardWriter(folder / TENSORBOARD, purge_step, job.config)
        self.flush()
        self._bar = console.progress(total=job.steps, initial=self._step, desc="Training", unit="step", smoothing=0.05)

    def log_step(self, progress: Progress, result: StepResult, summary: Summary) -> None:
        self._step = progress.step
        own = dict(summary.scalars)
        flops = own.pop("flops") + result.metrics["tower_flops"]
        scalars = {
            "loss": float(result.metrics["loss"]),
            "grad_norm": float(result.metrics["grad_norm"]),
            "learning_rate": learning_rate(self._job.config.optimizer, self._step, self._job.steps),
            "bad_steps": progress.bad_steps,
            "failed_examples": progress.failed_examples,
            "seconds": result.seconds,
            "data_wait_seconds": float(result.metrics["data_wait_seconds"]),
            "frames_per_second": own["frames"] / result.seconds,
            "tokens_per_second": own["tokens"] / result.seconds,
            _MFU: float(flops) / result.seconds / self._peak_flops,
            **own,
        }
        tagged = {_training_tag(name): value for name, value in scalars.items()}
        # Each data set's own terms are left to TensorBoard, to keep `trainer_state.json` small.
        self._log(summary._replace(scalars=tagged), {name: x for name, x in scalars.items() if "/" not in name})
        shown = "reward" if "reward" in scalars else "loss"
        unit = "frames" if scalars["frames"] else "tokens"
        self._bar.set_postfix_str(f"{shown} {scalars[shown]:.4g}, {scalars[f'{unit}_per_second']:,.1f} {unit}/s", False)
        self._bar.update()
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def log_validation(self, summary: Summary) -> None:
        tagged = {f"validation{'_' if '/' in name else '/'}{name}": value for name, value in summary.scalars.items()}
        self._log(summary._replace(scalars=tagged), {f"eval_{name}": x for name, x in summary.scalars.items()})
        overall = [(name, x) for name, x in sorted(summary.scalars.items()) if "/" not in name and "loss_" not in name]
        console.say(f"Validation at step {self._step}: " + ", ".join(f"{name} {x:.3f}" for name, x in overall))
        if summary.fit:
            weights = ", ".join(f"{name} {value:g}" for name, value in summary.fit["settings"].items())
            console.say(f"  These score weights rank the validation frames better than relevance alone: {weights}")

    def _log(self, tagged: Summary, entry: Mapping[str, float]) -> None:
        if self._events:
            self._events.add(self._step, tagged)
            finite = {name: x if math.isfinite(x) else None for name, x in entry.items()}  # JSON has no NaN.
            self._history.append({"step": self._step, "epoch": self._step / self._job.plan.steps_per_epoch, **finite})

    def flush(self) -> int:
        """Puts the logs on disk. Returns the length of the history, which a checkpoint stores to cut it back to."""
        self._flushed_at = time.monotonic()
        if self._events:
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
            self._events.flush()
        return len(self._history)

    def close(self) -> None:
        self._bar.close()
        self.flush()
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
    batch_size, epoch_size = job.config.examples_per_step, job.plan.examples_per_epoch
    lines = [
        *job.corpus.summary,
        f"Plan: {counted(job.steps, 'step')} of {counted(batch_size, 'example')} "
        f"({job.steps / job.plan.steps_per_epoch:.3g} epochs), {frames:,} frames, {tokens:,} tokens",
    ]
    if epoch_size < batch_size:
        lines.append(f"  an epoch has only {counted(epoch_size, 'example')}, repeated to fill one step")
    return [*lines, f"Trained values: {trained:,} of {total:,} ({', '.join(job.config.model.train)})"]


def layout_lines(job: Job, layout: Layout, devices: Devices, dtype: object) -> list[str]:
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
            ranges[clip.path, clip.fps, clip.degradations].append(range(clip.first, clip.first + clip.count))
    frames = sum(len(set().union(*spans)) for spans in ranges.values())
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
