"""Which files of a folder a conversion wrote, so that the next one replaces those and no others."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from jaxstream.config import Settings, validated
from jaxstream.files import read_object, read_versioned, write_json
from jaxstream.weights import companions, description

FILE = "jaxstream-files.json"
FORMAT = 1
CARD = "README.md"
CARD_ENDING = "The base's licence applies to these weights too.\n"

Files = dict[str, set[str]]
"""For each path within the folder, the digests that it may have. One with none is not known to be unedited."""

_UNCHECKED = "unchecked"
_SETTINGS = (description.FILE, "config.json", "adapter_config.json", "tokenizer.json")


class _Manifest(Settings):
    format: int
    files: Files


def digest(path: Path) -> str:
    """Of a file that a person might edit. Weights are known by their names alone."""
    if path.suffix not in (".json", ".md", ".jinja"):
        return _UNCHECKED
    return hashlib.sha256(path.read_bytes()).hexdigest()


def is_unedited(path: Path, digests: set[str]) -> bool:
    return _UNCHECKED in digests or digest(path) in digests


def _paths(folder: Path, pattern: str = "**/*") -> Iterator[str]:
    return (path.relative_to(folder).as_posix() for path in folder.glob(pattern) if path.is_file())


def of_all(folder: Path) -> Files:
    return {name: {digest(folder / name)} for name in _paths(folder)}


def write(folder: Path, files: Files) -> None:
    listed = {name: sorted(digests) for name, digests in sorted(files.items())}
    write_json(folder / FILE, {"format": FORMAT, "files": listed})


def read(folder: Path) -> Files | None:
    """None if the folder holds no conversion."""
    if (path := folder / FILE).exists():
        return validated(_Manifest, read_versioned(path, FORMAT), path).files
    described = description.read_description(folder)
    return _inferred(folder, described) if described else None


def _inferred(folder: Path, described: description.Description) -> Files:
    """The files of a conversion that has no manifest."""
    names = [description.FILE, "trainer_state.json"]
    editable: Files = {}
    if described.kind == "jaxstream":
        names += ["tokenizer.json", *(f"original/{name}" for name in (*companions.FILES, "config.json"))]
        names += [name for n in range(described.parts) for name in _paths(folder, f"weights/part-{n:03d}/**/*")]
    elif described.kind == "peft":
        names += ["adapter_config.json", "adapter_model.safetensors"]
    else:
        index = "model.safetensors.index.json"
        names += [index, "config.json", "tokenizer.json", *["heads.safetensors"] * bool(described.spec.heads)]
        names += set(read_object(folder / index).get("weight_map", {}).values()) if (folder / index).exists() else ()
        editable = _copied_from(Path(described.origin.base))
    if (path := folder / CARD).is_file():
        is_older = path.stat().st_mtime <= (folder / description.FILE).stat().st_mtime
        editable[CARD] = {digest(path)} if is_older and path.read_bytes().endswith(CARD_ENDING.encode()) else set()
    # Nothing tells whether a person has changed its settings since, so those files are kept.
    return editable | {name: set() if name in _SETTINGS else {_UNCHECKED} for name in names}


def _copied_from(base: Path) -> Files:
    """What an export may have taken from its base. It wrote a tokenizer_config.json if the base had none."""
    if not base.is_dir():
        return {name: set() for name in companions.FILES}
    copied = {name: {digest(base / name)} for name in companions.FILES if (base / name).exists()}
    return {"tokenizer_config.json": {_UNCHECKED}} | copied
