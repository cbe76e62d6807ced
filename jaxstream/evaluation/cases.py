"""Reads a file of predictions, puts each beside its item, and refuses those that were made for other items.

The file may be ours, the reference's, or a QVHighlights submission.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt, PositiveFloat

from jaxstream.config import Fitted, LoaderSettings, Settings, UnitInterval, Usage, validated
from jaxstream.data.annotations import raise_problems, read_items
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.schema import Record, checked
from jaxstream.data.annotations.tables import json_lines
from jaxstream.data.example import Message
from jaxstream.data.left_out import by_cause, overruns
from jaxstream.errors import UserError, counted, listing
from jaxstream.files import read_object
from jaxstream.inference.moments import highlights
from jaxstream.inference.trigger import Trigger

PREDICTIONS = "generated_predictions.jsonl"
SUMMARY = "summary.json"
INPUTS = "inputs.json"

LEEWAY_SECONDS = 2
"""A reply may come this far from its answer's time, where the truth gives no span."""

Pair = tuple[str, str, str]
"""A pair holds the question, its right answer, and a reply."""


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


class ScoringSettings(Usage):
    """These turn a prediction's scores into answers."""

    span_threshold: UnitInterval = 0.5
    """A frame is in a moment if its score, scaled to 0-1 within the video, reaches this."""
    shot_seconds: PositiveFloat = 5
    threshold_per_query: bool = False
    """This adds the Charades-STA metrics that pick each query's threshold by its own answer."""


@dataclass(frozen=True, eq=False)
class Case:
    item: Item
    prediction: Prediction
    """An item with no prediction has an empty one with an `error`."""
    verdicts: Mapping[Pair, int] | None = None

    @property
    def missed(self) -> bool:
        return self.prediction.error is not None

    @property
    def video(self) -> str:
        return self.item.video or f"text {self.item.id}"

    @property
    def video_and_path(self) -> tuple[str, Path | None]:
        return self.video, self.item.path

    def labels(self, head: str = "relevance") -> np.ndarray:
        """Returns each predicted frame's label by the rule that training uses, or NaN where it has none."""
        track, prediction = self.item.labels[head], self.prediction
        count, fps = len(prediction.times), prediction.fps
        values = getattr(track, "values", None)
        if values is not None and prediction.source_frames and getattr(track, "rate", 1) is None:
            return values[np.minimum(prediction.source_frames[:count], len(values) - 1)]
        # A float a hair short of the true duration would move every sample to the file's next frame.
        duration = Fraction(prediction.duration or self.item.duration or count / fps).limit_denominator(10**6)
        return track.on_frames(count, fps, duration)

    def relevant_spans(self) -> np.ndarray:
        spans = getattr(self.item.labels.get("relevance"), "spans", [])
        return np.array([span[:2] for span in spans], float).reshape(-1, 2)

    def answer_spans(self) -> np.ndarray:
        spans = [
            answer.span or ((answer.time or 0) - LEEWAY_SECONDS, (answer.time or 0) + LEEWAY_SECONDS)
            for answer in self.item.replies
        ]
        return np.array(spans, float).reshape(-1, 2)

    def pairs_in_span(self) -> Iterator[list[Pair]]:
        """Yields, for each answer, the replies within its span, under the question that then stood."""
        prompt = self.item.prompt()
        for answer, (start, end) in zip(self.item.replies, self.answer_spans(), strict=True):
            questions = [message.text for message in prompt if message is prompt[0] or (message.time or 0) <= end]
            within = [reply for reply in self.prediction.replies if start <= (reply.time or 0) <= end]
            yield [(questions[-1] if questions else "", answer.text, reply.text) for reply in within]

    def highlights(self, settings: Usage) -> np.ndarray:
        return highlights(self.prediction.scores, settings)

    def trigger_times(self, settings: Usage, thresholds: Sequence[float]) -> list[np.ndarray] | None:
        """Returns when the stored scores would trigger replies at each threshold, or None if they lack a head."""
        times, scores, heads = self.prediction.times, self.prediction.scores, settings.trigger_heads
        if self.missed:
            return [times for _ in thresholds]
        if not set(heads) <= scores.keys():
            return None
        trigger = Trigger(settings, np.array(thresholds))
        frames = zip(times.tolist(), *(scores[head].tolist() for head in heads), strict=True)
        fires = np.array([trigger(time, dict(zip(heads, values, strict=True))) for time, *values in frames])
        return [times[row] for row in fires.T]


