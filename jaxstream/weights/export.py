"""Writes an opened model in one of the three formats, a tensor at a time, with its model card.

Its folder has one writer at a time, holds a model that is whole or absent, and loses no other file.
"""

import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import yaml

from jaxstream import console, files
from jaxstream.config import Target
from jaxstream.errors import UserError, option
from jaxstream.files import PARTIAL_SUFFIX, expanded, read_object, write_json, write_text
from jaxstream.weights import checkpoints, formats, hf, orbax, peft, upgrade
from jaxstream.weights.formats import STATE
from jaxstream.weights.hub import is_hub_id
from jaxstream.weights.source import Description, ModelSource

KEPT = "replaced"
"""This subfolder takes files that are in a conversion's way, and that no conversion wrote as they are."""

# A folder opens as a model once it has these, so they are the first to go and the last to come.
_ENTRIES = (formats.ADAPTER_CONFIG, formats.CONFIG, formats.DESCRIPTION)
_WRITERS = {"jaxstream": orbax, "hf": hf, "peft": peft}
_LIBRARIES = {"jaxstream": "jaxstream", "hf": "transformers", "peft": "peft"}


def write(source: ModelSource, kind: Target, folder: Path, name: str, check: Callable[[], None] = lambda: None) -> None:
    """Replaces the conversion in `folder`, unless `check` raises just before. The model card calls the model `name`."""
    tensors = _WRITERS[kind].tensors_of(source)
    # A conversion of format 1 has no checksums, and new ones must not vouch for plain damage.
    if source.history and (described := Description.find(source.history)) and described.format == 1:
        tensors = {key: upgrade.checked_finite(tensor, key, source.history) for key, tensor in tensors.items()}
    size = sum(tensor.bytes for tensor in tensors.values())
    with (
        building(folder, size) as partial,
        console.progress(total=size, unit="B", unit_scale=True, desc="Converting") as bar,
    ):

        def count(array: np.ndarray) -> np.ndarray:
            bar.update(array.nbytes)
            return array

        write_card(source, kind, partial, name)
        write_json(partial / STATE, _trainer_state(source))
        _WRITERS[kind].write(source, {key: tensor.map(count) for key, tensor in tensors.items()}, partial)
        checkpoints.write_training_videos(partial, checkpoints.read_training_videos(source.history))
        check()


def _trainer_state(source: ModelSource) -> dict[str, Any]:
    """Gives the run's history up to the exported step."""
    state: dict[str, Any] = {"global_step": 0, "log_history": []}
    if source.history and (source.history / STATE).exists():
        state |= read_object(source.history / STATE)
    if training := source.origin.training:
        history = [entry for entry in state["log_history"] if entry.get("step", 0) <= training.step]
        state |= {"global_step": training.step, "log_history": history}
    return state


def _table(title: str, rows: Mapping[str, object]) -> str:
    def cell(value: object) -> str:
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return " ".join(text.replace("|", r"\|").split()) or "none"

    return "\n".join([f"| {title} | value |", "|---|---|", *(f"| {k} | {cell(v)} |" for k, v in rows.items())])


def _in_pytorch(source: ModelSource, kind: Target, name: str) -> list[str]:
    heads = ", ".join(f"`{head}_head`" for head, _ in source.spec.heads)
    if kind == "peft":
        needs = f" It needs bias-free linear modules called {heads}, or PEFT skips them." if heads else ""
        if source.origin.tower:
            needs += " It is the decoder and the tower joined into one model; the `hf` export comes assembled."
        code = (
            "from peft import PeftModel\nfrom transformers import GenerationConfig\n\n"
            f'base.generation_config = GenerationConfig.from_pretrained("{name}")  # where replies stop\n'
            f'model = PeftModel.from_pretrained(base, "{name}")'
        )
        lead = f"In PyTorch, `base` is the loaded base model, with module names in the {source.origin.names} layout."
        return [lead + needs, f"```python\n{code}\n```"]
    model = source.spec.to_config({}, ())["architectures"][0] if source.spec.tower else "AutoModelForCausalLM"
    code = f'from transformers import {model}\n\nmodel = {model}.from_pretrained("{name}")'
    beside = f" The heads ({heads}) are in `heads.safetensors`, and read the final hidden state." if heads else ""
    return [f"In PyTorch, LoRA is already merged in.{beside}", f"```python\n{code}\n```"]


