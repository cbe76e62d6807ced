"""The file in a model's folder where `evaluate` leaves fitted settings, and where `watch` finds them.

It imports no JAX, so `load` decides whether a calibration is for the weights at hand.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxstream import console
from jaxstream.config import Fitted, Usage, validated
from jaxstream.errors import UserError
from jaxstream.files import read_versioned, write_json
from jaxstream.weights import formats

NAME = formats.CALIBRATION
FORMAT = 2

Fit = dict[str, Any]
"""The `settings` that one calibration found, the `videos` that it saw, and how it went about it."""
Videos = Mapping[str, str | None]
"""Each name of some videos, with a digest of the file where it was at hand. Real paths are digested too."""

_MODEL_FILES = ("model.json", "checkpoint.json", formats.DESCRIPTION, formats.ADAPTER_CONFIG, formats.CONFIG)


class Calibration(NamedTuple):
    usage: Mapping[str, Any] = {}
    """The fields of `Usage` that it sets. A person may write some, too."""
    fits: tuple[Fit, ...] = ()
    weights: str | None = None
    """The fingerprint of the weights that the fits are for. Format 1 has none."""

    def without_fits(self) -> Self:
        """Keeps only what a person wrote, which holds for any weights."""
        fitted = {name for fit in self.fits for name in fit["settings"]}
        if any(fit.get("fps") for fit in self.fits):
            fitted.add("fps")
        return type(self)({name: value for name, value in self.usage.items() if name not in fitted})

    def applied_to(self, usage: Usage, origin: Path) -> Usage:
        """A model may be shared, so its usage knows the videos by digests and not by their names."""
        fitted = [Fitted(settings=tuple(fit["settings"]), videos=anonymous(fit["videos"])) for fit in self.fits]
        earlier = [one for one in usage.fitted if not set(one.settings) <= self.usage.keys()]
        return validated(Usage, usage.model_dump() | dict(self.usage) | {"fitted": [*earlier, *fitted]}, origin)

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"format": FORMAT, **self._asdict()})


def can_hold(folder: Path) -> bool:
    """Tells whether this is a folder that `watch` could open as a model."""
    return any((folder / name).exists() for name in _MODEL_FILES)


def read(folder: Path) -> Calibration:
    path = folder / NAME
    stored = read_versioned(path, FORMAT)
    usage, fits, weights = stored.get("usage"), stored.get("fits", []), stored.get("weights")
    if not isinstance(usage, dict):
        raise UserError(f"{path}: `usage` should be a JSON object")
    if not (isinstance(fits, list) and all(map(_is_fit, fits))):
        raise UserError(f"{path}: `fits` should be a list of objects, each with `settings` and `videos`")
    if not isinstance(weights, str | None):
        raise UserError(f"{path}: `weights` should be a fingerprint, as `evaluate --save` writes it")
    return Calibration(usage, tuple(fits), weights)


def _is_fit(value: object) -> bool:
    if not (isinstance(value, dict) and all(isinstance(value.get(key), dict) for key in ("settings", "videos"))):
        return False
    return all(isinstance(content, str | None) for content in value["videos"].values())


def add(folder: Path, earlier: Calibration, fit: Fit, weights: str) -> None:
    """Makes the fit's settings those of these `weights`. The `earlier` ones that it leaves stay, with their history.

    The frame rate goes with them, as smoothing and running totals count frames.
    """
    usage = {**earlier.usage, **{name: value for name, value in fit["settings"].items() if name in Usage.model_fields}}
    kept = [old for old in earlier.fits if not old["settings"].keys() <= fit["settings"].keys()]
    if fps := fit["fps"]:
        usage["fps"] = fps
    Calibration(usage, (*kept, fit), weights).write(folder)
    console.say(f"Saved the settings in {folder / NAME}" + (f", for {fps:g} frames a second" if fps else ""))
    for old in kept:
        if fps and old.get("fps") not in (None, fps):
            console.say(f"{', '.join(old['settings'])} were fitted at {old['fps']} frames a second; fit them again")


def anonymous(videos: Videos) -> dict[str, str | None]:
    return {short_digest(ascii(name).encode()): content for name, content in videos.items()}


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
