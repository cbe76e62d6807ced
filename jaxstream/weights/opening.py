"""Opens whatever a user names as a model."""

from pathlib import Path

from jaxstream.weights import runs
from jaxstream.weights.base import open_base
from jaxstream.weights.source import Source


def open_start(
    base: str, tower: str | None = None, adapter: str | None = None, *, weights: bool = True
) -> Source:
    """What a run starts from."""
    return open_base(base, tower, weights=weights)


def open_model(model: str | Path, checkpoint: str = "last") -> Source:
    """A run folder or one of its checkpoints, a converted folder, or Hugging Face files by folder or hub id."""
    folder = Path(model).expanduser()
    if not runs.is_run(folder):
        return open_start(str(model))
    run_dir, progress = runs.choose_checkpoint(folder, checkpoint)
    base, tower, adapter = runs.read_record(run_dir).places(run_dir)
    return runs.with_checkpoint(open_start(str(base), tower, adapter), run_dir, progress.step)
