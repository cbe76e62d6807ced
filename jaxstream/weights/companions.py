"""The small files beside a base's weights that only PyTorch tools read."""

import shutil
from pathlib import Path

_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def copy(source: Path | None, folder: Path, *more: str) -> None:
    folder.mkdir(exist_ok=True)
    for name in (*_FILES, *more):
        if source and (source / name).exists():
            shutil.copyfile(source / name, folder / name)
