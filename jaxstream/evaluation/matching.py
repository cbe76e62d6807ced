"""Finds predictions whose id names one item, while their video or query is another's."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from jaxstream.evaluation.case import Case


def mismatches(cases: Sequence[Case], *, worded: bool) -> list[str]:
    """A line for each. With `worded`, a prompt may be a benchmark's query in any wording that is no other item's."""
    asked = {case: _letters(said.text for said in case.item.prompt()) for case in cases}
    videos, prompts = {case.item.video for case in cases}, set(asked.values())
    unnamed = any(case.prediction.label and not case.prediction.video for case in cases)
    labels = {case: repr(case.item.label()) for case in cases if unnamed}
    labelled = {(asked[case], label) for case, label in labels.items()}
    lines = []
    for case in cases:
        item, video, prompt = case.item, case.prediction.video, case.prediction.prompt
        # Narration has no query of its own, and is asked for in the model's words.
        has_query = item.query or any(said.role == "user" for said in item.messages)
        predicted = _letters(prompt) if prompt and has_query else asked[case]
        if video and video != item.video and (video in videos or _stem(video) != _stem(item.video)):
            lines.append(f"{item.id}: predicted on {video}, but is now {item.video or 'text alone'}")
        elif predicted != asked[case] and (not worded or predicted in prompts):
            lines.append(f"{item.id}: predicted for {prompt[0]!r}, but is now {item.prompt()[0].text!r}")
        elif not video and labels.get(case) != (label := case.prediction.label) and (predicted, label) in labelled:
            lines.append(f"{item.id}: predicted for the row with other labels, which now has another id")
    return lines


def _stem(video: str | None) -> str | None:
    """A video stays the same when it moves to another folder or container. Some releases put `v_` before its name."""
    return video and PurePath(video).stem.removeprefix("v_")


def _letters(texts: Iterable[str]) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", "".join(texts)).casefold())
