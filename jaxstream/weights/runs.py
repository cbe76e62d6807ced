"""The model that a run folder holds: its base, and a checkpoint's trained weights on top."""

from dataclasses import replace
from pathlib import Path

import pydantic

from jaxstream import cli
from jaxstream.config import Settings, Usage
from jaxstream.errors import UserError
from jaxstream.files import check_format, read_json
from jaxstream.model.spec import ModelSpec
from jaxstream.weights import checkpoints, orbax_io
from jaxstream.weights.source import Source

FORMAT = 1
RECORD = "model.json"


class ModelRecord(Settings):
    """A run's `model.json`. Checkpoints hold only what trains, and this says where the rest is."""

    format: int = FORMAT
    base: str
    tower: str | None
    adapter: str | None
    """Each is a hub id, an absolute path, or a path within the run folder that starts with `./`."""
    fingerprint: str
    """Of those three together."""
    spec: ModelSpec
    usage: Usage
    best_metric: str | None

    def places(self, run_dir: Path) -> list[str | None]:
        named = (self.base, self.tower, self.adapter)
        return [str(run_dir / place) if place and place.startswith("./") else place for place in named]


def recorded_place(source: str, run_dir: Path) -> str:
    """Names a model so that it is found from any working directory, and after the run folder moves."""
    path, run_dir = Path(source).expanduser().resolve(), run_dir.resolve()
    if not path.is_dir():
        return source
    return f"./{path.relative_to(run_dir)}" if path.is_relative_to(run_dir) else str(path)


def is_run(folder: Path) -> bool:
    """Whether this is a run folder or one of its checkpoints."""
    return (folder / RECORD).exists() or (folder / checkpoints.MARKER).exists()


def read_record(run_dir: Path) -> ModelRecord:
    stored = read_json(run_dir / RECORD)
    check_format(run_dir / RECORD, stored.get("format"), FORMAT)
    try:
        return ModelRecord.model_validate(stored)
    except pydantic.ValidationError as error:
        raise UserError(f"{run_dir / RECORD} is damaged: {error}") from None


def choose_checkpoint(folder: Path, which: str = "last") -> tuple[Path, checkpoints.Progress]:
    """The run folder, and its `last` or `best` checkpoint or that of a step. A checkpoint's folder names itself."""
    if (folder / checkpoints.MARKER).exists():
        return folder.resolve().parents[1], checkpoints.read_progress(folder)
    saved = checkpoints.saved(folder)
    if not saved:
        raise UserError(f"{folder} has no checkpoint yet")
    choices = {str(progress.step): progress for progress in saved} | {"last": saved[-1]}
    if best := checkpoints.best(saved, read_record(folder).best_metric):
        choices["best"] = best
    if which not in choices:
        raise UserError(f"{folder} has no checkpoint {which}; it has {', '.join(choices)}")
    return folder, choices[which]


def with_checkpoint(start: Source, run_dir: Path, step: int) -> Source:
    """`start` is what the run started from, as its record names it."""
    record, folder = read_record(run_dir), checkpoints.folder_of(run_dir, step)
    if start.fingerprint() != record.fingerprint:
        places = " + ".join(filter(None, record.places(run_dir)))
        raise UserError(
            f"{places} is no longer the model that {run_dir} was trained from; see {run_dir / RECORD}"
        )
    cli.say(f"Using the checkpoint of step {step}: {folder}")
    trained = orbax_io.open_tensors(folder / checkpoints.ARRAYS, "trained")
    return replace(start, spec=record.spec, usage=record.usage, tensors={**start.tensors, **trained})