def write_card(source: ModelSource, kind: Target, folder: Path, name: str) -> None:
    spec, origin, training = source.spec, source.origin, source.origin.training
    bases = [place for place in (origin.base, origin.tower) if place]
    metadata: dict[str, object] = {"library_name": _LIBRARIES[kind], "tags": ["jaxstream"]}
    if spec.tower:
        metadata["pipeline_tag"] = "video-text-to-text"
    if published := list(filter(is_hub_id, bases)):  # The hub rejects a card that gives a path here.
        metadata["base_model"] = published
    model: dict[str, object] = {
        "base": [place if is_hub_id(place) else Path(place).name for place in bases],
        "heads": [f"{head} ({head_kind})" for head, head_kind in spec.heads],
    }
    if spec.tower:
        model |= spec.model_dump(include=set(spec.options)) | {"tokens a frame": spec.geometry.tokens}
    if spec.lora:
        model["LoRA"] = f"rank {spec.lora.rank}, alpha {spec.lora.alpha:g}, on {', '.join(spec.lora.targets)}"
    blocks = [f"---\n{yaml.safe_dump(metadata)}---", f"# {Path(name).name}", _table("model", model)]
    blocks.append("## Training")
    if training:
        run = {"recipe": training.recipe, "data": training.data, "step": training.step}
        blocks += [_table("setting", run | training.settings), "## Metrics"]
        metrics = {metric: f"{value:.4g}" for metric, value in sorted(training.metrics.items())}
        blocks.append(_table("validation", metrics) if metrics else "This checkpoint was not validated.")
    else:
        blocks.append("These weights were converted, not trained, by jaxstream. Their authors give the recipe.")
    blocks.append("## Use")
    if spec.heads:
        blocks += [f'```sh\njaxstream watch {name} VIDEO --query "TEXT"\n```']
        blocks += [_table("default", source.usage.model_dump())]
    if kind != "jaxstream":
        blocks += _in_pytorch(source, kind, name)
    write_text(folder / formats.CARD, "\n\n".join([*blocks, "The base's licence applies to these weights too.\n"]))


class Manifest(formats.StoredFile):
    """This lists the files that a conversion wrote, so that the next one replaces those and no others."""

    FILE: ClassVar = "jaxstream-files.json"
    files: dict[str, list[str]]
    """Each path within the folder has the digests that show it to be unedited, if any are known."""

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Gives None if the folder holds no conversion."""
        if (folder / cls.FILE).exists():
            return cls.read(folder)
        if (old := Description.find(folder)) is None:
            return None
        # Format 1 has no manifest. Its weights are known by name, and any of its other files may have been edited.
        weights = [path for number in range(old.parts) for path in folder.glob(f"weights/part-{number:03d}/**/*")]
        others = [formats.DESCRIPTION, formats.CARD, formats.STATE]
        base_files = (formats.CONFIG, *formats.PROMPT_FILES)
        if old.kind == "jaxstream":
            others += ["tokenizer.json", *(f"original/{name}" for name in base_files)]
        elif old.kind == "peft":
            weights.append(folder / formats.ADAPTER_WEIGHTS)
            others.append(formats.ADAPTER_CONFIG)
        else:
            weights += folder.glob("model-?????-of-?????.safetensors")
            others += ["tokenizer.json", formats.INDEX, formats.HEADS, *base_files]
        unedited = {path.relative_to(folder).as_posix(): [digest(path)] for path in weights}
        return cls(files=unedited | {name: [] for name in others})


def digest(path: Path) -> str:
    """Hashes a file that a person might edit. Weights are known by their names alone."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix in (".json", ".md", ".jinja") else "unchecked"