def read_cases(benchmark: str, file: Path, truth: Path, split: Any) -> tuple[list[Case], list[str]]:
    """Returns a case for each item of `truth`, and notes for the report."""
    kind = "tvsum" if (benchmark, truth.suffix) == ("tvsum", ".tsv") else None
    items, notes = read_items(truth, kind=kind, split=split, scoring=True)
    left, absent = read_predictions(file), Prediction(error="not in the file")
    cases = [Case(item, left.pop(f"v_{item.id}" if f"v_{item.id}" in left else str(item.id), absent)) for item in items]
    if all(case.prediction is absent for case in cases):
        theirs = f"its ids are like {next(iter(left))!r}" if left else "it is empty"
        raise UserError(f"{file} predicts no item of {truth}: {theirs}, and those are like {str(items[0].id)!r}")
    if all(case.missed for case in cases):
        raise UserError(f"{file}: every prediction failed, the first with: {cases[0].prediction.error}")
    if wrong := list(_mismatches(cases, may_be_reworded=benchmark != "plain")):
        title = (
            f"{file} does not belong to {truth}: {counted(len(wrong), 'id')} stood for other items. "
            "Score it against the file that it was predicted from, or predict again. The first:"
        )
        raise UserError(listing(title, wrong[:5]))
    if left:
        notes.append(f"{counted(len(left), 'prediction')} for no item of {truth.name}, such as {next(iter(left))}")

    # Rows past their video's end are left out as in training, and as many as would stop training are refused.
    lost = overruns({x.item: (x.prediction.duration, x.prediction.fps) for x in cases if x.prediction.duration})
    if len(lost) > LoaderSettings().max_missing_share * len(cases):
        title = f"{len(lost):,} of the {len(cases):,} items of {truth} cannot be scored; correct their rows:"
        raise UserError(listing(title, by_cause(lost.values())))
    notes += [f"items left out: {line}" for line in by_cause(lost.values())]
    return [case for case in cases if case.item not in lost], notes


def _mismatches(cases: Sequence[Case], may_be_reworded: bool) -> Iterator[str]:
    """Describes each prediction whose id names one item, while its video, query or labels are another's.

    A benchmark's query `may_be_reworded` in any way that is no other item's query.
    """
    asked = {case: _letters(message.text for message in case.item.prompt()) for case in cases}
    videos, prompts = {case.item.video for case in cases}, set(asked.values())
    needs_labels = any(case.prediction.label for case in cases)
    labels = {case: repr(case.item.label()) for case in cases if needs_labels}
    rows = {(asked[case], label) for case, label in labels.items()}
    for case in cases:
        item, video, prompt = case.item, case.prediction.video, case.prediction.prompt
        # Narration has no query of its own, and is asked for in the model's words.
        has_query = item.query or any(message.role == "user" for message in item.messages)
        predicted = _letters(prompt) if prompt and has_query else asked[case]
        if video and video != item.video and (video in videos or _stem(video) != _stem(item.video)):
            yield f"{item.id}: predicted on {video}, but is now {item.video or 'text alone'}"
        elif predicted != asked[case] and (not may_be_reworded or predicted in prompts):
            yield f"{item.id}: predicted for {prompt[0]!r}, but is now {item.prompt()[0].text!r}"
        elif labels.get(case) != case.prediction.label and (predicted, case.prediction.label) in rows:
            yield f"{item.id}: predicted for the row with other labels, which now has another id"


def _stem(video: str | None) -> str | None:
    """A video stays the same when it moves to another folder or container. Some releases put `v_` before its name."""
    return video and PurePath(video).stem.removeprefix("v_")


def _letters(texts: Iterable[str]) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", "".join(texts)).casefold())
