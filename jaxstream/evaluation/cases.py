"""Puts each item beside its prediction, and refuses predictions that were made for other items."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from pydantic import PositiveFloat

from jaxstream.config import LoaderSettings, UnitInterval, Usage
from jaxstream.data.annotations import read_items
from jaxstream.data.annotations.item import Item
from jaxstream.data.left_out import by_cause, overruns
from jaxstream.errors import UserError, counted, listing
from jaxstream.evaluation.prediction_files import Prediction, read_predictions
from jaxstream.inference.policy import Trigger, highlights

LEEWAY_SECONDS = 2
"""A reply may come this far from its answer's time, where the truth gives no span."""

Pair = tuple[str, str, str]
"""A pair holds the question, its right answer, and a reply."""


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