def check_free(folder: Path, overwrite: bool, needed: Iterable[str | os.PathLike[str] | None]) -> None:
    """Only an earlier conversion may be replaced, only when asked, and never one that is `needed`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    for place in (os.fspath(place) for place in needed if place):
        if expanded(place).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{folder} holds {place}, which this model comes from; choose another folder")
    if Manifest.find(folder) is None:
        raise UserError(f"{folder} exists and is not an earlier conversion; choose another folder")
    if not overwrite:
        raise UserError(f"{folder} exists; choose another folder, or replace it with {option('overwrite', True)}")


def _workplace(folder: Path) -> Path:
    """Names a hidden folder beside `folder`. The name is fixed, so the next attempt finds what a killed one left."""
    return folder.resolve().with_name(f".{folder.resolve().name}{PARTIAL_SUFFIX}")


@contextmanager
def held(folder: Path) -> Iterator[files.Lease]:
    """Keeps other conversions away from `folder`."""
    workplace = _workplace(folder)
    advice = "another conversion is writing it, so wait for that one or choose another folder"
    try:
        with files.Lease(workplace, guarded=folder, advice=advice) as lease:
            for path in workplace.iterdir():
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                elif not path.name.startswith(files.LEASE_FILE):
                    path.unlink(missing_ok=True)
            yield lease
    finally:
        with suppress(OSError):  # It may still be in use.
            workplace.rmdir()


@contextmanager
def building(folder: Path, size: int) -> Iterator[Path]:
    """Gives a hidden folder for about `size` bytes, whose files move into `folder` once they are on disk."""
    partial = _workplace(folder) / uuid.uuid4().hex
    partial.mkdir(parents=True)
    try:
        if (free := shutil.disk_usage(partial).free) < size:
            raise UserError(f"{folder} needs {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
        yield partial
        for path in filter(Path.is_file, partial.iterdir()):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        _move_in(partial, folder.resolve())
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_in(partial: Path, folder: Path) -> None:
    paths = sorted(path for path in partial.rglob("*") if path.is_file())
    new = Manifest(files={path.relative_to(partial).as_posix(): [digest(path)] for path in paths})
    if (old := Manifest.find(folder)) is None:
        new.write(partial)
        partial.rename(folder)
        return
    # Files that no conversion wrote stay where they are, so that a kill cannot strand them.
    old.write(folder)
    for name in sorted(old.files, key=_entries_first):
        _remove(folder, name, old.files[name])
    for name in new.files:
        for path in (*reversed(Path(name).parents[:-1]), Path(name)):
            place = folder / path
            if place.is_symlink() or (place.exists() and not (place.is_dir() and (partial / path).is_dir())):
                _set_aside(folder, path)
    new.write(folder)
    for name in sorted(new.files, key=_entries_first, reverse=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(partial / name, folder / name)


def _entries_first(name: str) -> int:
    return _ENTRIES.index(name) if name in _ENTRIES else len(_ENTRIES)


def _remove(folder: Path, name: str, digests: list[str]) -> None:
    path = folder / name
    if not (path.is_file() and path.parent.resolve() == path.parent and path.is_relative_to(folder)):
        return  # It is gone, or a link leads to it.
    if digest(path) in digests:
        path.unlink()
    else:
        _set_aside(folder, Path(name))
    with suppress(OSError):  # A folder that is not empty stays.
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _set_aside(folder: Path, name: Path) -> None:
    places = (folder / (f"{KEPT}-{number}" if number > 1 else KEPT) for number in itertools.count(1))
    place = next(one / name for one in places if not one.is_file() and not os.path.lexists(one / name))
    place.parent.mkdir(parents=True, exist_ok=True)
    (folder / name).rename(place)
    console.say(f"{folder / name} may hold your own work, so it is kept as {place}")
