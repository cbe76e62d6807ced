"""Reads files of predictions: ours, the reference's, and QVHighlights submissions."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt, PositiveFloat

from jaxstream.config import Fitted, Settings, validated
from jaxstream.data.annotations import raise_problems
from jaxstream.data.annotations.source import Record, checked
from jaxstream.data.annotations.tables import json_lines
from jaxstream.data.example import Message
from jaxstream.files import read_object

PREDICTIONS = "generated_predictions.jsonl"
SUMMARY = "summary.json"
INPUTS = "inputs.json"


class StoredMessage(Record):
    role: Literal["system", "user", "assistant"]
    content: str
    time: float | None = None


class PredictionRecord(Record):
    id: str = Field(validation_alias=AliasChoices("question_id", "qid", "h5_identifier", "video_uuid"))
    error: Any = None
    video: Any = None
    prompt: Any = None
    label: Any = None
    model_response_list: list[StoredMessage] | None = None
    debug_data: list[Any] | None = None
    video_duration: PositiveFloat | None = None
    true_frames_list: list[NonNegativeInt] | None = None
    pred_relevant_windows: list[tuple[float, float, float]] | None = None
    pred_saliency_scores: list[float] | None = None


@dataclass(frozen=True, eq=False)
class Prediction:
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    """Each head has a score for each of the times."""
    replies: list[Message] = field(default_factory=list)
    duration: float | None = None
    source_frames: list[int] | None = None
    """The reference's files say which frames of the video file were sampled."""
    windows: np.ndarray | None = None
    """A QVHighlights submission has rows of start, end and score, the best first."""
    saliency: np.ndarray | None = None
    error: str | None = None
    video: str | None = None
    prompt: tuple[str, ...] = ()
    label: str | None = None
    """The video and the prompt identify the item. The label's `repr` is kept only where no video is named."""

    @property
    def fps(self) -> Fraction:
        if len(self.times) < 2:
            return Fraction(1)
        return Fraction((len(self.times) - 1) / (self.times[-1] - self.times[0])).limit_denominator(1001)

    @property
    def reply_times(self) -> np.ndarray:
        return np.array([reply.time or 0 for reply in self.replies])

    def randomized(self, rng: np.random.Generator) -> Self:
        """Returns the baseline: random scores and windows, and the same replies at random times."""
        end = self.duration or max([*self.times[-1:], *self.reply_times], default=0)
        times = np.sort(rng.uniform(0, end, len(self.replies)))
        windows = None
        if self.windows is not None:
            end = self.windows[:, 1].max(initial=end) if self.saliency is None else 2 * len(self.saliency)
            edges = np.sort(rng.uniform(0, end, (len(self.windows), 2)))
            windows = np.column_stack([edges, self.windows[:, 2]])
        return replace(
            self,
            scores={head: rng.random(len(self.times)) for head in self.scores},
            replies=[reply._replace(time=time) for reply, time in zip(self.replies, times, strict=True)],
            windows=windows,
            saliency=None if self.saliency is None else rng.random(len(self.saliency)),
        )


def predictions_file(path: Path) -> Path:
    return path / PREDICTIONS if path.is_dir() else path


def read_predictions(path: Path) -> dict[str, Prediction]:
    """Returns the predictions by id. `path` is the file, or the folder that `predict` wrote."""
    problems: list[str] = []
    predictions: dict[str, Prediction] = {}
    for place, value in json_lines(predictions_file(path), problems):
        if line := checked(PredictionRecord, value, place, problems):
            if line.id in predictions:
                problems.append(f"{place}: a second prediction for {line.id}")
            try:
                predictions[line.id] = _prediction(line)
            except ValueError as error:
                problems.append(f"{place}: {error}")
    raise_problems(problems)
    return predictions


class PredictSummary(Settings):
    """This is what `predict` wrote beside its predictions. It is empty for any other file."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)
    options: dict[str, Any] = Field(default={})
    chosen: tuple[str, ...] | None = None
    """The user gave these options, or a calibration set them. Format 1 does not say."""
    fitted: tuple[Fitted, ...] = ()
    training_videos: frozenset[str] = frozenset()
    weights: str | None = None
    """This is the fingerprint of the model's weights."""


def read_summary(file: Path) -> PredictSummary:
    summary, inputs = (file.with_name(name) for name in (SUMMARY, INPUTS))
    stored = read_object(summary) if summary.is_file() else {}
    # The folder may hold other predictions beside ours, under another name.
    is_ours = file.name == PREDICTIONS and isinstance(stored.get("options"), dict)
    model = read_object(inputs).get("MODEL") if is_ours and inputs.is_file() else None
    weights = {"weights": str(model).removeprefix("weights ")} if model else {}
    return validated(PredictSummary, stored | weights if is_ours else {}, summary)


def _prediction(line: PredictionRecord) -> Prediction:
    if line.error:
        return Prediction(error=str(line.error))
    windows, saliency = line.pred_relevant_windows, line.pred_saliency_scores
    if all(part is None for part in (line.debug_data, line.model_response_list, windows, saliency)):
        raise ValueError("has none of debug_data, model_response_list and pred_saliency_scores")
    times, scores = _frames(line.debug_data or [])
    if not all(np.isfinite(values).all() for values in scores.values()):
        return Prediction(error="a score is not a finite number")
    if line.true_frames_list is not None and len(line.true_frames_list) < len(times):
        raise ValueError("true_frames_list is shorter than debug_data")
    said, prompt = line.model_response_list or [], line.prompt if isinstance(line.prompt, list) else []
    return Prediction(
        times,
        scores,
        [Message("assistant", one.content, one.time) for one in said if one.role == "assistant"],
        line.video_duration,
        line.true_frames_list,
        None if windows is None else np.array(windows).reshape(-1, 3),
        None if saliency is None else np.array(saliency),
        video=line.video if isinstance(line.video, str) else None,
        prompt=tuple(str(one.get("content")) for one in prompt if isinstance(one, dict)),
        label=repr(line.label) if line.label and not line.video else None,
    )


def _frames(frames: list[Any]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Reads the frames by column, which is several times faster than validating each frame."""
    if not frames:
        return np.zeros(0), {}
    try:
        # MMDuet's first files have video_time, and both of a softmax's values for a score.
        clock = "video_time" if "video_time" in frames[0] else "time"
        names = [name for name, value in frames[0].items() if name.endswith("_score") and value is not None]
        times, *columns = (np.array([frame[name] for frame in frames], float) for name in [clock, *names])
    except KeyError as error:
        raise ValueError(f"a frame of debug_data has no {error.args[0]}") from None
    except (AttributeError, TypeError, ValueError):
        raise ValueError("debug_data should hold an object of numbers for each frame") from None
    if times.ndim != 1 or not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise ValueError("the times of debug_data should rise")
    scores = {name.removesuffix("_score"): column for name, column in zip(names, columns, strict=True)}
    return times, {
        head: column.reshape(len(times), -1)[:, -1] for head, column in scores.items() if head != "highlight"
    }
