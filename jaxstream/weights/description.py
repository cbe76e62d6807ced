"""`jaxstream.json`: what a folder of weights cannot say for itself."""

from pathlib import Path
from typing import Any

from jaxstream.config import AdapterNames, Settings, Target, Usage, validated
from jaxstream.files import read_versioned, write_json
from jaxstream.model.backbones import StoredSpec
from jaxstream.weights import upgrade

FORMAT = 2
FILE = "jaxstream.json"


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
    names: AdapterNames = "lmms"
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
    spec: StoredSpec
    usage: Usage
    origin: Origin
    parts: int = 0
    """How many Orbax folders hold the weights of a converted model."""
    digests: dict[str, str] = {}  # noqa: RUF012
    """A converted model's tensors as the fingerprint sees them. Sampling them would read every chunk of the files."""

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump(mode="json"))


def read_description(folder: Path) -> Description | None:
    path = folder / FILE
    if not path.exists():
        return None
    described = validated(Description, read_versioned(path, FORMAT), path)
    if described.format > 1:
        return described
    if described.origin.training:
        usage = upgrade.trained_usage(described.usage, described.spec, folder)
    else:
        usage = upgrade.published_usage(described.usage)
    return described.model_copy(update={"usage": usage})
