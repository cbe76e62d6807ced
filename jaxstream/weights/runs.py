"""The model that a run folder holds: its base, a checkpoint's trained weights on top, and the videos that it saw."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, ClassVar

import xxhash
import yaml

from jaxstream import console, recipes
from jaxstream.config import Usage
from jaxstream.data.corpus import VIDEOS_FORMAT
from jaxstream.data.probing import ProbedVideo
from jaxstream.errors import UserError
from jaxstream.files import expanded, read_text, read_versioned
from jaxstream.model.backbones import StoredSpec
from jaxstream.weights import checkpoints, formats, orbax, upgrade
from jaxstream.weights.calibration import Calibration, Fit
from jaxstream.weights.checkpoints import Progress
from jaxstream.weights.formats import Damaged, StoredFile
from jaxstream.weights.source import ModelSource, Training

RECORD = "model.json"
CONFIG = "config.yaml"
STATE = formats.STATE
_CARD_SETTINGS = ("seed", "examples_per_step", "model.train", "loss.", "optimizer.")


class ModelRecord(StoredFile):
    """Checkpoints hold only what trains, and this says where the rest is."""

    FILE: ClassVar = RECORD
    format: int = 2
    base: str
    tower: str | None
    adapter: str | None
    """Each is a hub id, an absolute path, or a path within the run folder that starts with `./`."""
    fingerprint: str
    """This covers those three together."""
    whole: bool = False
    """This says that they were read with all the files beside their weights. A run that began in format 1 read
    fewer, and took no system text or layout from its base.
    """
    spec: StoredSpec
    usage: Usage
    best_metric: str | None


read_record = ModelRecord.read


def recorded_place(source: str, run_dir: Path) -> str:
    """Names a model so that it is found from any working directory, and after the run folder moves."""
    path, run_dir = expanded(source).resolve(), run_dir.resolve()
    if not path.is_dir():
        return source
    return f"./{path.relative_to(run_dir)}" if path.is_relative_to(run_dir) else str(path)


def locate(place: str | None, run_dir: Path) -> str | None:
    """Undoes `recorded_place`, and refuses a folder that is gone."""
    if place and place.startswith("./"):
        place = str(run_dir / place)
    if place and Path(place).is_absolute() and not Path(place).exists():
        raise UserError(
            f"{run_dir} holds only what it trained on top of {place}, which is gone; "
            f"put that back, or write its new place into {run_dir / RECORD}"
        )
    return place


def is_run(folder: Path) -> bool:
    """Tells whether this is a run folder or one of its checkpoints."""
    return (folder / RECORD).exists() or (folder / checkpoints.MARKER).exists()


def choose_checkpoint(folder: Path, which: str = "last") -> tuple[Path, int]:
    """Gives the run folder, and the step of its `last`, `best` or numbered checkpoint, or of this checkpoint."""
    if progress := Progress.find(folder):
        return folder.resolve().parents[1], progress.step
    if not (stored := checkpoints.steps(folder)):
        raise UserError(f"{folder} has no checkpoint yet")
    choices = {str(step): step for step in stored} | {"last": stored[-1]}
    if which not in choices and (
        winner := checkpoints.best(checkpoints.saved(folder), read_record(folder).best_metric)
    ):
        choices["best"] = winner.step
    if which not in choices:
        raise UserError(f"{folder} has no checkpoint {which}; it has {', '.join(choices)}")
    return folder, choices[which]


def with_checkpoint(start: ModelSource, record: ModelRecord, run_dir: Path, step: int) -> ModelSource:
    """`start` is what the run started from, as its record names it."""
    # A base opened without its weights has no sample, and nothing to compare.
    if start.origin.sample and not start.has_fingerprint(record.fingerprint):
        now = f"{start.origin.base} and its adapter" if record.adapter else start.origin.base
        places = " + ".join(filter(None, (record.base, record.tower, record.adapter)))
        raise UserError(
            f"{run_dir} was trained from other weights than those now in {now}; {run_dir / RECORD} names {places}"
        )
    folder = checkpoints.folder_of(run_dir, step)
    console.say(f"Using the checkpoint of step {step}: {folder}")
    try:
        checkpoints.verify(folder, [checkpoints.TRAINED])
    except Damaged as error:
        others = ", ".join(str(other) for other in checkpoints.steps(run_dir) if other != step)
        advice = f"Restore it, or use another checkpoint: {others}" if others else "Restore it"
        raise UserError(f"{error}. {advice}") from None
    trained = orbax.open_tensors(folder / checkpoints.ARRAYS, checkpoints.TRAINED)
    progress, config, usage = Progress.read(folder), _run_config(run_dir), record.usage
    if record.format == 1:
        usage = upgrade.trained_usage(usage, record.spec, run_dir, config.get("grpo", {}).get("group"))
    if fit := progress.fit:
        usage = Calibration(usage=fit["settings"], fits=(Fit(**fit),)).applied_to(usage, folder / checkpoints.MARKER)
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


def _training(config: dict[str, Any], progress: Progress) -> Training:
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


class TrainingVideos(StoredFile):
    """This lists the videos that a model was trained on, so that an evaluation on them can say so."""

    FILE: ClassVar = formats.TRAINING_VIDEOS
    videos: tuple[str, ...] = ()
    """Each is a digest of a file's name and size, which needs no read and shows no name."""


def _digest(name: str, size: int) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((PurePath(name).name, size)).encode())


def video_digest(path: Path) -> str:
    """A folder of images has size 0, as it does in a probe."""
    return _digest(path.name, path.stat().st_size if path.is_file() else 0)


def video_digests(probes: Mapping[str, Mapping[str, Any]], names: Iterable[tuple[str, str]]) -> set[str]:
    """`probes` are what a run found in each data set's videos, and each of `names` is a data set and a video."""
    found = ((name, probes[dataset][name]) for dataset, name in names)
    return {_digest(name, ProbedVideo(*probe).size) for name, probe in found if not isinstance(probe, str)}


def read_training_videos(folder: Path | None) -> set[str]:
    """A run of format 1 has only its probes, which also cover the videos that it held out for validation."""
    if folder and (stored := TrainingVideos.find(folder)):
        return set(stored.videos)
    if folder and (folder / upgrade.PROBES).exists():
        probes = read_versioned(folder / upgrade.PROBES, VIDEOS_FORMAT).get("train", {})
        return video_digests(probes, ((dataset, name) for dataset in probes for name in probes[dataset]))
    return set()


def write_training_videos(folder: Path, videos: set[str]) -> None:
    if videos:
        TrainingVideos(videos=tuple(sorted(videos))).write(folder)


def _run_config(run_dir: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(read_text(run_dir / CONFIG)))
    except (UserError, yaml.YAMLError, TypeError, ValueError):  # The weights are of use without it.
        return {}
