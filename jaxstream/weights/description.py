"""`jaxstream.json`: what a folder of weights cannot say for itself. Imports no JAX."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from jaxstream.config import Settings, Usage
from jaxstream.errors import UserError, listing
from jaxstream.files import check_format, read_json, write_json
from jaxstream.metrics import calibration_file
from jaxstream.model.spec import ModelSpec

FORMAT = 1
FILE = "jaxstream.json"

Target = Literal["jaxstream", "hf", "peft"]
Names = Literal["lmms", "transformers"]
Record = TypeVar("Record", bound=Settings)


class Training(Settings):
    """What a model card says of the run that made the weights."""

    recipe: str
    step: int
    data: tuple[str, ...]
    settings: dict[str, Any]
    metrics: dict[str, float]


class Origin(Settings):
    """How a model differs from the Hugging Face base that it came from."""

    base: str = ""
    tower: str | None = None
    """Each is a hub id or an absolute path."""
    names: Names = "lmms"
    """The module names that an adapter for it uses."""
    sample: tuple[float, ...] = ()
    """A few of the base's weights. Unlike a hash, they know it again in another precision."""
    changed: tuple[str, ...] = ()
    """The parameters that the base lacks, or holds other values for."""
    training: Training | None = None

    def with_changed(self, *names: str, **fields: Any) -> "Origin":
        return self.model_copy(update={"changed": tuple(sorted({*self.changed, *names})), **fields})


class Description(Settings):
    format: int = FORMAT
    kind: Target
    spec: ModelSpec
    usage: Usage
    origin: Origin
    parts: int = 0
    """How many Orbax folders hold the weights of a converted model."""

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump(mode="json"))


def read_object(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise UserError(f"{path} should hold a JSON object")
    return stored


def validated(kind: type[Record], values: object, path: Path) -> Record:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = [f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors()]
        raise UserError(listing(f"{path} is not valid:", problems)) from None


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    stored = read_object(path)
    check_format(path, stored.get("format"), version)
    return stored


def read_description(folder: Path) -> Description | None:
    path = folder / FILE
    return validated(Description, read_versioned(path, FORMAT), path) if path.exists() else None


def calibrated(usage: Usage, folder: Path) -> Usage:
    """`usage` with the fields that the folder's calibration sets, if it has one."""
    path = folder / calibration_file.NAME
    if not path.exists():
        return usage
    fields, _ = calibration_file.read(folder)
    return validated(Usage, usage.model_dump() | fields, path)
