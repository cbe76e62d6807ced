"""Opens whatever a user names as a model, with its calibration, or with the new parts that a run will train."""

import math
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxstream import console
from jaxstream.config import ModelSettings
from jaxstream.errors import UserError, option
from jaxstream.model.layers import Shape
from jaxstream.model.network import parameter_shapes
from jaxstream.weights import checkpoints, hf, orbax, peft, runs
from jaxstream.weights.calibration import Calibration, Fit
from jaxstream.weights.formats import ADAPTER_CONFIG, CONFIG
from jaxstream.weights.hub import local_folder
from jaxstream.weights.source import Description, ModelSource
from jaxstream.weights.tensors import LazyTensor

Place = str | os.PathLike[str]


def open_model(
    model: Place, checkpoint: str = "last", *, tower: Place | None = None, adapter: Place | None = None
) -> ModelSource:
    """Opens a run, one of its checkpoints, a converted folder, or a base, export or adapter by folder or hub id."""
    source = open_uncalibrated(model, checkpoint, tower=tower, adapter=adapter)
    if source.checkpoint:  # A checkpoint may have a calibration of its own, beside the one in its run's folder.
        folders = [source.checkpoint.parents[1], source.checkpoint]
    else:
        folders = [local_folder(os.fspath(adapter or model), weights=False)]
    for folder in folders:
        usage = _calibration_for(source, folder).applied_to(source.usage, folder / Calibration.FILE)
        source = replace(source, usage=usage)
    return source


def open_uncalibrated(
    model: Place, checkpoint: str = "last", *, tower: Place | None = None, adapter: Place | None = None
) -> ModelSource:
    named = os.fspath(adapter or model)
    folder = _adapter_folder(named) if adapter else local_folder(named, weights=False)
    if checkpoint != "last" and not (folder / runs.RECORD).exists():
        raise UserError(f"{named} is not a run folder, so it has no checkpoint {checkpoint}")
    if not adapter and _needs_base(folder):
        base, own_tower = _base_of(folder)
        return open_start(base, tower or own_tower, named, checkpoint=checkpoint)
    return open_start(model, tower, adapter, checkpoint=checkpoint)


def resolve(settings: ModelSettings) -> ModelSettings:
    """If `settings` name no base, this fills in the base and the tower that their adapter was trained on."""
    if settings.base:
        return settings
    if not settings.adapter:
        raise UserError(
            "there is no model to start from; set model.adapter=ID_OR_DIR to continue an adapter or a run, "
            "or model.base=ID_OR_DIR"
        )
    base, tower = _base_of(_adapter_folder(settings.adapter))
    return settings.replace(base=base, tower=settings.tower or tower)


def has_tower(base: str) -> bool:
    return _open_base(base, None, weights=False, whole=False, may_hold_adapter=True).spec.tower is not None


def open_start(
    base: Place,
    tower: Place | None = None,
    adapter: Place | None = None,
    *,
    weights: bool = True,
    checkpoint: str = "last",
    whole: bool = True,
) -> ModelSource:
    """Opens what a run starts from. `adapter` is a PEFT adapter, a run folder or one of its checkpoints.

    Without `weights` the base's are neither fetched nor read. An adapter's are, as they name its heads.
    `whole` is as in a run's record.
    """
    base, tower = os.fspath(base), os.fspath(tower) if tower else None
    if not adapter:
        return _open_base(base, tower, weights, whole, may_hold_adapter=not whole)
    folder = _adapter_folder(os.fspath(adapter))
    if runs.is_run(folder):
        run_dir, step = runs.choose_checkpoint(folder, checkpoint)
        record = runs.read_record(run_dir)
        start = open_start(base, tower, runs.locate(record.adapter, run_dir), weights=weights, whole=record.whole)
        return runs.with_checkpoint(start, record, run_dir, step)
    peft.read_config(folder)  # This refuses what it can before a large base is fetched.
    start = _open_base(base, tower, weights, whole, may_hold_adapter=True)
    return peft.with_adapter(start, local_folder(os.fspath(adapter)), whole=whole)


def _open_base(base: str, tower: str | None, weights: bool, whole: bool, may_hold_adapter: bool) -> ModelSource:
    folder = local_folder(base, weights=False)
    if may_hold_adapter or not peft.is_adapter(folder):
        if (described := Description.find(folder)) and described.kind == "jaxstream":
            if tower:
                raise UserError(
                    f"{base} is converted, so {tower} cannot be added; convert its base with {option('tower', tower)}"
                )
            return orbax.open_converted(folder, described)
        if (folder / CONFIG).exists():
            return hf.open_base(base, tower, weights=weights, whole=whole)
    if _needs_base(folder):
        raise UserError(f"{base} is an adapter or a run, not a base; give it as model.adapter or {option('adapter')}")
    raise UserError(f"{base} holds no model: it has no {CONFIG}, {ADAPTER_CONFIG} or {runs.RECORD}")


