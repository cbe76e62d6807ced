"""Checksums of the files that hold a folder's weights, so that damage on disk is found before they are used.

Hashing is several times faster than a disk, so a file is hashed just after it is written and just before it is read,
while it is in the page cache anyway.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from jaxstream.errors import UserError
from jaxstream.files import read_versioned, write_json

FORMAT = 1
FILE = "jaxstream-checksums.json"

_THREADS = 8


class Damaged(UserError):
    """Stored weights are no longer what was written."""


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Hashes the named files, and leaves out any name that is not a file."""

    def checksum(name: str) -> tuple[str, str]:
        with (folder / name).open("rb", buffering=0) as file:
            return name, hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(pool.map(checksum, sorted(name for name in names if (folder / name).is_file())))


def _listed(folder: Path) -> dict[str, str]:
    if not (folder / FILE).exists():
        return {}
    check_json(folder / FILE)
    listed = read_versioned(folder / FILE, FORMAT).get("xxh3_64")
    if not isinstance(listed, dict):
        raise Damaged(f"{folder} is damaged: {FILE} lists no checksums")
    return listed


def add(folder: Path, paths: Iterable[Path]) -> None:
    """Lists the files among `paths` that are not listed yet."""
    listed, names = _listed(folder), {path.relative_to(folder).as_posix() for path in paths}
    write_json(folder / FILE, {"format": FORMAT, "xxh3_64": listed | _checksums(folder, names - listed.keys())})


def check_json(path: Path) -> None:
    """A file that cannot be opened is not taken for damaged, so its OSError passes."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        raise Damaged(f"{path.parent} is damaged: {path.name} is cut off or is not JSON") from None


def verify(folder: Path, within: Path) -> bool:
    """Raises Damaged unless the listed files at or under `within` are as written. Returns whether there are any."""
    expected = {name: value for name, value in _listed(folder).items() if (folder / name).is_relative_to(within)}
    found = _checksums(folder, expected)
    for name, value in expected.items():
        if found.get(name) != value:
            cause = f"does not match its checksum in {FILE}" if name in found else "is missing"
            raise Damaged(f"{folder} is damaged: {name} {cause}")
    return bool(expected)


def verifiers(folder: Path, parts: Sequence[Path]) -> list[Callable[[], None]]:
    """Gives a function for each part, to call before each read. The first call verifies the part.

    The next part is verified meanwhile, which also brings it in from the disk.
    """
    if not (folder / FILE).exists():
        return [lambda: None] * len(parts)
    pool = ThreadPoolExecutor(1)
    started = functools.cache(lambda part: pool.submit(verify, folder, part))

    def wait(number: int) -> None:
        try:
            current, *_ = map(started, parts[number : number + 2])
            current.result()
        except Damaged as error:
            advice = f"Copy or convert it again. If you changed it on purpose, delete {folder / FILE}"
            raise Damaged(f"{error}. {advice}") from None

    return [functools.partial(wait, number) for number in range(len(parts))]
