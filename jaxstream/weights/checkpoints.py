"""A run's checkpoints. A folder counts once its `checkpoint.json` exists, which is written last."""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream import console, runtime
from jaxstream.config import CheckpointSettings, Settings, validated
from jaxstream.errors import UserError, listing
from jaxstream.files import read_versioned, write_json
from jaxstream.weights import checksums, orbax_io
from jaxstream.weights.checksums import Damaged

FORMAT = 2
FOLDER = "checkpoints"
MARKER = "checkpoint.json"
ARRAYS = "arrays"
TRAINED = "trained"
BRANCHES = (TRAINED, "first_moments", "second_moments")


class Progress(Settings):
    """All that a run needs, beside its arrays, to go on as if it had never stopped."""

    format: int = FORMAT
    step: int = 0
    """Steps done. The plan fixes each step's examples, so this is also the position in the data."""
    validation: dict[str, float] | None = None
    """The metrics of these weights, if they were validated."""
    fit: dict[str, Any] | None = None
    """The score's weights, if that validation found better ones than relevance alone, as a calibration holds them."""
    bad_steps: int = 0
    bad_steps_in_a_row: int = 0
    failed_examples: int = 0
    history_entries: int = 0
    event_bytes: int = 0
    """How long `trainer_state.json`'s history and the TensorBoard file were."""


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / FOLDER / f"step-{step:06d}"


def _folders(run_dir: Path) -> list[Path]:
    """Those that the run made. A copy that a user keeps under another name is left alone."""
    return [folder for folder in (run_dir / FOLDER).glob("step-*") if re.fullmatch(r"step-\d{6,}", folder.name)]


def read_progress(folder: Path) -> Progress:
    return validated(Progress, read_versioned(folder / MARKER, FORMAT), folder / MARKER)


def steps(run_dir: Path) -> list[int]:
    """Of the whole checkpoints, oldest first. None of their files is read, so a damaged one is listed too."""
    return sorted(int(x.name.removeprefix("step-")) for x in _folders(run_dir) if (x / MARKER).exists())


def saved(run_dir: Path) -> list[Progress]:
    """The whole checkpoints, oldest first."""
    return [read_progress(folder_of(run_dir, step)) for step in steps(run_dir)]


def verify(folder: Path, branches: Iterable[str]) -> None:
    """Raises Damaged. Format 1 has no checksums, so the arrays of its `branches` must at least be whole and finite."""
    checksums.check_json(folder / MARKER)
    if checksums.verify(folder, folder / ARRAYS):
        return
    try:
        arrays = [item for branch in branches for item in orbax_io.open_sliceable(folder / ARRAYS, branch).items()]
        spoiled = next((name for name, array in arrays if not np.isfinite(array.read(())).all()), None)
    except UserError as error:
        raise Damaged(f"{folder} is damaged: {error}") from None
    if spoiled:
        raise Damaged(f"{folder} is damaged: {spoiled} holds values that are not finite")


def last_sound(run_dir: Path) -> tuple[Progress | None, dict[Path, str]]:
    """The newest checkpoint that is still as it was written, and what is wrong with each one passed over."""
    sound, damaged = None, {}
    for folder in (folder_of(run_dir, step) for step in reversed(steps(run_dir))):
        try:
            checksums.check_json(folder / MARKER)
            if sound is None:
                progress = read_progress(folder)  # a later format is refused here, and not taken for damage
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
        (folder / MARKER).unlink()
        shutil.rmtree(folder)


def best(candidates: list[Progress], metric: str | None) -> Progress | None:
    """Losses are best when low, and every other metric when high."""
    sign = 1 if metric and metric.split("/")[-1].startswith("loss") else -1
    scored = [(sign * c.validation[metric], -c.step, c) for c in candidates if c.validation and metric in c.validation]
    return min(scored, key=lambda entry: entry[:2])[2] if scored else None


def restore(run_dir: Path, step: int, like: Any) -> Any:
    return orbax_io.restore(folder_of(run_dir, step) / ARRAYS, like)


class Saver:
    """Saves in the background, and deletes an old checkpoint only when a newer one is whole."""

    def __init__(self, run_dir: Path, settings: CheckpointSettings, resumed_step: int | None) -> None:
        self._run_dir, self._settings, self._last_step = run_dir, settings, resumed_step
        self._writer = orbax_io.Writer()
        self._best = best(saved(run_dir), settings.best)
        self.check, self.wait = self._writer.check, self._writer.wait

    def beats_best(self, progress: Progress) -> bool:
        return best([*filter(None, [self._best]), progress], self._settings.best) is progress

    def save(self, arrays: Any, progress: Progress) -> None:
        folder = folder_of(self._run_dir, progress.step)
        if self.beats_best(progress):
            self._best = progress

        def finish() -> None:
            write_json(folder / MARKER, progress.model_dump())
            self._prune()

        def seal() -> None:
            checksums.add(folder, orbax_io.files(folder / ARRAYS))
            finish()

        if progress.step != self._last_step:
            self._writer.save(folder / ARRAYS, arrays, seal)
        else:  # the arrays are there, and only their validation is new
            self.wait()
            if runtime.is_first_host():
                finish()
        self._last_step = progress.step

    def _prune(self) -> None:
        whole = saved(self._run_dir)
        kept = [*whole[-self._settings.keep :], best(whole, self._settings.best)]
        for progress in whole:
            if progress not in kept:
                (folder_of(self._run_dir, progress.step) / MARKER).unlink()
        remove_unfinished(self._run_dir)


def remove_unfinished(run_dir: Path) -> None:
    for folder in _folders(run_dir):
        if not (folder / MARKER).exists():
            shutil.rmtree(folder)
