"""The small files beside the weights that tell PyTorch tools how to prompt a model, and where it stops."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxstream.data.tokenizer import GENERATION, SETTINGS, SPECIAL, TEMPLATE
from jaxstream.files import read_object, write_json, write_text

if TYPE_CHECKING:
    from jaxstream.weights.source import ModelSource

_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
FILES = (SETTINGS, SPECIAL, TEMPLATE, GENERATION, _PROCESSOR_TEMPLATE, *_PROCESSOR)


def copy(source: Path | None, folder: Path, *more: str) -> None:
    """Keeps a base's files as they are."""
    folder.mkdir(exist_ok=True)
    _copy(source, folder, (*FILES, *more))


def _copy(source: Path | None, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if source and (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def original(source: "ModelSource", name: str) -> dict[str, Any]:
    """One of the base's JSON files, which is empty if the base lacks it."""
    return read_object(source.companions / name) if source.companions and (source.companions / name).exists() else {}


def export(source: "ModelSource", folder: Path) -> None:
    """Writes the tokenizer and these files. The base's settings stay wherever training did not change them."""
    template = source.chat_template()
    source.tokenizer.save(folder)
    _copy(source.companions, folder, _PROCESSOR)
    # Without a class transformers guesses one, which may split text by other rules.
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": template.end_of_turn,
    } | source.tokenizer.settings
    if source.origin.training or source.spec.heads:
        settings |= {"eos_token": template.end_of_turn, "chat_template": template.jinja()}
    else:
        _copy(source.companions, folder, [_PROCESSOR_TEMPLATE])
    if isinstance(settings.get("chat_template"), str) and not (folder / _PROCESSOR_TEMPLATE).exists():
        write_text(folder / TEMPLATE, settings["chat_template"])  # a processor does not read the tokenizer's
    write_json(folder / SETTINGS, settings)
    write_json(folder / GENERATION, original(source, GENERATION) | {"eos_token_id": template.stops})
