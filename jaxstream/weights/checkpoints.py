"""A run's checkpoints. A folder counts once its `checkpoint.json` exists, which is written last.

Orbax's CheckpointManager does not fit. It judges a step whole by its own marker, which stored runs have only within
`arrays/`, and it takes a step's metrics only as it saves, whereas a resumed run may validate a stored step.
"""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from jaxstream import console, runtime
from jaxstream.config import CheckpointSettings
from jaxstream.errors import UserError, listing
from jaxstream.weights import formats, orbax, upgrade
from jaxstream.weights.formats import Damaged, StoredFile

FOLDER = "checkpoints"
MARKER = "checkpoint.json"
ARRAYS = "arrays"
TRAINED = "trained"
BRANCHES = (TRAINED, "first_moments", "second_moments")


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
    """This says how long the history in `trainer_state.json` was."""
    event_bytes: int = 0
    """Stored checkpoints have this field, which nothing reads."""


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
