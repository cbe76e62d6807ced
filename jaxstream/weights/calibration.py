"""The file in a model's folder where `evaluate` leaves fitted settings, and where `watch` finds them.

It imports no JAX, so `load` decides whether a calibration is for the weights at hand.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ConfigDict

from jaxstream import console
from jaxstream.config import Fitted, Settings, Usage, validated
from jaxstream.weights import formats

Videos = Mapping[str, str | None]
"""This maps each name of a video to a digest of its file, if that was at hand. Real paths are digested too."""


class Fit(Settings):
    """This holds what one calibration found and the videos that it saw. Further keys say how it went about it."""

    model_config = ConfigDict(extra="allow")
    settings: dict[str, Any]
    videos: dict[str, str | None]
    fps: float | None = None


class Calibration(formats.StoredFile):
    model_config = ConfigDict(extra="ignore")
    FILE: ClassVar = formats.CALIBRATION
    format: int = 2
    usage: dict[str, Any]
    """These are the fields of `Usage` that it sets. A person may write some, too."""
    fits: tuple[Fit, ...] = ()
    weights: str | None = None
    """This is the fingerprint of the weights that the fits are for. Format 1 has none."""

    def without_fits(self) -> Self:
        """Keeps only what a person wrote, which holds for any weights."""
        fitted = {name for fit in self.fits for name in fit.settings}
        if any(fit.fps for fit in self.fits):
            fitted.add("fps")
        return type(self)(usage={name: value for name, value in self.usage.items() if name not in fitted})

    def applied_to(self, usage: Usage, origin: Path) -> Usage:
        """A model may be shared, so its usage knows the videos by digests and not by their names."""
        fitted = [Fitted(settings=tuple(fit.settings), videos=anonymous(fit.videos)) for fit in self.fits]
        earlier = [one for one in usage.fitted if not set(one.settings) <= self.usage.keys()]
        return validated(Usage, usage.model_dump() | self.usage | {"fitted": [*earlier, *fitted]}, origin)

    def save_with(self, fit: Fit, weights: str, folder: Path) -> None:
        """Makes the fit's settings those of these `weights`. The settings that it leaves stay, with their history."""
        usage = self.usage | {name: value for name, value in fit.settings.items() if name in Usage.model_fields}
        kept = [old for old in self.fits if not old.settings.keys() <= fit.settings.keys()]
        if fps := fit.fps:  # The frame rate goes with them, as smoothing and running totals count frames.
            usage["fps"] = fps
        Calibration(usage=usage, fits=(*kept, fit), weights=weights).write(folder)
        console.say(f"Saved the settings in {folder / self.FILE}" + (f", for {fps:g} frames a second" if fps else ""))
        for old in kept:
            if fps and old.fps not in (None, fps):
                console.say(f"{', '.join(old.settings)} were fitted at {old.fps} frames a second; fit them again")


def can_hold(folder: Path) -> bool:
    """Tells whether this is a folder that `watch` could open as a model."""
    names = ("model.json", "checkpoint.json", formats.DESCRIPTION, formats.ADAPTER_CONFIG, formats.CONFIG)
    return any((folder / name).exists() for name in names)


def anonymous(videos: Videos) -> dict[str, str | None]:
    return {short_digest(ascii(name).encode()): content for name, content in videos.items()}


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
