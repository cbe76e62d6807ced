"""A folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxstream.errors import UserError
from jaxstream.files import PARTIAL_SUFFIX, expanded
from jaxstream.weights import description


def check_free(folder: Path, overwrite: bool, needed: Iterable[str | Path | None]) -> None:
    """Only an earlier conversion may be replaced, only when asked, and never one that is `needed`."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    for place in filter(None, needed):
        if expanded(place).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{folder} holds {place}, which this model comes from; choose another folder")
    if not (folder / description.FILE).exists():
        raise UserError(f"{folder} exists and is not an earlier conversion; choose another folder")
    if not overwrite:
        raise UserError(f"{folder} exists; choose another folder, or replace it with --overwrite")


@contextmanager
def building(folder: Path, size: int) -> Iterator[Path]:
    """A hidden folder for about `size` bytes, which takes the place of `folder` once it is on disk."""
    folder = folder.resolve()
    # Fixed names, so that the next attempt clears what a killed one left.
    partial, old = (folder.with_name(f".{folder.name}{suffix}") for suffix in (PARTIAL_SUFFIX, ".replaced"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        if (free := shutil.disk_usage(partial).free) < size:
            raise UserError(f"{folder} needs {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
        yield partial
        for path in partial.iterdir():
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists() and any(folder.iterdir()):
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
