"""A run's checkpoints: saves them, picks one, and opens it on top of what the run started from.

A checkpoint counts once its `checkpoint.json` exists, which is written last. Orbax's CheckpointManager does not fit.
It judges a step whole by its own marker, which stored runs have only within `arrays/`, and it takes a step's metrics
only as it saves, whereas a resumed run may validate a stored step.
"""

import math
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, ClassVar

import xxhash
import yaml

from jaxstream import console, recipes, runtime
from jaxstream.config import CheckpointSettings, Usage
from jaxstream.data.corpus import VIDEOS_FORMAT
from jaxstream.errors import UserError, listing
from jaxstream.files import expanded, read_text, read_versioned
from jaxstream.model.backbones import StoredSpec
from jaxstream.weights import formats, orbax, upgrade
from jaxstream.weights.calibration import Calibration, Fit
from jaxstream.weights.formats import Damaged, StoredFile
from jaxstream.weights.source import ModelSource, Training

RECORD = "model.json"
CONFIG = "config.yaml"
STATE = formats.STATE
FOLDER = "checkpoints"
MARKER = "checkpoint.json"
ARRAYS = "arrays"
TRAINED = "trained"
BRANCHES = (TRAINED, "first_moments", "second_moments")

_CARD_SETTINGS = ("seed", "examples_per_step", "model.train", "loss.", "optimizer.")


class Progress(StoredFile):
    """This is all that a run needs, beside its arrays, to go on as if it had never stopped."""

    FILE: ClassVar = MARKER
    format: int = 2
    step: int = 0
    """This counts the steps that are done. The plan fixes their examples, so it is also the position in the data."""
    validation: dict[str, float] | None = None
    """These are the metrics of these weights, if they were validated."""
    fit: dict[str, Any] | None = None
    """This holds the score's weights, if that validation found better ones than relevance alone."""
    bad_steps: int = 0
    bad_steps_in_a_row: int = 0
    failed_examples: int = 0
    history_entries: int = 0
    event_bytes: int = 0
    """These two say how long `trainer_state.json`'s history and the TensorBoard file were."""


read_progress = Progress.read


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / FOLDER / f"step-{step:06d}"


def _folders(run_dir: Path) -> list[Path]:
    """Lists the folders that the run made. A copy that a user keeps under another name is left alone."""
    return [folder for folder in (run_dir / FOLDER).glob("step-*") if re.fullmatch(r"step-\d{6,}", folder.name)]


def steps(run_dir: Path) -> list[int]:
    """Lists the steps of the whole checkpoints, oldest first. No file is read, so a damaged one is listed too."""
    return sorted(int(x.name.removeprefix("step-")) for x in _folders(run_dir) if (x / MARKER).exists())


def saved(run_dir: Path) -> list[Progress]:
    """Reads the progress of each whole checkpoint, oldest first."""
    return [Progress.read(folder_of(run_dir, step)) for step in steps(run_dir)]


def verify(folder: Path, branches: Iterable[str]) -> None:
    """Raises Damaged. Format 1 has no checksums, so the arrays of its `branches` must at least be whole and finite."""
    formats.check_json(folder / MARKER)
    if formats.verify_checksums(folder, folder / ARRAYS):
        return
    try:
        for branch in branches:
            for name, tensor in orbax.open_sliceable(folder / ARRAYS, branch).items():
                upgrade.checked_finite(tensor, name, folder).read(())
    except Damaged:
        raise
    except UserError as error:
        raise Damaged(f"{folder} is damaged: {error}") from None


def last_sound(run_dir: Path) -> tuple[Progress | None, dict[Path, str]]:
    """Finds the newest checkpoint that is still as it was written, and what is wrong with each one passed over."""
    sound, damaged = None, {}
    for folder in (folder_of(run_dir, step) for step in reversed(steps(run_dir))):
        try:
            formats.check_json(folder / MARKER)
            if sound is None:
                progress = Progress.read(folder)  # A later format is refused here, and not taken for damage.
                verify(folder, BRANCHES)
                sound = progress
        except Damaged as error:
            damaged[folder] = str(error)
    if damaged and sound is None:
        title = f"{run_dir} has no sound checkpoint. Restore one, or delete {run_dir / FOLDER} to start again:"
        raise UserError(listing(title, damaged.values()))
    return sound, damaged


