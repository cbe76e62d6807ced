"""What a reader is given and what it yields, and the checks that readers share."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import ErrorDetails

from jaxstream.config import Settings
from jaxstream.data.readers.timeline import Timeline
from jaxstream.errors import suggestion

MAX_FRAMES = 16_384
MIN_FPS, MAX_FPS = 0.001, 240
MAX_WEIGHT = 1000

VALIDATION = "validation"
"""No data set may take this name, which stands for the validation examples as a whole."""

Split = Literal["train", "val"]
Model = TypeVar("Model", bound=BaseModel)


def ordered(span: tuple[Any, ...]) -> tuple[Any, ...]:
    if span[1] < span[0]:
        raise ValueError("ends before it starts")
    return span


Seconds = Annotated[float, Field(ge=0)]
Span = Annotated[tuple[Seconds, Seconds], AfterValidator(ordered)]
Text = Annotated[str, Field(pattern=r"\S")]
Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class Entry(Settings):
    """One data set in the list."""

    dataset_cls: str
    video_root: Path
    anno_file: Path
    frame_fps: Annotated[float, Field(ge=MIN_FPS, le=MAX_FPS)] = 2
    max_num_frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] = 128
    hisum_h5_file: Path | None = None
    hisum_metadata: Path | None = None
    name: Text | None = None
    weight: Annotated[float, Field(ge=0, le=MAX_WEIGHT)] = 1
    max_examples: PositiveInt | None = None
    # The reference's lists carry these two. Neither is read: durations come from the videos themselves.
    metadata_path: Path | None = None
    caption_file: Path | None = None


class Record(BaseModel):
    """The base of an annotation's form. Published files carry more keys than training needs."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, coerce_numbers_to_str=True)


class Draft(NamedTuple):
    """An example whose video has not been looked at yet."""

    video: str
    """Its name under `video_root`."""
    write: Callable[[Timeline], None]
    """Lays the example out once the video's duration is known."""


@dataclass(frozen=True)
class Source:
    """A data set being read. A reader raises UserError only for a fault that spoils a whole file."""

    name: str
    entry: Entry
    split: Split
    """The part to read from files that hold several."""
    place: str
    """Where the entry stands in its list."""
    problems: list[str]
    skipped: Counter[str] = field(default_factory=Counter)
    """How much the reader passed over, by a plural phrase for the screen."""

    def valid(self, model: type[Model], records: Iterable[tuple[str, Any]]) -> Iterator[Model]:
        """Those of the (place, value) pairs that have the model's form. The others become problems."""
        for place, value in records:
            if (record := checked(model, value, place, self.problems)) is not None:
                yield record


def checked(model: type[Model], value: Any, place: str, problems: list[str]) -> Model | None:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problems.extend(f"{place}: {_explain(model, fault)}" for fault in error.errors())
        return None


def _explain(model: type[BaseModel], fault: ErrorDetails) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    match fault["type"]:
        case "missing":
            return f"{key} is missing"
        case "extra_forbidden":
            return f"unknown key {key}; {suggestion(key, model.model_fields)}"
        case "string_pattern_mismatch":
            cause = "should be text that is not blank"
        case "model_type":
            cause = "should be an object"
        case "tuple_type":
            cause = "should be a list"
        case _:
            cause = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key or 'it'} is {reprlib.repr(fault['input'])}: {cause}"
