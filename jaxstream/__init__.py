"""Train and run streaming video-language models in JAX.

`jaxstream.load` gives a model to watch videos with, and `jaxstream.train.train` trains one.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxstream.inference.api import Model

__version__ = "0.1.0"

# These are imported when they are first used, so that importing the package neither waits for JAX nor sets it up.
_TYPES = {
    "Model": "inference.api",
    "WatchResult": "inference.results",
    "Moment": "inference.moments",
    "Session": "inference.session",
    "FrameResult": "inference.dialogue",
    "Message": "data.example",
    "Run": "train",
    "UserError": "errors",
}
_COMMANDS = ("train", "convert", "watch", "serve", "predict", "evaluate")


def load(model: str | os.PathLike, *, device: Any = None, **options: Any) -> "Model":
    """Loads a run, a converted folder, an export or a hub id. The options are those of `watch`, as keywords."""
    from jaxstream.inference.settings import WatchSettings

    settings = WatchSettings.from_options(options)
    from jaxstream.inference.api import Model
    from jaxstream.inference.watching import open_to_watch

    return Model.load(open_to_watch(model, settings), settings, device)


def __getattr__(name: str) -> Any:
    if name in _COMMANDS:
        return importlib.import_module(f"jaxstream.{name}")
    if name not in _TYPES:
        raise AttributeError(f"module 'jaxstream' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxstream.{_TYPES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_TYPES})
