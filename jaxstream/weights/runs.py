"""The model that a run folder holds: its base, and a checkpoint's trained weights on top."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from jaxstream import console, recipes
from jaxstream.config import Settings, Usage, validated
from jaxstream.errors import UserError
from jaxstream.files import expanded, read_text, read_versioned
from jaxstream.model.backbones import StoredSpec
from jaxstream.weights import checkpoints, orbax_io, upgrade
from jaxstream.weights.calibration_file import Calibration
from jaxstream.weights.checksums import Damaged
from jaxstream.weights.description import Training
from jaxstream.weights.source import ModelSource

FORMAT = 2
RECORD = "model.json"
CONFIG = "config.yaml"
STATE = upgrade.STATE

_CARD_SETTINGS = ("seed", "examples_per_step", "model.train", "loss.", "optimizer.")


class ModelRecord(Settings):
    """A run's `model.json`. Checkpoints hold only what trains, and this says where the rest is."""

    format: int = FORMAT
    base: str
    tower: str | None
    adapter: str | None
    """Each is a hub id, an absolute path, or a path within the run folder that starts with `./`."""
    fingerprint: str
    """Of those three together."""
    whole: bool = False
    """Whether they were read with all the files beside their weights. A run that began in format 1 read fewer,
    and took no system text or layout from its base.
    """
    spec: StoredSpec
    usage: Usage
    best_metric: str | None

    def places(self, run_dir: Path) -> list[str | None]:
        named = (self.base, self.tower, self.adapter)
        return [str(run_dir / place) if place and place.startswith("./") else place for place in named]


def recorded_place(source: str, run_dir: Path) -> str:
    """Names a model so that it is found from any working directory, and after the run folder moves."""
    path, run_dir = expanded(source).resolve(), run_dir.resolve()
    if not path.is_dir():
        return source
    return f"./{path.relative_to(run_dir)}" if path.is_relative_to(run_dir) else str(path)


def is_run(folder: Path) -> bool:
    """Whether this is a run folder or one of its checkpoints."""
    return (folder / RECORD).exists() or (folder / checkpoints.MARKER).exists()


def read_record(run_dir: Path) -> ModelRecord:
    return validated(ModelRecord, read_versioned(run_dir / RECORD, FORMAT), run_dir / RECORD)


def choose_checkpoint(folder: Path, which: str = "last") -> tuple[Path, int]:
    """The run folder, and the step of its `last`, `best` or numbered checkpoint. A checkpoint's folder names itself."""
    if (folder / checkpoints.MARKER).exists():
        return folder.resolve().parents[1], checkpoints.read_progress(folder).step
    steps = checkpoints.steps(folder)
    if not steps:
        raise UserError(f"{folder} has no checkpoint yet")
    choices = {str(step): step for step in steps} | {"last": steps[-1]}
    if which not in choices and (best := checkpoints.best(checkpoints.saved(folder), read_record(folder).best_metric)):
        choices["best"] = best.step
    if which not in choices:
        raise UserError(f"{folder} has no checkpoint {which}; it has {', '.join(choices)}")
    return folder, choices[which]


def with_checkpoint(start: ModelSource, run_dir: Path, step: int) -> ModelSource:
    """`start` is what the run started from, as its record names it."""
    record, folder = read_record(run_dir), checkpoints.folder_of(run_dir, step)
    # A base opened without its weights has no sample, and nothing to compare.
    if start.origin.sample and not start.has_fingerprint(record.fingerprint):
        places = " + ".join(filter(None, record.places(run_dir)))
        raise UserError(
            f"{run_dir} was trained from other weights than those now in {start.origin.base}"
            f"{' and its adapter' * bool(record.adapter)}; {run_dir / RECORD} names {places}"
        )
    console.say(f"Using the checkpoint of step {step}: {folder}")
    try:
        checkpoints.verify(folder, [checkpoints.TRAINED])
    except Damaged as error:
        others = ", ".join(str(other) for other in checkpoints.steps(run_dir) if other != step)
        raise UserError(f"{error}. Restore it" + f", or use another checkpoint: {others}" * bool(others)) from None
    trained = orbax_io.open_tensors(folder / checkpoints.ARRAYS, checkpoints.TRAINED)
    progress, config, usage = checkpoints.read_progress(folder), _config(run_dir), record.usage
    if record.format == 1:
        usage = upgrade.trained_usage(usage, record.spec, run_dir, config.get("grpo", {}).get("group"))
    if fit := progress.fit:
        usage = Calibration(fit["settings"], (fit,)).applied_to(usage, folder / checkpoints.MARKER)
    return replace(
        start,
        spec=record.spec,
        usage=usage,
        tensors={**start.tensors, **trained},
        origin=start.origin.with_changed(*trained, training=_training(config, progress)),
        history=run_dir,
        additions=(*start.additions, run_dir),
        checkpoint=folder,
    )


def _config(run_dir: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(read_text(run_dir / CONFIG)))
    except (UserError, yaml.YAMLError, TypeError, ValueError):  # the weights are of use without it
        return {}


def _training(config: dict[str, Any], progress: checkpoints.Progress) -> Training:
    """Names files without their folders, since a model card is made to be shared."""
    data = config.get("data") or []
    files = [data] if isinstance(data, str) else [e.get("anno_file") or e.get("dataset_cls") for e in data]
    return Training(
        recipe=Path(config.get("recipe") or "unknown").name,
        step=progress.step,
        data=tuple(Path(str(file)).name for file in files),
        settings={key: value for key, value in recipes.flatten(config) if key.startswith(_CARD_SETTINGS)},
        metrics={name: value for name, value in (progress.validation or {}).items() if math.isfinite(value)},
    )
