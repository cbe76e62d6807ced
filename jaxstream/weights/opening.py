"""Opens whatever a user names as a model."""

from contextlib import suppress
from pathlib import Path

from jaxstream.config import ModelSettings
from jaxstream.errors import UserError
from jaxstream.weights import adapter_config, calibrating, calibration_file, runs
from jaxstream.weights.adapter import is_adapter, named_base, with_adapter
from jaxstream.weights.base import open_base
from jaxstream.weights.converted import open_converted
from jaxstream.weights.description import read_description
from jaxstream.weights.hub import local_folder
from jaxstream.weights.source import ModelSource

Place = str | Path


def resolve(settings: ModelSettings) -> ModelSettings:
    """`settings` with a base: if they name none, the base and tower that their adapter was trained on."""
    if settings.base:
        return settings
    if not settings.adapter:
        raise UserError(
            "there is no model to start from; set model.adapter=ID_OR_DIR to continue an adapter or a run, "
            "or model.base=ID_OR_DIR"
        )
    base, tower = _base_of(_adapter_folder(settings.adapter, weights=False))
    return settings.model_copy(update={"base": base, "tower": settings.tower or tower})


def open_start(
    base: Place,
    tower: Place | None = None,
    adapter: Place | None = None,
    *,
    weights: bool = True,
    checkpoint: str = "last",
    whole: bool = True,
) -> ModelSource:
    """What a run starts from. `adapter` is a PEFT adapter, a run folder or one of its checkpoints.

    Without `weights` the base's are neither fetched nor read. An adapter's are, as they name its heads.
    `whole` is as in a run's record.
    """
    if not adapter:
        if whole and is_adapter(local_folder(base, weights=False)):
            raise UserError(f"{base} holds an adapter, not a base; give it as model.adapter or --adapter")
        return _open_base(base, tower, weights, whole)
    folder = _adapter_folder(adapter, weights=True)
    if not runs.is_run(folder):
        adapter_config.read(folder)  # refuses what it can before a large base is fetched
        return with_adapter(_open_base(base, tower, weights, whole), folder, whole=whole)
    run_dir, step = runs.choose_checkpoint(folder, checkpoint)
    record = runs.read_record(run_dir)
    earlier = _still_there(record.places(run_dir)[2], run_dir)
    start = open_start(base, tower, earlier, weights=weights, whole=record.whole)
    return runs.with_checkpoint(start, run_dir, step)


def open_model(
    model: Place, checkpoint: str = "last", *, tower: Place | None = None, adapter: Place | None = None
) -> ModelSource:
    """A run, one of its checkpoints, a converted folder, or a base, export or adapter by folder or id."""
    source = open_uncalibrated(model, checkpoint, tower=tower, adapter=adapter)
    if not source.checkpoint:
        return calibrating.calibrated(source, local_folder(adapter or model, weights=False))
    # A checkpoint may have a calibration of its own, beside the one in its run's folder.
    return calibrating.calibrated(calibrating.calibrated(source, source.checkpoint.parents[1]), source.checkpoint)


def open_uncalibrated(
    model: Place, checkpoint: str = "last", *, tower: Place | None = None, adapter: Place | None = None
) -> ModelSource:
    folder = _adapter_folder(adapter, weights=False) if adapter else local_folder(model, weights=False)
    if checkpoint != "last" and not (folder / runs.RECORD).exists():
        raise UserError(f"{adapter or model} is not a run folder, so it has no checkpoint {checkpoint}")
    if not adapter and _needs_base(folder):
        base, own_tower = _base_of(folder)
        model, tower, adapter = base, tower or own_tower, model
    return open_start(model, tower, adapter, checkpoint=checkpoint)


def bind_calibration(folder: Path) -> None:
    """Call it before a model's weights are replaced: a calibration of format 1 does not name them itself."""
    if (folder / calibration_file.NAME).exists():
        with suppress(UserError):  # one that stays unbound is used for no new weights
            if (calibration := calibration_file.read(folder)).fits and not calibration.weights:
                calibrating.bind(open_uncalibrated(folder), folder)


def _needs_base(folder: Path) -> bool:
    return runs.is_run(folder) or is_adapter(folder)


def _adapter_folder(adapter: Place, *, weights: bool) -> Path:
    if not _needs_base(local_folder(adapter, weights=False)):
        raise UserError(
            f"{adapter} is neither a PEFT adapter (it has no {adapter_config.FILE}) nor a run (it has no "
            f"{runs.RECORD}); a whole model goes in as the base"
        )
    return local_folder(adapter, weights=weights)


def _base_of(folder: Path) -> tuple[str, str | None]:
    if not runs.is_run(folder):
        return named_base(folder)
    run_dir, _ = runs.choose_checkpoint(folder)
    base, tower, _ = runs.read_record(run_dir).places(run_dir)
    return str(_still_there(base, run_dir)), _still_there(tower, run_dir)


def _still_there(place: str | None, run_dir: Path) -> str | None:
    if place and Path(place).is_absolute() and not Path(place).exists():
        raise UserError(
            f"{run_dir} holds only what it trained on top of {place}, which is gone; "
            f"put that back, or write its new place into {run_dir / runs.RECORD}"
        )
    return place


def _open_base(base: Place, tower: Place | None, weights: bool, whole: bool) -> ModelSource:
    folder = local_folder(base, weights=False)
    described = read_description(folder)
    if described and described.kind == "jaxstream":
        if tower:
            raise UserError(f"{base} is converted, so {tower} cannot be added; convert its base with --tower")
        return open_converted(folder, described)
    if (folder / "config.json").exists():
        return open_base(base, tower, weights=weights, whole=whole)
    if _needs_base(folder):
        raise UserError(f"{base} is an adapter or a run, not a base; give it as model.adapter or --adapter")
    raise UserError(f"{base} holds no model: it has no config.json, {adapter_config.FILE} or {runs.RECORD}")
