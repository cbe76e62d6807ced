"""What a run shows of itself: the progress bar, TensorBoard and `trainer_state.json`. The first host keeps them."""

import math
import time
from collections.abc import Mapping
from typing import Any

from jaxstream import console, recipes, runtime
from jaxstream.files import read_json, write_json
from jaxstream.training.events import EventFile
from jaxstream.training.job import Job
from jaxstream.training.objective import Summary
from jaxstream.weights.checkpoints import Progress
from jaxstream.weights.runs import STATE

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
