"""Turns the timecodes and frame numbers in a row into seconds, at the frame rate of the row's video."""

from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from jaxstream.config import exact
from jaxstream.data.annotations.row import posix
from jaxstream.data.annotations.source import Rate
from jaxstream.data.annotations.times import COUNTS_FRAMES, seconds_of_frames
from jaxstream.files import parse_json

_TIMED = ("start", "end", "time", "timespan", "spans", "messages")
_RATE: TypeAdapter[float] = TypeAdapter(Rate)
_ADVICE = "times that count frames need the video's frame rate; give it as source_fps"


class Timecodes:
    def __init__(self, root: Path, rate: float | None) -> None:
        """`rate` is the data set's `source_fps`, for videos that declare no rate of their own."""
        self._root, self._fallback = root, rate
        self._rates: dict[str, Fraction | str] = {}

    def in_seconds(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Raises ValueError if the rate is needed and not known, or if a timecode does not fit it."""

        def converted(value: Any, name: str) -> Any:
            if isinstance(value, dict):
                return {key: converted(member, str(key)) for key, member in value.items()}
            if name not in _TIMED and not name.endswith("_spans"):
                return value
            if isinstance(value, list | tuple):
                return [converted(member, name) for member in value]
            if not isinstance(value, str) or not COUNTS_FRAMES.search(value):
                return value
            if name == "messages":  # Its words must stay as they are.
                return converted(parse_json(value), name)
            return COUNTS_FRAMES.sub(lambda found: f"{seconds_of_frames(found, self._rate(cells)):.9f}", value)

        return converted(cells, "")

    def _rate(self, cells: dict[str, Any]) -> Fraction:
        try:
            return exact(_RATE.validate_python(cells.get("source_fps")))
        except ValidationError:
            name = str(posix(cells.get("video") or "")).strip()
        if name not in self._rates:
            self._rates[name] = _rate_of(self._root / name) if name else "video is missing"
        if not isinstance(rate := self._rates[name], str):
            return rate
        if not self._fallback:
            raise ValueError(f"{_ADVICE} ({rate})")
        return exact(self._fallback)


def _rate_of(path: Path) -> Fraction | str:
    """The frame rate that the file declares, or why there is none."""
    from jaxstream.data.video.container import Container, VideoError

    try:
        with closing(Container(path)) as container:
            rate = container.stream.guessed_rate
    except VideoError as error:
        return str(error)
    return Fraction(rate.numerator, rate.denominator) if rate else f"{path} declares none"