def discard(damaged: Mapping[Path, str]) -> None:
    """Makes room for the checkpoints that the run will write again."""
    for folder, cause in damaged.items():
        console.say(f"{cause}. That checkpoint is deleted.")
        _delete(folder)


def _delete(folder: Path) -> None:
    """The marker goes first, so that a kill cannot leave half a checkpoint that counts."""
    (folder / MARKER).unlink()
    shutil.rmtree(folder)


def remove_unfinished(run_dir: Path) -> None:
    for folder in _folders(run_dir):
        if not (folder / MARKER).exists():
            shutil.rmtree(folder)


def best(candidates: list[Progress], metric: str | None) -> Progress | None:
    """Losses are best when low, and every other metric when high. The later step wins a tie."""
    sign = 1 if metric and metric.split("/")[-1].startswith("loss") else -1
    scored = [(sign * c.validation[metric], -c.step, c) for c in candidates if c.validation and metric in c.validation]
    return min(scored, key=lambda entry: entry[:2])[2] if scored else None


def restore(run_dir: Path, step: int, like: Any) -> Any:
    return orbax.restore(folder_of(run_dir, step) / ARRAYS, like)


class Saver:
    """Saves in the background, and deletes an old checkpoint only when a newer one is whole."""

    def __init__(self, run_dir: Path, settings: CheckpointSettings, resumed_step: int | None) -> None:
        self._run_dir, self._settings, self._last_step = run_dir, settings, resumed_step
        self._writer = orbax.AsyncWriter()
        self._best = best(saved(run_dir), settings.best)
        self.check, self.wait = self._writer.check, self._writer.wait

    def beats_best(self, progress: Progress) -> bool:
        return best([self._best, progress] if self._best else [progress], self._settings.best) is progress

    def save(self, arrays: Any, progress: Progress) -> None:
        folder = folder_of(self._run_dir, progress.step)
        if self.beats_best(progress):
            self._best = progress

        def on_written() -> None:
            orbax.add_checksums(folder, folder / ARRAYS)
            self._commit(progress)

        if progress.step != self._last_step:
            self._writer.save(folder / ARRAYS, arrays, on_written)
        else:  # The arrays are there, and only their validation is new.
            self.wait()
            if runtime.is_first_host():
                self._commit(progress)
        self._last_step = progress.step

    def _commit(self, progress: Progress) -> None:
        """Marks a checkpoint as whole, and then keeps only the last few and the best."""
        progress.write(folder_of(self._run_dir, progress.step))
        whole = saved(self._run_dir)
        for old in whole[: -self._settings.keep]:
            if old is not best(whole, self._settings.best):
                _delete(folder_of(self._run_dir, old.step))
        remove_unfinished(self._run_dir)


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
    return (folder / RECORD).exists() or (folder / MARKER).exists()


def choose_checkpoint(folder: Path, which: str = "last") -> tuple[Path, int]:
    """Gives the run folder, and the step of its `last`, `best` or numbered checkpoint, or of this checkpoint."""
    if progress := Progress.find(folder):
        return folder.resolve().parents[1], progress.step
    if not (stored := steps(folder)):
        raise UserError(f"{folder} has no checkpoint yet")
    choices = {str(step): step for step in stored} | {"last": stored[-1]}
    if which not in choices and (winner := best(saved(folder), read_record(folder).best_metric)):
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
    folder = folder_of(run_dir, step)
    console.say(f"Using the checkpoint of step {step}: {folder}")
    try:
        verify(folder, [TRAINED])
    except Damaged as error:
        others = ", ".join(str(other) for other in steps(run_dir) if other != step)
        advice = f"Restore it, or use another checkpoint: {others}" if others else "Restore it"
        raise UserError(f"{error}. {advice}") from None
    trained = orbax.open_tensors(folder / ARRAYS, TRAINED)
    progress, config, usage = Progress.read(folder), _run_config(run_dir), record.usage
    if record.format == 1:
        usage = upgrade.trained_usage(usage, record.spec, run_dir, config.get("grpo", {}).get("group"))
    if fit := progress.fit:
        usage = Calibration(usage=fit["settings"], fits=(Fit(**fit),)).applied_to(usage, folder / MARKER)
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


def _run_config(run_dir: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(read_text(run_dir / CONFIG)))
    except (UserError, yaml.YAMLError, TypeError, ValueError):  # The weights are of use without it.
        return {}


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
    return {_digest(name, probe[-1]) for name, probe in found if not isinstance(probe, str)}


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
