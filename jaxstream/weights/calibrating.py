"""Keeps each calibration with the weights that it was fitted to, and with no others."""

import math
from dataclasses import replace
from pathlib import Path

from jaxstream import console
from jaxstream.weights import calibration_file, checkpoints, orbax_io
from jaxstream.weights.calibration_file import NAME, Calibration, Fit
from jaxstream.weights.description import read_description
from jaxstream.weights.source import ModelSource


def calibrated(source: ModelSource, folder: Path) -> ModelSource:
    """`source` with the settings that the calibration in `folder` has for it."""
    calibration = _for_weights(source, folder)
    return replace(source, usage=calibration.applied_to(source.usage, folder / NAME))


def save(source: ModelSource, folder: Path, fit: Fit) -> None:
    calibration_file.add(folder, _for_weights(source, folder, quiet=True), fit, source.fingerprint())


def bind(source: ModelSource, folder: Path) -> None:
    """Writes the fingerprint into a calibration of format 1, if its fits can be for these weights."""
    if (calibration := _for_weights(source, folder, quiet=True)).fits:
        calibration_file.write(folder, calibration._replace(weights=source.fingerprint()))


def _for_weights(source: ModelSource, folder: Path, quiet: bool = False) -> Calibration:
    path = folder / NAME
    if not path.exists():
        return Calibration()
    calibration = calibration_file.read(folder)
    if calibration.weights:
        suits = source.has_fingerprint(calibration.weights)
    else:  # Format 1 names no weights, but it cannot have been fitted to any that were written after it.
        suits = not calibration.fits or _written_at(source, folder) <= path.stat().st_mtime
    if not (suits or quiet):
        console.say(f"{path} was fitted to other weights, so its fitted settings are not used; calibrate again")
    return calibration if suits else calibration.without_fits()


def _written_at(source: ModelSource, folder: Path) -> float:
    """Weights in a later format are newer than any calibration of format 1, even one whose file has been copied."""
    if source.checkpoint:
        is_first_format = checkpoints.read_progress(source.checkpoint).format == 1
        return orbax_io.written_at(source.checkpoint / checkpoints.ARRAYS) if is_first_format else math.inf
    described = read_description(folder)
    return math.inf if described and described.format > 1 else 0