def _needs_base(folder: Path) -> bool:
    return runs.is_run(folder) or peft.is_adapter(folder)


def _adapter_folder(adapter: str) -> Path:
    if not _needs_base(folder := local_folder(adapter, weights=False)):
        raise UserError(
            f"{adapter} is neither a PEFT adapter (it has no {ADAPTER_CONFIG}) nor a run (it has no "
            f"{runs.RECORD}); a whole model goes in as the base"
        )
    return folder


def _base_of(folder: Path) -> tuple[str, str | None]:
    if not runs.is_run(folder):
        return peft.named_base(folder)
    run_dir, _ = runs.choose_checkpoint(folder)
    record = runs.read_record(run_dir)
    return str(runs.locate(record.base, run_dir)), runs.locate(record.tower, run_dir)


def _calibration_for(source: ModelSource, folder: Path, quiet: bool = False) -> Calibration:
    """Reads the calibration in `folder`, and drops its fits if they were made for other weights."""
    path = folder / Calibration.FILE
    stored = Calibration.find(folder) or Calibration(usage={})
    if stored.weights:
        suits = source.has_fingerprint(stored.weights)
    else:  # Format 1 names no weights, but it cannot have been fitted to any that were written after it.
        suits = not stored.fits or _written_at(source, folder) <= path.stat().st_mtime
    if not (suits or quiet):
        console.say(f"{path} was fitted to other weights, so its fitted settings are not used; calibrate again")
    return stored if suits else stored.without_fits()


def _written_at(source: ModelSource, folder: Path) -> float:
    """Weights in a later format are newer than any calibration of format 1, even one whose file has been copied."""
    stored = checkpoints.Progress.read(source.checkpoint) if source.checkpoint else Description.find(folder)
    if stored and stored.format > 1:
        return math.inf
    return orbax.written_at(source.checkpoint / checkpoints.ARRAYS) if source.checkpoint else 0


def save_calibration(source: ModelSource, folder: Path, fit: Fit) -> None:
    _calibration_for(source, folder, quiet=True).save_with(fit, source.fingerprint(), folder)


def bind_calibration(folder: Path) -> None:
    """Writes the fingerprint into a calibration of format 1. Call this before the model's weights are replaced."""
    with suppress(UserError):  # There may be no calibration, and one that stays unbound is used for no new weights.
        if (stored := Calibration.read(folder)).fits and not stored.weights:
            source = open_uncalibrated(folder)
            if _calibration_for(source, folder, quiet=True).fits:
                Calibration(usage=stored.usage, fits=stored.fits, weights=source.fingerprint()).write(folder)


def seeded_rng(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _new_part(name: str, shapes: dict[str, Shape], seed: int) -> np.ndarray:
    """Initialises LoRA as PEFT does, a head as transformers does, and a linear layer as PyTorch does."""
    rng, shape = seeded_rng(seed, name), shapes[name]
    if name.endswith("lora_B"):
        return np.zeros(shape)
    if name.startswith("heads."):
        return rng.normal(0, 0.02, shape)
    bound = shapes[name.replace(".bias", ".weight")][-1] ** -0.5
    return rng.uniform(-bound, bound, shape)


def with_new_parts(source: ModelSource, settings: ModelSettings, seed: int) -> ModelSource:
    """Gives the model that `settings` train. What the source already has, such as an adapter's parts, stays."""
    if source.spec.decoder.tied and "lm_head" in settings.train:
        source = source.untied()
    spec = source.spec
    if spec.tower and not source.has_projector and "projector" not in settings.train:
        raise UserError("this base has no projector, so model.train must include projector")
    chosen = settings.model_dump(include=set(spec.options), exclude_none=True)
    if not spec.heads and not (source.origin.training and source.has_projector):
        spec = spec.replace(**{name: x for name, x in chosen.items() if x != "auto"})  # `auto` keeps the base's.
    if settings.tokens_per_frame:  # No recipe sets this, so it also changes a trained model.
        if "tokens_per_frame" not in chosen:
            raise UserError(
                f"model.tokens_per_frame is for Qwen2.5-VL and Qwen3-VL, and {source.origin.base} is neither"
            )
        spec = spec.replace(tokens_per_frame=settings.tokens_per_frame)
    if spec.tower and "heads" in settings.train:
        wanted = {name: kind for name, kind in settings.heads.items() if kind}
        spec = spec.replace(heads=tuple((wanted | dict(spec.heads)).items()))
    if "lora" in settings.train:
        spec = spec.replace(lora=(spec.lora or settings.lora).replace(dropout=settings.lora.dropout))
    shapes = parameter_shapes(spec)
    new = {name: _new_part(name, shapes, seed).astype(np.float32) for name in shapes if name not in source.tensors}
    return replace(source, spec=spec, tensors={**source.tensors, **{name: LazyTensor.of(x) for name, x in new.items()}})
