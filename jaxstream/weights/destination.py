"""A conversion's folder: one writer at a time, a model that is whole or absent, and no other file lost."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxstream import console, files
from jaxstream.errors import UserError
from jaxstream.files import PARTIAL_SUFFIX, expanded
from jaxstream.weights import description, manifest

KEPT = "replaced"
"""The subfolder for files that are in a conversion's way, and that no conversion wrote as they are."""

# A folder opens as a model once it has these, so they are the first to go and the last to come.
_ENTRIES = ("adapter_config.json", "config.json", description.FILE)


def check_free(folder: Path, overwrite: bool, needed: Iterable[str | Path | None]) -> None:
    """Only an earlier conversion may be replaced, only when asked, and never one that is `needed`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    for place in filter(None, needed):
        if expanded(place).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{folder} holds {place}, which this model comes from; choose another folder")
    if manifest.read(folder) is None:
        raise UserError(f"{folder} exists and is not an earlier conversion; choose another folder")
    if not overwrite:
        raise UserError(f"{folder} exists; choose another folder, or replace it with --overwrite")


@contextmanager
def _workplace(folder: Path) -> Iterator[Path]:
    """A hidden folder beside `folder`. Its name is fixed, so that the next attempt finds what a killed one left."""
    folder = folder.resolve()
    workplace = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
    try:
        yield workplace
    finally:
        with suppress(OSError):  # it is still in use
            workplace.rmdir()


@contextmanager
def held(folder: Path) -> Iterator[files.Lease]:
    """Keeps other conversions away from `folder`."""
    advice = "another conversion is writing it, so wait for that one or choose another folder"
    with _workplace(folder) as workplace, files.Lease(workplace, guarded=folder, advice=advice) as lease:
        for path in workplace.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif not path.name.startswith(files.LEASE_FILE):
                path.unlink(missing_ok=True)
        try:
            yield lease
        except Exception:
            lease.check()  # one that took the folder over has cleared the files of this one
            raise


@contextmanager
def building(folder: Path, size: int) -> Iterator[Path]:
    """A hidden folder for about `size` bytes, whose files move into `folder` once they are on disk."""
    with _workplace(folder) as workplace:
        partial = workplace / uuid.uuid4().hex
        partial.mkdir(parents=True)
        try:
            if (free := shutil.disk_usage(partial).free) < size:
                raise UserError(f"{folder} needs {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
            yield partial
            for path in partial.iterdir():
                if path.is_file():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
            _move_in(partial, folder.resolve())
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _move_in(partial: Path, folder: Path) -> None:
    new, old = manifest.of_all(partial), manifest.read(folder)
    if old is None:
        manifest.write(partial, new)
        partial.rename(folder)
        return
    # Files that no conversion wrote stay where they are, so that a kill cannot strand them.
    manifest.write(folder, old)
    for name in sorted(old, key=_entries_first):
        _remove(folder, name, old[name])
    for name in new:
        for path in (*reversed(Path(name).parents[:-1]), Path(name)):
            place = folder / path
            if place.is_symlink() or (place.exists() and not (place.is_dir() and (partial / path).is_dir())):
                _set_aside(folder, path)
    manifest.write(folder, new)
    for name in sorted(new, key=_entries_first, reverse=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(partial / name, folder / name)


def _entries_first(name: str) -> int:
    return _ENTRIES.index(name) if name in _ENTRIES else len(_ENTRIES)


def _remove(folder: Path, name: str, digests: set[str]) -> None:
    path = folder / name
    if not (path.is_file() and path.parent.resolve() == path.parent and path.is_relative_to(folder)):
        return  # it is gone, or a link leads to it
    if manifest.is_unedited(path, digests):
        path.unlink()
    else:
        _set_aside(folder, Path(name))
    with suppress(OSError):  # a folder that is not empty stays
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _set_aside(folder: Path, name: Path) -> None:
    places = (folder / (f"{KEPT}-{number}" if number > 1 else KEPT) for number in itertools.count(1))
    place = next(one / name for one in places if not one.is_file() and not os.path.lexists(one / name))
    place.parent.mkdir(parents=True, exist_ok=True)
    (folder / name).rename(place)
    console.say(f"{folder / name} may hold your own work, so it is kept as {place}")
