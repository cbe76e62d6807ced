"""The files of a model's folder: their names, and the base class of those that are versioned JSON. Imports no JAX."""

from pathlib import Path
from typing import ClassVar, Self

from jaxstream.config import Settings, validated
from jaxstream.data.tokenizer import GENERATION, SETTINGS, SPECIAL, TEMPLATE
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
CALIBRATION = "calibration.json"
TRAINING_VIDEOS = "training-videos.json"


class StoredFile(Settings):
    """A JSON file of ours. The default of `format` is the latest version, and a later one is refused."""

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
