"""`jaxstream.json`: what a folder of weights cannot say for itself. Imports no JAX."""

from pathlib import Path
from typing import Any, Literal

from jaxstream.config import Settings, Usage, validated
from jaxstream.files import read_versioned, write_json
from jaxstream.model.spec import ModelSpec
from jaxstream.weights import calibration_file

FORMAT = 1
FILE = "jaxstream.json"

Target = Literal["jaxstream", "hf", "peft"]
Names = Literal["lmms", "transformers"]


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
