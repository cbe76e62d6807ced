"""The files of a model's folder: their names, their format versions, and the checksums that find damage on disk.

Hashing is several times faster than a disk, so a file is hashed just after it is written and just before it is read,
while it is in the page cache anyway. This module imports no JAX.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, Self

import xxhash

from jaxstream.config import Settings, validated
from jaxstream.data.tokenizer import GENERATION, SETTINGS, SPECIAL, TEMPLATE
from jaxstream.errors import UserError
from jaxstream.files import read_versioned, write_json

# Hugging Face's libraries chose these names.
CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
STATE = "trainer_state.json"
CARD = "README.md"
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
PROMPT_FILES = (SETTINGS, SPECIAL, TEMPLATE, GENERATION, PROCESSOR_TEMPLATE, *PROCESSOR_FILES)
"""These tell PyTorch tools how to prompt a model, and where it stops."""

# These are our own.
DESCRIPTION = "jaxstream.json"
HEADS = "heads.safetensors"
SCORE_SCRIPT = "score.py"
SCORE_SETTINGS = "score.json"
CALIBRATION = "calibration.json"
TRAINING_VIDEOS = "training-videos.json"
CHECKSUMS = "jaxstream-checksums.json"

_CHECKSUMS_FORMAT = 1
_THREADS = 8


class StoredFile(Settings):
    """This is a JSON file of ours. The default of `format` is the latest version, and a later one is refused."""

    FILE: ClassVar[str]
    format: int = 1

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        return validated(cls, read_versioned(path, cls.model_fields["format"].default), path)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        return cls.read(folder) if (folder / cls.FILE).exists() else None

    def write(self, folder: Path) -> None:
        write_json(folder / self.FILE, self.model_dump())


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
    if not (folder / CHECKSUMS).exists():
        return {}
    check_json(folder / CHECKSUMS)
    listed = read_versioned(folder / CHECKSUMS, _CHECKSUMS_FORMAT).get("xxh3_64")
    if not isinstance(listed, dict):
        raise Damaged(f"{folder} is damaged: {CHECKSUMS} lists no checksums")
    return listed


def add_checksums(folder: Path, paths: Iterable[Path]) -> None:
    """Lists the files among `paths` that are not listed yet."""
    listed, names = _listed(folder), {path.relative_to(folder).as_posix() for path in paths}
    write_json(
        folder / CHECKSUMS, {"format": _CHECKSUMS_FORMAT, "xxh3_64": listed | _checksums(folder, names - listed.keys())}
    )


def check_json(path: Path) -> None:
    """A file that cannot be opened is not taken for damaged, so its OSError passes."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        raise Damaged(f"{path.parent} is damaged: {path.name} is cut off or is not JSON") from None


def verify_checksums(folder: Path, within: Path) -> bool:
    """Raises Damaged unless the listed files at or under `within` are as written. Returns whether there are any."""
    expected = {name: value for name, value in _listed(folder).items() if (folder / name).is_relative_to(within)}
    found = _checksums(folder, expected)
    for name, value in expected.items():
        if found.get(name) != value:
            cause = f"does not match its checksum in {CHECKSUMS}" if name in found else "is missing"
            raise Damaged(f"{folder} is damaged: {name} {cause}")
    return bool(expected)


def checksum_verifiers(folder: Path, parts: Sequence[Path]) -> list[Callable[[], None]]:
    """Gives a function for each part, to call before each read. The first call verifies the part.

    The next part is verified meanwhile, which also brings it in from the disk.
    """
    if not (folder / CHECKSUMS).exists():
        return [lambda: None] * len(parts)
    pool = ThreadPoolExecutor(1)
    started = functools.cache(lambda part: pool.submit(verify_checksums, folder, part))

    def wait(number: int) -> None:
        try:
            current, *_ = map(started, parts[number : number + 2])
            current.result()
        except Damaged as error:
            advice = f"Copy or convert it again. If you changed it on purpose, delete {folder / CHECKSUMS}"
            raise Damaged(f"{error}. {advice}") from None

    return [functools.partial(wait, number) for number in range(len(parts))]
