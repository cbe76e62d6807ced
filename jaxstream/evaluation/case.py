"""One item beside its prediction, and the settings that turn its scores into answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveFloat

from jaxstream.config import Share, Usage

if TYPE_CHECKING:
    from jaxstream.data.annotations.item import Item
    from jaxstream.evaluation.prediction_files import Prediction

Figures = dict[str, float]
Pair = tuple[str, str, str]
"""A question, its right answer, and a reply."""


class Scoring(Usage):
    span_threshold: Share = 0.5
    """A frame is in a moment if its score, scaled to 0-1 within the video, reaches this."""
    shot_seconds: PositiveFloat = 5
    threshold_per_query: bool = False
    """Adds the Charades-STA figures that pick each query's threshold by its own answer."""


@dataclass(frozen=True, eq=False)
class Case:
    item: Item
    prediction: Prediction
    """An empty one, with an `error`, where there is none."""
    verdicts: Mapping[Pair, int] | None = None

    @property
    def missed(self) -> bool:
        return self.prediction.error is not None

    @property
    def video(self) -> str:
        return self.item.video or f"text {self.item.id}"

    def labels(self, head: str) -> np.ndarray:
        """A label for each predicted frame, by the rule that training uses. NaN where there is none."""
        track, prediction = self.item.labels[head], self.prediction
        count, fps = len(prediction.times), prediction.fps
        values = getattr(track, "values", None)
        if values is not None and prediction.source_frames and getattr(track, "rate", 1) is None:
            return values[np.minimum(prediction.source_frames[:count], len(values) - 1)]
        # A float a hair short of the true duration would move every sample to the file's next frame.
        duration = Fraction(prediction.duration or self.item.duration or count / fps).limit_denominator(10**6)
        return track.on_frames(count, fps, duration)

    @property
    def is_negative(self) -> bool:
        """Whether the annotations find nothing relevant. The predicted frames may miss what they do find."""
        return self.item.labels["relevance"].is_all_zero

    def spans(self) -> np.ndarray:
        """The start and end of each relevant moment."""
        spans = getattr(self.item.labels.get("relevance"), "spans", [])
        return np.array([span[:2] for span in spans], float).reshape(-1, 2)
