"""The file in a model's folder where `evaluate` leaves fitted settings, and where `watch` finds them."""

from pathlib import Path
from typing import Any

from jaxstream.errors import UserError
from jaxstream.files import check_format, read_json, write_json

NAME = "calibration.json"
FORMAT = 1

Fit = dict[str, Any]
"""The `settings` that one calibration found, the `videos` that it saw, and how it went about it."""


def read(folder: Path) -> tuple[dict[str, Any], list[Fit]]:
    """The fields of `Usage` that the file sets, and the fits behind them. A person may write it, too."""
    path = folder / NAME
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise UserError(f"{path} should hold a JSON object")
    check_format(path, stored.get("format"), FORMAT)
    usage, fits = stored.get("usage"), stored.get("fits", [])
    if not isinstance(usage, dict):
        raise UserError(f"{path}: `usage` should be a JSON object")
    if not (isinstance(fits, list) and all(map(_is_fit, fits))):
        raise UserError(f"{path}: `fits` should be a list of objects, each with `settings` and `videos`")
    return usage, fits


def _is_fit(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("settings"), dict) and isinstance(value.get("videos"), list)


def write(folder: Path, usage: dict[str, Any], fits: list[Fit]) -> None:
    write_json(folder / NAME, {"format": FORMAT, "usage": usage, "fits": fits})
