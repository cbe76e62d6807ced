"""The file in a model's folder where `evaluate` leaves fitted settings, and where `watch` finds them."""

from pathlib import Path
from typing import Any

from jaxstream import console
from jaxstream.config import Usage
from jaxstream.errors import UserError
from jaxstream.files import read_versioned, write_json

NAME = "calibration.json"
FORMAT = 1

Fit = dict[str, Any]
"""The `settings` that one calibration found, the `videos` that it saw, and how it went about it."""


_MODEL_FILES = ("model.json", "checkpoint.json", "jaxstream.json", "adapter_config.json", "config.json")


def can_hold(folder: Path) -> bool:
    """Whether this is a folder that `watch` could open as a model."""
    return any((folder / name).exists() for name in _MODEL_FILES)


def read(folder: Path) -> tuple[dict[str, Any], list[Fit]]:
    """The fields of `Usage` that the file sets, and the fits behind them. A person may write it, too."""
    path = folder / NAME
    stored = read_versioned(path, FORMAT)
    usage, fits = stored.get("usage"), stored.get("fits", [])
    if not isinstance(usage, dict):
        raise UserError(f"{path}: `usage` should be a JSON object")
    if not (isinstance(fits, list) and all(map(_is_fit, fits))):
        raise UserError(f"{path}: `fits` should be a list of objects, each with `settings` and `videos`")
    return usage, fits


def _is_fit(value: object) -> bool:
    if not (isinstance(value, dict) and all(isinstance(value.get(key), dict) for key in ("settings", "videos"))):
        return False
    return all(isinstance(content, str | None) for content in value["videos"].values())


def add(folder: Path, fit: Fit) -> None:
    """Makes the fit's settings the model's. Others that the file holds stay, with their history.

    The frame rate goes with them, as smoothing and running totals count frames.
    """
    usage, fits = read(folder) if (folder / NAME).exists() else ({}, [])
    usage |= {name: value for name, value in fit["settings"].items() if name in Usage.model_fields}
    kept = [old for old in fits if not old["settings"].keys() <= fit["settings"].keys()]
    if fps := fit["fps"]:
        usage["fps"] = fps
    write_json(folder / NAME, {"format": FORMAT, "usage": usage, "fits": [*kept, fit]})
    console.say(f"Saved the settings in {folder / NAME}" + (f", for {fps:g} frames a second" if fps else ""))
    for old in kept:
        if fps and old.get("fps") not in (None, fps):
            console.say(f"{', '.join(old['settings'])} were fitted at {old['fps']} frames a second; fit them again")
