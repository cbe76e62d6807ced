"""A conversion's folder: one writer at a time, a model that is whole or absent, and no other file lost."""

import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

from jaxstream import console
from jaxstream.errors import UserError, option
from jaxstream.files import PARTIAL_SUFFIX, expanded
from jaxstream.lease import LEASE_FILE, Lease
from jaxstream.weights import formats
from jaxstream.weights.source import Description

KEPT = "replaced"
"""This subfolder takes files that are in a conversion's way, and that no conversion wrote as they are."""
# A folder opens as a model once it has these, so they are the first to go and the last to come.
_ENTRIES = (formats.ADAPTER_CONFIG, formats.CONFIG, formats.DESCRIPTION)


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
    is_text = path.suffix in (".json", ".md", ".jinja", ".py")
    return hashlib.sha256(path.read_bytes()).hexdigest() if is_text else "unchecked"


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
def held(folder: Path) -> Iterator[Lease]:
    """Keeps other conversions away from `folder`."""
    workplace = _workplace(folder)
    advice = "another conversion is writing it, so wait for that one or choose another folder"
    try:
        with Lease(workplace, guarded=folder, advice=advice) as lease:
            for path in workplace.iterdir():
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                elif not path.name.startswith(LEASE_FILE):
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
